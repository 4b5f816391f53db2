"""Validates `top_k`, `top_p` and `min_p`."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Filters

from ..runtime.call_cache import split_number_or_tensor
from ..runtime.dtypes import get_compute_dtype
from . import checks

_MAX_TOP_K = 1 << 62


def split_filters(top_k: Any, top_p: Any, min_p: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns the filters' part of a `CallKey`: the options, and the fields of `Filters`."""
    k, k_tensor = split_number_or_tensor(top_k)
    p, p_tensor = split_number_or_tensor(top_p)
    min_p, min_p_tensor = split_number_or_tensor(min_p)
    return (k, type(k), p, min_p), (k_tensor, p_tensor, min_p_tensor)


def check_filters(
    top_k: Any, top_p: Any, min_p: Any, x: Tensor
) -> tuple[Filters, tuple[int, float, float]]:
    """Returns the settings that are tensors, and all three as numbers: neutral for a tensor."""
    k, k_tensor = _check_top_k(top_k, x)
    p, p_tensor = _check_probability("top_p", top_p, 1.0, x)
    min_p, min_p_tensor = _check_probability("min_p", min_p, 0.0, x)
    return Filters(k_tensor, p_tensor, min_p_tensor), (k, p, min_p)


def _check_top_k(top_k: Any, x: Tensor) -> tuple[int, Tensor | None]:
    if checks.is_symbolic(top_k):  # or each new value would compile again
        top_k = x.new_full((), top_k, dtype=torch.int64)
    if isinstance(top_k, Tensor):
        return 0, checks.check_per_row_integers("top_k", top_k, x)
    if top_k is not None and checks.check_integer("top_k", top_k) < 0:
        raise ValueError(f"top_k must not be negative, got {top_k}")
    return min(int(top_k or 0), _MAX_TOP_K), None


def _check_probability(
    name: str, value: Any, neutral: float, x: Tensor
) -> tuple[float, Tensor | None]:
    dtype = get_compute_dtype(x.dtype)
    if checks.is_symbolic(value):
        value = x.new_ones((), dtype=dtype) * value
    if isinstance(value, Tensor):
        return neutral, checks.check_per_row(name, value.detach(), x, x.ndim - 1, dtype)
    return neutral if value is None else checks.check_unit_interval(name, value), None
