"""Top-k, the filters and sampling, by `torch.topk` and, for top-p, a sort. The classes are last."""

from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from ..signatures import (
    RANDOM_BITS,
    Filters,
    Logits,
    RandomSource,
    RequestedStats,
    SampleOutput,
    Scalars,
    SoftmaxInputs,
    TopkOutput,
    require_tensor,
)
from .random import compute_random_bits
from .row_stats import row_stats_forward
from .rows import NO_LABELS, Rows
from .softmax import apply_bias, softmax_forward


class _FilteredRows(NamedTuple):
    """All but `d` have size 1 in the last dimension, or are 0-dim."""

    d: Tensor  # -inf for a class that a filter removes
    max_logit: Tensor
    argmax: Tensor
    is_greedy: Tensor
    has_valid_settings: Tensor


def rank_classes(u: Tensor, k: int) -> Tensor:
    """Returns the classes of the `k` largest, in order. `torch.topk` does not order ties."""
    u = u.masked_fill(u.isnan(), inf)
    largest, indices = u.topk(k)
    if torch.onnx.is_in_onnx_export():  # ONNX's TopK orders ties, and ONNX has no stable sort
        return indices
    is_above, is_tied = u > largest[..., -1:], u == largest[..., -1:]
    is_selected = is_above | (is_tied & (is_tied.cumsum(-1) + is_above.sum(-1, keepdim=True) <= k))
    indices = (is_selected * torch.arange(u.shape[-1], 0, -1, device=u.device)).topk(k).indices
    return indices.gather(-1, u.gather(-1, indices).argsort(dim=-1, descending=True, stable=True))


def topk(inputs: SoftmaxInputs, scalars: Scalars) -> TopkOutput:
    dim, k = inputs.x.ndim - 1, scalars.top_k
    logits, scalars = apply_bias(inputs, dim, scalars, inputs.x.dtype)
    rows = Rows(dim, logits, scalars)
    u = rows.compute_logits()
    indices = rank_classes(u.detach(), k)
    stats = row_stats_forward(logits, NO_LABELS, dim, scalars, RequestedStats(loss=True))
    largest = u.gather(-1, indices)
    shifted_logits = (largest - largest[..., :1]).masked_fill(largest == -inf, -inf)
    log_probs = rows.apply_scale(shifted_logits) - require_tensor(stats.loss)[..., None]
    if logits.mask is not None:
        log_probs = log_probs.where(logits.mask.gather(-1, indices), -inf)
    return TopkOutput(log_probs, indices, stats.max_logit, stats.sum_exp_m1)


def filtered_softmax(
    inputs: SoftmaxInputs, filters: Filters, scalars: Scalars, log: bool, dtype: torch.dtype
) -> Tensor:
    x, mask, temperature, bias = inputs
    if x.shape[-1] == 0:
        return softmax_forward(inputs, x.ndim - 1, scalars, log, dtype)
    options = [t if t is None else t.detach() for t in (mask, temperature, bias)]
    rows = _apply_filters(SoftmaxInputs(x.detach(), *options), filters, scalars)
    is_kept = (rows.d > -inf) | ~rows.max_logit.isfinite()
    kept = SoftmaxInputs(x, is_kept if mask is None else is_kept & mask, temperature, bias)
    y = softmax_forward(kept, x.ndim - 1, scalars, log, dtype)
    return y.where(rows.has_valid_settings, nan)


def sample(
    inputs: SoftmaxInputs, filters: Filters, random: RandomSource, scalars: Scalars
) -> SampleOutput:
    """Inverts the cumulative distribution, in class order."""
    seed, offset, bits = random
    if bits is None:
        seed = require_tensor(seed)
        bits = compute_random_bits(
            seed, seed.new_full((), scalars.offset) if offset is None else offset
        )
    rows = _apply_filters(inputs, filters, scalars)
    sums = rows.d.exp().cumsum(-1, dtype=_get_sum_dtype(rows.d))
    total, uniform = sums[..., -1:], bits[..., None].to(sums.dtype) * 2.0**-RANDOM_BITS
    index = (sums <= uniform * total).sum(-1, keepdim=True)
    index = torch.where(rows.is_greedy | (index == sums.shape[-1]), rows.argmax, index)
    log_probs = (rows.d.gather(-1, index) - total.log()).masked_fill(rows.is_greedy, 0)
    index = index.where(rows.has_valid_settings & rows.max_logit.isfinite(), -1)
    dtype = torch.promote_types(inputs.x.dtype, torch.float32)
    return SampleOutput(index[..., 0], log_probs[..., 0].to(dtype))


def _get_sum_dtype(t: Tensor) -> torch.dtype:
    return torch.float32 if t.is_mps else torch.float64


def _apply_filters(inputs: SoftmaxInputs, filters: Filters, scalars: Scalars) -> _FilteredRows:
    x, mask, temperature, bias = inputs
    dim, class_count = x.ndim - 1, x.shape[-1]
    dtype = torch.promote_types(x.dtype, torch.float32)

    def get_setting(t: Tensor | None, number: float) -> Tensor:
        return x.new_full((), number, dtype=dtype) if t is None else t[..., None].to(dtype)

    scale = get_setting(None if temperature is None else 1 / temperature.abs(), scalars.scale)
    top_k, top_p, min_p = map(get_setting, filters, (scalars.top_k, scalars.top_p, scalars.min_p))
    is_valid = (scale > 0) & (get_setting(temperature, 0) >= 0) & (top_k >= 0)
    is_valid = is_valid & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    is_greedy = scale == inf
    scale = scale.masked_fill(is_greedy, 1)

    u = Rows(dim, Logits(x, mask), scalars).compute_logits()
    if bias is not None:
        u, scale = (u * scale + bias).masked_fill(bias == -inf, -inf), torch.ones_like(scale)
        u = u if mask is None else u.where(mask, -inf)
    max_logit, argmax = u.max(-1, keepdim=True)

    # Traced code may not compare `class_count` with a number, so it applies top-k by the sort.
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not is_traced and 0 < scalars.top_k < class_count:
        u = u.masked_fill(u < u.topk(scalars.top_k).values[..., -1:], -inf)
    has_top_p = filters.top_p is not None or scalars.top_p < 1
    if has_top_p or filters.top_k is not None or (is_traced and scalars.top_k):
        u = u.masked_fill(u < _find_threshold(u, scale, top_k, top_p), -inf)
    d = (u - max_logit) * scale
    if filters.min_p is not None or scalars.min_p:
        d = d.masked_fill(d < min_p.log(), -inf)
    return _FilteredRows(d, max_logit, argmax, is_greedy, is_valid)


def _find_threshold(u: Tensor, scale: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns the lowest logit of each row that top-k and then top-p keep."""
    ordered, class_count = u.sort(dim=-1, descending=True).values, u.shape[-1]
    max_logit = ordered[..., :1]
    k = top_k.clamp(max=2.0**62).long()  # float32 would round `class_count`
    last = k.where(k > 0, class_count).clamp(max=class_count).expand(max_logit.shape) - 1
    top_k_threshold = ordered.gather(-1, last)
    weights = ((ordered - max_logit) * scale).exp().masked_fill(ordered < top_k_threshold, 0)
    sums = weights.cumsum(-1, dtype=_get_sum_dtype(u))
    last = (sums < top_p * sums[..., -1:]).sum(-1, keepdim=True).clamp(max=class_count - 1)
    return torch.where(top_p == 1, top_k_threshold, ordered.gather(-1, last))
