"""Row statistics of a linear layer. Backward recomputes the logits, unless they were one chunk."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import (
    Labels,
    Record,
    RequestedStats,
    RowStats,
    SavedStats,
    StatGrads,
)

from ..ops import row_stats
from ..ops.multi_target import compute_multi_target_stats, empty_stats
from ..ops.registration import register_operator
from ..ops.vocab_parallel import ClassShard
from ..runtime.dispatch import (
    CUSTOM_OP,
    DECOMPOSITION,
    EAGER,
    DispatchPath,
    needs_grad,
    select_dispatch_path,
)
from ..runtime.row_stats import StatsSpec, get_saved_stats
from .autograd import HeadFunction, flatten_records, run_backward, save_for_backward
from .chunks import Chunks, index_tokens
from .gradients import GradAccumulator
from .head import Head, HeadGradMask, HeadGrads, LinearSpec
from .loss_scale import compute_loss_scale, scale_upstream
from .unfused import decompose_logits


class StatsSettings(NamedTuple):
    spec: StatsSpec
    linear: LinearSpec
    shard: ClassShard
    requested_stats: RequestedStats  # of the scalars, only `weight_sum` is supported


def dispatch_linear_stats(head: Head, labels: Labels, settings: StatsSettings) -> RowStats:
    """`labels` get no gradient."""
    dispatch_path = select_dispatch_path((*head, *labels))
    if dispatch_path is DECOMPOSITION:
        return _decompose_stats(head, labels, settings)
    if dispatch_path is CUSTOM_OP:
        return RowStats(*_FORWARD_OPERATOR(*flatten_records((head, labels, *settings))))
    if needs_grad(head):
        return RowStats(*LinearRowStatsFunction.apply(head, labels, settings, *head))
    return _compute_stats(head, labels, *settings)


class LinearRowStatsFunction(HeadFunction):
    @staticmethod
    def forward(ctx: Any, head: Head, labels: Labels, settings: StatsSettings, *_: Any) -> Record:
        stats, logits = _run_forward_chunks(head, labels, settings)
        _save_output(ctx, stats, head, labels, *settings, logits=logits)
        constants = [getattr(stats, name) for name in row_stats.NOT_DIFFERENTIABLE]
        ctx.mark_non_differentiable(*[t for t in constants if t is not None])
        return tuple(stats)


def _compute_stats(
    head: Head,
    labels: Labels,
    spec: StatsSpec,
    linear: LinearSpec,
    shard: ClassShard,
    requested_stats: RequestedStats,
) -> RowStats:
    return _run_forward_chunks(head, labels, StatsSettings(spec, linear, shard, requested_stats))[0]


def _run_forward_chunks(
    head: Head, labels: Labels, settings: StatsSettings
) -> tuple[RowStats, Tensor | None]:
    """Returns the statistics, and the selected tokens' logits if they are a single chunk."""
    spec, linear, shard, requested = settings
    stats, logits = empty_stats(head.hidden, labels, spec, requested), None
    for t in stats:
        if t is not None:
            t.fill_(spec.ignore_index if t is stats.argmax else 0)
    with head.disable_autocast():
        chunks, token_count = Chunks(head, labels, spec, linear), head.hidden.shape[:-1].numel()
        for chunk in chunks:
            logits = chunk.logits.x
            values = compute_multi_target_stats(
                chunk.logits, chunk.labels, chunks.spec, requested, shard
            )
            for output, value in zip(stats, values, strict=True):
                if output is None or value is None:
                    continue
                if output is stats.weight_sum:
                    output += value
                else:
                    output.view(token_count, *value.shape[1:])[chunk.token_index] = value
    return stats, logits if chunks.chunk_count == 1 else None


def _run_backward_chunks(
    head: Head,
    labels: Labels,
    stats: SavedStats,
    upstream: StatGrads,
    saved_logits: Tensor | None,
    spec: StatsSpec,
    linear: LinearSpec,
    shard: ClassShard,
    grad_mask: HeadGradMask,
) -> HeadGrads:
    """Overwrites `saved_logits`, or recomputes the logits if that is None."""
    with head.disable_autocast():
        chunks = Chunks(head, labels, spec, linear)
        stats, upstream = chunks.flatten_tokens(stats), chunks.flatten_tokens(upstream)
        scale = None
        if linear.matmul_dtype == torch.float16:
            scale = compute_loss_scale(chunks, upstream, shard.class_count or len(head.weight))
            upstream = scale_upstream(upstream, scale)
        # A gradient that one matmul computes needs no wider dtype, unless it is still scaled.
        hidden_dtype = head.hidden.dtype if scale is None else None
        is_unscaled = scale is None or head.weight.dtype == torch.float16
        weight_dtype = head.weight.dtype if chunks.chunk_count == 1 and is_unscaled else None
        accumulator = GradAccumulator(head, chunks, grad_mask, hidden_dtype, weight_dtype, scale)
        for chunk in chunks if saved_logits is None else [chunks.make_chunk(0, saved_logits)]:
            chunk_stats = index_tokens(stats, chunk.token_index)
            chunk_upstream = index_tokens(upstream, chunk.token_index)
            accumulator.backpropagate_stats(chunk, chunk_stats, chunk_upstream, shard)

    def unscale_grad(t: Tensor | None, grad: Tensor | None) -> Tensor | None:
        if t is None or grad is None:
            return None
        if scale is not None and grad.dtype != torch.float16:
            grad.div_(scale)
        return grad.to(t.dtype)

    return HeadGrads(*map(unscale_grad, head, accumulator.get_grads()))


def _decompose_stats(head: Head, labels: Labels, settings: StatsSettings) -> RowStats:
    spec, linear, shard, requested_stats = settings
    logits = decompose_logits(head, labels, spec.ignore_index, linear)
    return row_stats.decompose_row_stats(logits, labels, spec, requested_stats, shard)


def _save_output(ctx: Any, stats: RowStats, *arguments: Any, logits: Tensor | None = None) -> None:
    head, labels, *fields = arguments
    saved = (head, labels), (get_saved_stats(stats), logits), StatsSettings(*fields)
    save_for_backward(ctx, *saved, _decompose_stats, _compute_grads)


def _compute_grads(ctx: Any, dispatch_path: DispatchPath, upstream: Any, saved: Any) -> Record:
    (head, labels, stats, logits), upstream = saved, row_stats.select_differentiable(upstream)
    (spec, linear, shard, _), (grad_mask,) = ctx.settings, ctx.grad_masks
    can_overwrite = dispatch_path is EAGER and not ctx.is_overwritten
    # Without `.data`, overwriting the logits would make a second backward pass raise.
    logits = logits.data if logits is not None and can_overwrite else None
    arguments = head, labels, stats, upstream, logits, spec, linear, shard, grad_mask
    if dispatch_path is EAGER:
        return _run_backward_chunks(*arguments)
    return _BACKWARD_OPERATOR(*flatten_records(arguments))


_FORWARD_OPERATOR = register_operator(
    "linear_row_stats_forward",
    _compute_stats,
    lambda head, labels, spec, _, shard, stats: empty_stats(head.hidden, labels, spec, stats),
    _save_output,
    run_backward,
    not_differentiable=row_stats.NOT_DIFFERENTIABLE,
)
_BACKWARD_OPERATOR = register_operator(
    "linear_row_stats_backward",
    _run_backward_chunks,
    lambda head, *others: head.allocate_grads(mask=others[-1]),
)
