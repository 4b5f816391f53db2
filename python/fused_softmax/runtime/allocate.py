"""Allocates outputs."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import require_tensor

from . import torch_private
from .pool import MIN_POOLED_BYTES, POOL

# Each `empty_` function takes a device. On this one its tensors only describe a kernel's outputs.
META = torch.device("meta")
_CPU = torch.device("cpu")  # `device.type` would build a string


def make_allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Returns a function that allocates a dense tensor. A CUDA `device` must then be current."""
    if device == _CPU:
        size = math.prod(shape) * dtype.itemsize
        if size >= MIN_POOLED_BYTES:
            return functools.partial(POOL.empty, shape, strides, dtype, size)
        return functools.partial(torch_private.get_cpu_allocator(), shape, strides, dtype)
    if device.type == "cuda":
        return functools.partial(torch_private.get_cuda_allocator(), shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def empty_temperature_gradient(
    temperature: Tensor | None, is_needed: bool, device: torch.device | None
) -> Tensor | None:
    """One value per row, contiguous, even where the temperature is expanded."""
    if not is_needed:
        return None
    return require_tensor(temperature).new_empty(require_tensor(temperature).shape, device=device)
