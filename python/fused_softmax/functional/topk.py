"""topk."""

from math import inf

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import (
    Labels,
    Logits,
    RequestedStats,
    RowStats,
    SoftmaxInputs,
    require_tensor,
)

from ..ops.row_stats import run_row_stats
from ..ops.topk import dispatch_topk, run_topk
from ..runtime.backends import state
from ..runtime.call_cache import CallKey, lookup_call, split_number_or_tensor
from ..runtime.dispatch import is_traced
from ..runtime.dtypes import get_compute_dtype
from ..runtime.row_stats import StatsSpec
from ..runtime.select import SelectSpec
from ..runtime.thresholds import CPU_TOP_1_THRESHOLD, GPU_TOP_1_THRESHOLD
from . import checks
from .row_stats import compute_logit_stats
from .softmax import log_softmax, softmax
from .tensor_like import dispatch_tensor_like, has_tensor_like

_TOP_1_STATS = RequestedStats(loss=True, argmax=True)


def topk(
    input: Tensor,
    k: int = 1,
    dim: int | None = None,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    log: bool = False,
    renormalize: bool = False,
) -> torch.return_types.topk:
    """Returns the `k` largest probabilities of `softmax`, without writing the others.

    Args:
        input: Logits, of any shape.
        k: The number of results per row.
        dim: The dimension of the classes. Default: the last, if `input` has at most two.
        temperature: A positive number, or a tensor with one value per row.
        mask: Boolean, broadcasts to `input`. An entry that is False ranks as -inf.
        bias: Added after the temperature, so it affects both the ranking and the values.
        log: Whether to return log-probabilities.
        renormalize: Whether to scale the `k` probabilities so that they sum to 1.

    Returns:
        `(values, indices)` with size `k` in `dim`, largest first. Ties go to the lower index.

    Example::

        >>> values, indices = fs.topk(torch.tensor([1.0, 3.0, 2.0]), 2, renormalize=True)
        >>> values, indices
        (tensor([0.7311, 0.2689]), tensor([1, 2]))
    """
    if has_tensor_like(input, temperature, mask, bias):
        return dispatch_tensor_like(topk, locals())
    temperature_number, temperatures = split_number_or_tensor(temperature)
    arguments = input, mask, temperatures, bias
    key = (topk, k, type(k), dim, type(dim), temperature_number), arguments
    if (call := lookup_call(key)) is None:
        values, indices = _validate_and_run(input, k, dim, temperature, mask, bias, key)
    elif type(call.spec) is SelectSpec:
        values, indices = run_topk(call, arguments)
    else:
        spec, _ = call.spec
        stats = run_row_stats(call, (input, mask, temperatures, None, None, None))
        values, indices = _get_top_1(stats, spec.dim)
    if renormalize:
        is_unmasked = None if None is mask is bias else values != -inf
        values = (log_softmax if log else softmax)(values, dim, mask=is_unmasked)
    elif not log:
        values = values.exp() if values.requires_grad else values.exp_()
    if values.requires_grad and (renormalize or not log):
        values = values.clone()  # autograd has saved `values`, which the caller may modify in place
    return torch.return_types.topk((values, indices))


def _validate_and_run(
    x: Tensor,
    k: int,
    dim: int | None,
    temperature: float | Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    key: CallKey,
) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities and their classes."""
    checks.check_tensor("input", x)
    checks.check_float_dtype("input", x.dtype)
    dim, k = checks.check_dim(dim, x.ndim), checks.check_integer("k", k)
    if x.ndim == 0:
        values, indices = topk(x[None], k, temperature=temperature, mask=mask, bias=bias, log=True)
        return (values[0], indices[0]) if k == 1 else (values, indices)
    if not 0 <= k <= x.shape[dim]:
        raise RuntimeError(f"k must be between 0 and the {x.shape[dim]} classes, got {k}")
    dtype = get_compute_dtype(x.dtype)
    mask = None if mask is None else checks.check_mask(mask, x)
    scale, temperatures = checks.check_temperature(temperature, x, dim, dtype)
    bias = None if bias is None else checks.check_bias(bias, x)
    logits, spec = (
        SoftmaxInputs(x, mask, temperatures, bias),
        SelectSpec(state.forced_backend, dtype, scale, k),
    )

    if k == 0:
        values = x.narrow(dim, 0, 0).to(dtype)
        return values, torch.empty_like(values, dtype=torch.int64)
    if k == 1 and bias is None and _should_use_row_stats(logits, dim):
        stats_spec = StatsSpec(dim, state.forced_backend, dtype, scale)
        unbiased = Logits(x, mask, temperatures)
        stats = compute_logit_stats(unbiased, Labels(), stats_spec, _TOP_1_STATS, key)
        return _get_top_1(stats, dim)
    if checks.has_dtensor(*logits):
        from ..dtensor.shards import Shards

        shards = Shards(logits, dim, gather_classes=True)
        values, indices = map(
            shards.wrap_elements, _select_along(shards.to_local(logits), dim, spec)
        )
        return values, indices
    return _select_along(logits, dim, spec, key)


def _should_use_row_stats(logits: SoftmaxInputs, dim: int) -> bool:
    """For k = 1. That kernel has the cheaper backward, and takes any `dim` and sharded classes."""
    x = logits.x
    if is_traced() or type(x) is not Tensor or x.requires_grad or dim != x.ndim - 1:
        return True
    return logits.mask is not None or x.numel() >= (
        CPU_TOP_1_THRESHOLD if x.is_cpu else GPU_TOP_1_THRESHOLD
    )


def _get_top_1(stats: RowStats, dim: int) -> tuple[Tensor, Tensor]:
    return (-require_tensor(stats.loss)).unsqueeze(dim), require_tensor(stats.argmax).unsqueeze(dim)


def _select_along(
    logits: SoftmaxInputs, dim: int, spec: SelectSpec, key: CallKey | None = None
) -> tuple[Tensor, Tensor]:
    """The top-k kernel needs the classes last, so this moves `dim` there and back."""
    if dim == logits.x.ndim - 1:
        return dispatch_topk(logits, spec, key)
    mask, bias = [t if t is None else t.movedim(dim, -1) for t in (logits.mask, logits.bias)]
    moved = SoftmaxInputs(logits.x.movedim(dim, -1), mask, logits.temperature, bias)
    log_probs, indices = dispatch_topk(moved, spec)
    return log_probs.movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()
