"""Cross-entropy in one kernel each way, with label smoothing, soft targets and `z_loss`.

Forward saves two or three numbers per row, and backward computes the gradient from them and the
logits. runtime/cross_entropy.py composes the same loss from separate statistics.
"""

from typing import Any

from torch import Tensor

from fused_softmax_kernels.signatures import (
    Labels,
    Logits,
    Record,
    RequestedStats,
    RowStats,
    SavedStats,
    StatGrads,
    require_tensor,
)

from ..runtime.call_cache import Call, CallKey, cache_call, run_cached_backward
from ..runtime.dispatch import EAGER, needs_grad, select_dispatch_path
from ..runtime.operand_checks import check_shape
from ..runtime.row_stats import StatsSpec, bind_row_stats_forward
from ..runtime.torch_private import Function
from .row_stats import compute_gradients, dispatch_row_stats
from .vocab_parallel import ALL_CLASSES

_STATS_BY_REDUCTION = {
    "none": RequestedStats(loss=True),
    "sum": RequestedStats(loss_sum=True, weight_sum=True),
    "mean": RequestedStats(loss_mean=True, weight_sum=True),
}


def dispatch_cross_entropy(
    logits: Logits, labels: Labels, spec: StatsSpec, reduction: str, key: CallKey
) -> Tensor:
    """An eager call is cached under `key`.

    `labels` get no gradient, and neither does the temperature if `spec` has a `z_loss`.
    """
    operands, requested_stats = (*logits, *labels), _STATS_BY_REDUCTION[reduction]
    if select_dispatch_path(operands) is not EAGER:
        return _get_loss(dispatch_row_stats(logits, labels, spec, requested_stats, ALL_CLASSES))
    call = bind_row_stats_forward(logits, labels, spec, requested_stats)
    cache_call(key, call, operands)
    return run_cross_entropy(call, operands)


def run_cross_entropy(call: Call, operands: Record) -> Tensor:
    """The eager path. `operands` has the fields of `Logits` and `Labels`."""
    if needs_grad(operands):
        x, _, temperature, target, soft, weight = call.broadcast(operands)
        return CrossEntropyFunction.apply(x, temperature, target, soft, weight, call)
    return _get_loss(RowStats._make(call.run(operands)))


class CrossEntropyFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        temperature: Tensor | None,
        target: Tensor | None,
        soft: Tensor | None,
        weight: Tensor | None,
        call: Call,
    ) -> Tensor:
        stats = RowStats._make(call.run((x, None, temperature, target, soft, weight)))
        divisor = None if stats.loss_mean is None else stats.weight_sum
        row_values = stats.max_logit, stats.sum_exp_m1, stats.target_prob_sum
        ctx.save_for_backward(x, temperature, target, soft, weight, *row_values, divisor)
        ctx.settings = call, x.shape
        ctx.set_materialize_grads(False)
        return _get_loss(stats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, temperature, target, soft, weight, max_logit, sum_exp_m1, target_prob_sum, divisor = (
            ctx.saved_tensors
        )
        call, shape = ctx.settings
        needs_x_grad, needs_temperature_grad, _, _, _, _ = ctx.needs_input_grad
        # Plain tuples, so that a cache hit constructs no record.
        logits, labels = (x, None, temperature), (target, soft, weight)
        stats = max_logit, sum_exp_m1, target_prob_sum, None, divisor  # no entropy
        grads = grad, None, None, None  # only `loss` has one
        needs_input_grad = needs_x_grad, False, needs_temperature_grad, False, False, False
        cached, key = run_cached_backward(call, needs_input_grad, logits + labels + stats + grads)
        if cached is not None:
            d_x, d_temperature = cached
        else:
            check_shape("input", x, shape)
            records = Logits(*logits), Labels(*labels), SavedStats(*stats), StatGrads(*grads)
            spec, requested_stats = call.spec
            d_x, _, d_temperature, _, _, _ = compute_gradients(
                *records, needs_input_grad, spec, requested_stats, ALL_CLASSES, key=key
            )
        return d_x, d_temperature, None, None, None, None


def _get_loss(stats: RowStats) -> Tensor:
    if stats.loss_mean is not None:
        return stats.loss_mean
    return require_tensor(stats.loss if stats.loss_sum is None else stats.loss_sum)
