"""Row statistics: every loss, logsumexp, entropy and argmax. Backward reads the logits again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_softmax_kernels.reference import row_stats as reference
from fused_softmax_kernels.signatures import (
    Labels,
    LogitGrads,
    Logits,
    Record,
    RequestedStats,
    RowStats,
    SavedStats,
    StatGrads,
    require_tensor,
)

from ..runtime.call_cache import Call, CallKey, cache_call, run_cached_backward
from ..runtime.dispatch import DECOMPOSITION, EAGER, needs_grad, select_dispatch_path
from ..runtime.operand_checks import check_shape, check_storages
from ..runtime.row_stats import (
    StatsSpec,
    bind_row_stats_backward,
    bind_row_stats_forward,
    empty_logit_gradients,
    get_saved_stats,
)
from ..runtime.thresholds import should_decompose_in_compile
from ..runtime.torch_private import Function
from .decomposition_gradients import differentiate_decomposition, needs_decomposition
from .multi_target import (
    compute_multi_target_grads,
    compute_multi_target_stats,
    decompose_multi_target_stats,
    empty_stats,
    has_multiple_targets,
)
from .registration import register_operator
from .vocab_parallel import ALL_CLASSES, ClassShard, check_decomposable

NOT_DIFFERENTIABLE = "max_logit", "sum_exp_m1", "target_prob_sum", "weight_sum"


def dispatch_row_stats(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
    key: CallKey | None = None,
) -> RowStats:
    """`loss`, `loss_sum`, `loss_mean`, `lse`, `soft_loss` and `entropy` are differentiable.

    At most one of the first three may be requested. An eager call is cached under `key`.
    """
    operands = *logits, *labels
    dispatch_path = select_dispatch_path(operands)
    if dispatch_path is EAGER:
        call = _bind_forward(logits, labels, spec, requested_stats, shard)
        cache_call(key, call, operands)
        return run_row_stats(call, operands, shard)
    # Only the operator raises IndexError for a target that is out of range.
    if dispatch_path is DECOMPOSITION or (
        labels.target is None
        and not shard.group
        and should_decompose_in_compile(logits.x, logits.temperature, spec.backend)
    ):
        return decompose_row_stats(logits, labels, spec, requested_stats, shard)
    return RowStats(*_FORWARD_OPERATOR(*operands, *spec, *requested_stats, *shard))


def _bind_forward(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
) -> Call:
    if not (shard.group or has_multiple_targets(logits.x, labels)):
        return bind_row_stats_forward(logits, labels, spec, requested_stats)

    def compute_stats(operands: Record) -> RowStats:
        return compute_multi_target_stats(*_split_operands(*operands), spec, requested_stats, shard)

    return Call(compute_stats, (spec, requested_stats))


def _split_operands(*operands: Any) -> tuple[Logits, Labels]:
    x, mask, temperature, target, soft, weight = operands
    return Logits(x, mask, temperature), Labels(target, soft, weight)


def run_row_stats(call: Call, operands: Record, shard: ClassShard = ALL_CLASSES) -> RowStats:
    """The eager path. `operands` has the fields of `Logits` and `Labels`."""
    if needs_grad(operands):
        return RowStatsFunction.apply(*call.broadcast(operands), call, shard)[0]
    return RowStats._make(call.run(operands))


class RowStatsFunction(Function):
    """Returns the `RowStats`, followed by its differentiable tensors so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        temperature: Tensor | None,
        target: Tensor | None,
        soft: Tensor | None,
        weight: Tensor | None,
        call: Call,
        shard: ClassShard,
    ) -> tuple[Any, ...]:
        logits, labels = Logits(x, mask, temperature), Labels(target, soft, weight)
        stats = RowStats._make(call.run(logits + labels))
        spec, requested_stats = call.spec
        _save_context(ctx, stats, logits, labels, spec, requested_stats, shard, call)
        return stats, *select_differentiable(stats)

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_run_backward(ctx, StatGrads(*grads)), None, None


def decompose_row_stats(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
) -> RowStats:
    check_decomposable(shard)
    return decompose_multi_target_stats(logits, labels, spec, requested_stats)


def select_differentiable(fields: Sequence[Tensor | None]) -> StatGrads:
    """Returns the differentiable fields of a `RowStats`, or of its gradients."""
    _, _, loss, lse, soft_loss, _, entropy, _, loss_sum, loss_mean, _ = fields
    if loss is None:
        loss = loss_mean if loss_sum is None else loss_sum
    return StatGrads(loss, lse, soft_loss, entropy)


def _save_context(
    ctx: Any,
    stats: RowStats,
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
    call: Call | None = None,
) -> None:
    argmax = None
    if requested_stats.loss and labels.target is None:  # `loss` is then that of the argmax
        argmax = require_tensor(stats.argmax).clone()  # the caller may modify the result in place
    ctx.save_for_backward(*logits, *labels, *get_saved_stats(stats), argmax)
    ctx.settings, ctx.call, ctx.shape = (spec, requested_stats, shard), call, logits.x.shape
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, grads: StatGrads) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the fields of `Logits` and `Labels`."""
    x, mask, temperature, target, soft, weight, *stats, argmax = ctx.saved_tensors
    operands = x, mask, temperature, target, soft, weight, *stats, *grads
    cached, key = run_cached_backward(ctx.call, ctx.needs_input_grad, operands)
    if cached is not None:
        d_x, d_temperature = cached
        return d_x, None, d_temperature, None, None, None
    check_shape("input", x, ctx.shape)
    records = Logits(x, mask, temperature), Labels(target, soft, weight), SavedStats(*stats), grads
    spec, requested_stats, shard = ctx.settings
    return compute_gradients(
        *records, ctx.needs_input_grad, spec, requested_stats, shard, argmax, key
    )


def compute_gradients(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    needs_input_grad: Sequence[bool],
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
    argmax: Tensor | None = None,
    key: CallKey | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns a gradient or None for each field of `logits` and `labels`.

    `argmax` is the target of a `loss` that has none. A backward pass that is exactly one kernel is
    cached under `key`.
    """
    d_x = d_temperature = d_soft = d_weight = None
    needs_x_grad, _, needs_temperature_grad, _, needs_soft_grad, needs_weight_grad, *_ = (
        needs_input_grad
    )
    if all(grad is None for grad in grads):
        return d_x, None, d_temperature, None, d_soft, d_weight
    dispatch_path = select_dispatch_path(grads)
    if needs_decomposition(dispatch_path):
        check_decomposable(shard)
        settings = spec, requested_stats, shard

        def decompose(*operands: Tensor | None) -> StatGrads:
            logits, labels = _split_operands(*operands)
            return select_differentiable(decompose_row_stats(logits, labels, *settings))

        def run_kernels() -> tuple[Tensor | None, ...]:
            records = logits, labels, stats, grads
            return compute_gradients(*records, needs_input_grad, *settings, argmax)

        inputs = *logits, *labels
        return differentiate_decomposition(decompose, inputs, needs_input_grad, grads, run_kernels)

    needs_label_grads = grads.soft_loss is not None and (needs_soft_grad or needs_weight_grad)
    if needs_x_grad or needs_temperature_grad:
        targets = labels if argmax is None else Labels(argmax)
        operands = *logits, *targets, *stats, *grads
        if dispatch_path is EAGER:
            call = _bind_backward(
                logits, targets, stats, grads, spec, shard, needs_temperature_grad
            )
            cache_call(key if argmax is None and not needs_label_grads else None, call, operands)
            d_x, d_temperature = call.run(operands)
        else:
            d_x, d_temperature = _BACKWARD_OPERATOR(
                *operands, *spec, *shard, needs_temperature_grad
            )
    if needs_label_grads:
        check_shape("target", require_tensor(labels.soft), logits.x.shape)
        check_storages((*logits, *labels))
        _, d_soft, d_weight = reference.compute_label_grads(
            logits,
            labels,
            stats,
            require_tensor(grads.soft_loss),
            spec.dim,
            spec.get_scalars(logits.x, shard.class_count),
            needs_soft_grad=needs_soft_grad,
            needs_weight_grad=needs_weight_grad,
        )
    return d_x, None, d_temperature, None, d_soft, d_weight


def _bind_backward(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    spec: StatsSpec,
    shard: ClassShard,
    needs_temperature_grad: bool,
) -> Call:
    records = logits, labels, stats, grads
    # The kernel's temperature gradient lacks the term for `lse`.
    needs_correction = needs_temperature_grad and grads.lse is not None
    if shard.group or needs_correction or has_multiple_targets(logits.x, labels):
        return Call(
            lambda _: compute_multi_target_grads(*records, spec, shard, needs_temperature_grad),
            spec,
        )
    return bind_row_stats_backward(*records, spec, needs_temperature_grad)


def _empty_forward_result(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
) -> RowStats:
    return empty_stats(logits.x, labels, spec, requested_stats)


def _empty_backward_result(logits: Logits, *arguments: Any) -> LogitGrads:
    *_, needs_temperature_grad = arguments
    return empty_logit_gradients(logits, needs_temperature_grad)


_FORWARD_OPERATOR = register_operator(
    "row_stats_forward",
    _bind_forward,
    _empty_forward_result,
    _save_context,
    lambda ctx, *grads: _run_backward(ctx, select_differentiable(grads)),
    not_differentiable=NOT_DIFFERENTIABLE,
)
_BACKWARD_OPERATOR = register_operator("row_stats_backward", _bind_backward, _empty_backward_result)
