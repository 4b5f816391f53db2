"""A linear layer's logits for all tokens at once, in PyTorch operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_softmax_kernels.signatures import Labels, Logits

from .head import Head, LinearSpec


def compute_unfused_logits(head: Head, labels: Labels, ignore_index: int) -> Tensor:
    """Returns the logits of all tokens from `F.linear`, under the caller's autocast state."""
    hidden, low_rank_input = head.hidden, head.low_rank_input
    if labels.target is not None and head.weight.ndim == 2:
        # A NaN in an ignored token would propagate to the weight's gradient.
        non_ignored = head.find_non_ignored(labels.target, ignore_index)[..., None]
        hidden = hidden.where(non_ignored, 0)
        low_rank_input = None if low_rank_input is None else low_rank_input.where(non_ignored, 0)
    logits = _apply_linear(hidden, head.weight, head.bias)
    if low_rank_input is None or head.low_rank_weight is None:
        return logits
    return (logits + _apply_linear(low_rank_input, head.low_rank_weight)).to(logits.dtype)


def decompose_logits(head: Head, labels: Labels, ignore_index: int, linear: LinearSpec) -> Logits:
    """Returns the logits of all tokens, rounded as the chunks' logits are."""

    def cast_operand(t: Tensor | None, dtype: torch.dtype = linear.matmul_dtype) -> Any:
        wider_dtype = torch.promote_types(dtype, linear.logits_dtype)
        return None if t is None else t.to(dtype).to(wider_dtype)

    operands = Head(
        cast_operand(head.hidden),
        cast_operand(head.weight),
        cast_operand(head.bias),
        low_rank_input=cast_operand(head.low_rank_input, linear.low_rank_dtype),
        low_rank_weight=cast_operand(head.low_rank_weight, linear.low_rank_dtype),
    )
    with head.disable_autocast():
        x = compute_unfused_logits(operands, labels, ignore_index)
    return Logits(x, None, head.temperature)


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a `weight` of shape `(classes, *out_features, features)`."""
    if weight.ndim == 2:
        return F.linear(input, weight, bias)
    output = F.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
    return output.unflatten(-1, weight.shape[:-1])
