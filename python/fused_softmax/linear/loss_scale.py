"""Loss scaling for float16, in which small logit gradients would underflow before their matmul."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_softmax_kernels.signatures import StatGrads, require_tensor

from .chunks import Chunks


def compute_loss_scale(chunks: Chunks, upstream: StatGrads, class_count: int) -> Tensor:
    """Returns a power of two that raises the largest possible logit gradient to about 2^14.

    Each of `upstream` is a scalar, or has one value per target. `class_count` is over all shards.
    """
    one = chunks.head.weight.new_ones((), dtype=chunks.spec.dtype)
    if chunks.linear.matmul_dtype != torch.float16:
        return one
    target, soft, class_weights = chunks.labels
    weight = one if class_weights is None else _find_max(class_weights).clamp(min=1)
    prob_sum = one if soft is None else _find_max(soft.abs().sum(-1)).clamp(min=1)
    entropy = math.log(max(class_count, 3)) * one
    # The bound on each statistic's derivative with respect to one logit.
    max_derivatives = StatGrads(loss=weight, lse=one, soft_loss=weight * prob_sum, entropy=entropy)
    bound = 0 * one
    for grad, max_derivative in zip(upstream, max_derivatives, strict=True):
        if grad is not None and max_derivative is not None:
            if grad.ndim == 2:  # multiple targets per token
                non_ignored = require_tensor(target).long() != chunks.spec.ignore_index
                grad = grad.abs().where(non_ignored, 0).sum(1)
            bound = bound + _find_token_max(chunks, grad) * max_derivative
    exponent = (14 - (bound * _find_max_inverse_temperature(chunks)).log2()).floor()
    return exponent.nan_to_num(0, 0, 0).clamp(-100, 100).exp2()


def scale_upstream(upstream: StatGrads, loss_scale: Tensor) -> StatGrads:
    return StatGrads(*[None if grad is None else grad * loss_scale for grad in upstream])


def compute_lse_bound(chunks: Chunks, class_count: int) -> Tensor:
    """Returns a bound on every token's logsumexp, by the Cauchy-Schwarz inequality."""

    def compute_logit_bound(input: Tensor, weight: Tensor) -> Tensor:
        input_norms, weight_norms = (
            torch.linalg.vector_norm(t, dim=-1, dtype=chunks.spec.dtype) for t in (input, weight)
        )
        return _find_token_max(chunks, input_norms) * _find_max(weight_norms)

    head = chunks.head
    bound = compute_logit_bound(head.hidden, chunks.weight)
    if head.low_rank_input is not None:
        bound = bound + compute_logit_bound(head.low_rank_input, chunks.low_rank_weight)
    if head.bias is not None:
        bound = bound + _find_max(head.bias)
    return bound * _find_max_inverse_temperature(chunks) + math.log(max(class_count, 1))


def _find_max(t: Tensor) -> Tensor:
    """Returns the largest finite magnitude in `t`, or 0 if there is none."""
    return F.pad(t.flatten().nan_to_num(0, 0, 0).abs(), (0, 1)).max()


def _find_token_max(chunks: Chunks, t: Tensor) -> Tensor:
    """`_find_max` over the non-ignored tokens."""
    non_ignored = chunks.selection.non_ignored
    return _find_max(t if t.ndim == 0 or non_ignored is None else t.where(non_ignored, 0))


def _find_max_inverse_temperature(chunks: Chunks) -> Tensor | float:
    temperature = chunks.head.temperature
    return chunks.spec.scale if temperature is None else _find_token_max(chunks, 1 / temperature)
