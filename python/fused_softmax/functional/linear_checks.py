"""Validates the arguments that describe a linear layer."""

from typing import Any

import torch

from ..linear.head import Head, LinearSpec
from ..linear.strategy import get_default_chunk_size
from ..runtime.dtypes import get_compute_dtype, get_matmul_dtype
from .checks import check_float_dtype, check_integer, check_tensor


def check_linear_layer(
    input: Any,
    weight: Any,
    bias: Any,
    names: tuple[str, str, str] = ("input", "linear_weight", "linear_bias"),
    allow_out_features: bool = False,
) -> Head:
    """`allow_out_features` accepts a `weight` of shape `(classes, *out_features, features)`."""
    input_name, weight_name, bias_name = names
    check_tensor(input_name, input)
    check_tensor(weight_name, weight, input)
    has_valid_ndim = weight.ndim == 2 or (allow_out_features and weight.ndim > 2)
    if input.ndim == 0 or not has_valid_ndim or weight.shape[-1] != input.shape[-1]:
        raise RuntimeError(
            f"{weight_name} must be (classes, features) for {input_name} {tuple(input.shape)} with "
            f"features last, got {tuple(weight.shape)}"
        )
    if bias is not None:
        check_tensor(bias_name, bias, input)
        if bias.shape != weight.shape[:-1]:
            raise RuntimeError(
                f"{bias_name} must have shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}"
            )
    check_float_dtype(input_name, input.dtype)
    for name, t in (weight_name, weight), (bias_name, bias):
        if t is not None and t.dtype != input.dtype:
            check_float_dtype(name, t.dtype)
            if get_matmul_dtype(t) != get_matmul_dtype(input):
                raise RuntimeError(
                    f"{name} must have {input_name}'s dtype, {input.dtype}, got {t.dtype}"
                )
    return Head(input, weight, bias)


def add_low_rank(head: Head, low_rank: Any) -> Head:
    """Validates the `low_rank` argument, and returns `head` with that pair."""
    if low_rank is None:
        return head
    if not isinstance(low_rank, (tuple, list)) or len(low_rank) != 2:
        size = f" of length {len(low_rank)}" if isinstance(low_rank, (tuple, list)) else ""
        raise TypeError(
            "low_rank must be a pair (low_rank_input, low_rank_weight), "
            f"got {type(low_rank).__name__}{size}"
        )
    input, weight = low_rank
    for name, t, base in (
        ("low_rank_input", input, head.hidden),
        ("low_rank_weight", weight, head.weight),
    ):
        check_tensor(name, t, head.hidden)
        if t.ndim != base.ndim or t.shape[:-1] != base.shape[:-1]:
            expected = ", ".join([*map(str, base.shape[:-1]), "rank"])
            raise RuntimeError(f"{name} must have shape ({expected}), got {tuple(t.shape)}")
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            "low_rank_input and low_rank_weight must have the same rank in their last dimension, "
            f"got shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    dtype = get_matmul_dtype(head.hidden)
    if (
        not (input.is_floating_point() and weight.is_floating_point())
        or get_matmul_dtype(input) != get_matmul_dtype(weight)
        or get_matmul_dtype(input) not in (dtype, get_compute_dtype(dtype))
    ):
        alternative = "" if dtype == get_compute_dtype(dtype) else ", or both be float32"
        raise RuntimeError(
            "low_rank_input and low_rank_weight must both have input's dtype, "
            f"{head.hidden.dtype}{alternative}, got {input.dtype} and {weight.dtype}"
        )
    return head._replace(low_rank_input=input, low_rank_weight=weight)


def make_linear_spec(head: Head, chunk_size: Any, round_logits: bool) -> LinearSpec:
    """`round_logits` stores the logits in the matmul dtype, as `F.linear` does."""
    is_default = chunk_size is None
    size = get_default_chunk_size(head) if is_default else check_integer("chunk_size", chunk_size)
    if size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
    dtype = get_matmul_dtype(head.hidden)
    logits_dtype = dtype if round_logits else get_compute_dtype(dtype)
    low_rank_dtype = dtype if head.low_rank_input is None else get_matmul_dtype(head.low_rank_input)
    allow_host_sync = not torch.compiler.is_compiling()
    return LinearSpec(size, is_default, dtype, low_rank_dtype, logits_dtype, allow_host_sync)
