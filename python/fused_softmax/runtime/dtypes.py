"""The dtypes that the kernels take, and those that they compute in."""

import torch
from torch import Tensor

FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
INTEGER_DTYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_autocast_enabled(t: Tensor) -> bool:
    return not t.is_meta and torch.is_autocast_enabled(t.device.type)


def get_softmax_dtype(x: Tensor) -> torch.dtype:
    """Autocast makes softmax and logsumexp float32, except on the CPU."""
    dtype = x.dtype
    return (
        torch.float32 if dtype in HALF_DTYPES and not x.is_cpu and is_autocast_enabled(x) else dtype
    )


def get_matmul_dtype(t: Tensor) -> torch.dtype:
    """Returns the dtype in which `F.linear` multiplies this operand."""
    cast = is_autocast_enabled(t) and t.dtype != torch.float64
    return torch.get_autocast_dtype(t.device.type) if cast else t.dtype
