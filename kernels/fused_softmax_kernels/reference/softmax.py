"""Softmax and its gradient."""

from math import inf

import torch
from torch import Tensor

from ..signatures import Logits, Scalars, SoftmaxBackwardInputs, SoftmaxGrads, SoftmaxInputs
from .rows import Rows


def _combine_masks(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return mask
    return bias != -inf if mask is None else mask & (bias != -inf)


def apply_bias(
    inputs: SoftmaxInputs, dim: int, scalars: Scalars, dtype: torch.dtype
) -> tuple[Logits, Scalars]:
    """Returns logits without a bias that have the same softmax, after `x` is cast to `dtype`."""
    x, mask, temperature, bias = inputs
    if bias is None:
        return Logits(x.to(dtype), mask, temperature), scalars
    x, mask = x.to(dtype).to(torch.promote_types(dtype, bias.dtype)), _combine_masks(mask, bias)
    rows = Rows(dim, Logits(x, mask, temperature), scalars)
    return Logits(rows.apply_scale(rows.compute_logits()) + bias, mask), Scalars()


def softmax_forward(
    inputs: SoftmaxInputs, dim: int, scalars: Scalars, log: bool, dtype: torch.dtype
) -> Tensor:
    logits, scalars = apply_bias(inputs, dim, scalars, dtype)
    (x, mask, temperature), rows = logits, Rows(dim, logits, scalars)
    d = rows.x
    has_options = mask is not None or temperature is not None or scalars.scale != 1
    if (has_options or scalars.softcap) and x.shape[dim] != 0:
        u = rows.compute_logits()
        d = rows.apply_scale(u - rows.get_safe_max(u.detach().amax(dim, keepdim=True)))
    if mask is not None:
        d = d.where(mask.any(dim, True), 0)
    y = rows.fill_masked(d.log_softmax(dim), -inf) if log else rows.fill_masked(d.softmax(dim), 0)
    return y.to(dtype).contiguous()  # or it would have the strides of the mask


def softmax_backward(
    saved: SoftmaxBackwardInputs, dim: int, scalars: Scalars, log: bool
) -> SoftmaxGrads:
    x = saved.y if saved.x is None else saved.x  # without a softcap only its shape matters
    rows = Rows(dim, Logits(x, _combine_masks(saved.mask, saved.bias), saved.temperature), scalars)
    compute_dtype = torch.promote_types(rows.compute_dtype, saved.y.dtype)
    y, grad = saved.y.to(compute_dtype), rows.fill_masked(saved.grad.to(compute_dtype), 0)
    d_d = grad - y.exp() * rows.sum(grad) if log else y * (grad - rows.sum(grad * y))
    d_temperature = None
    if saved.temperature is not None and saved.x is not None:
        d_temperature = rows.compute_temperature_grad(d_d, rows.apply_scale(rows.compute_logits()))
    d_bias = None if saved.bias is None else rows.fill_masked(d_d, 0)
    return SoftmaxGrads(rows.compute_x_grad(d_d), d_temperature, d_bias)
