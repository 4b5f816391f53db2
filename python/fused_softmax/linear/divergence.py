"""The divergence between two linear layers' logits.

For a sum, forward computes the gradients and backward scales them. For one value per token,
backward runs the chunk loop again. The student's `Head` has the temperature of both sides, and
`Labels.target` is the boolean `where`, so that False is the `ignore_index`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import (
    DivergenceAndGrads,
    DivergenceInputGrads,
    DivergenceInputs,
    Labels,
    Record,
    StatGrads,
    require_tensor,
)

from ..ops import divergence
from ..ops.registration import register_operator
from ..ops.vocab_parallel import ClassShard
from ..ops.vocab_parallel_divergence import compute_sharded_divergence
from ..runtime.dispatch import DECOMPOSITION, EAGER, DispatchPath, needs_grad, select_dispatch_path
from ..runtime.divergence import (
    DivergenceGradMask,
    DivergenceSpec,
    compute_divergence_and_grads,
    compute_divergence_grads,
)
from ..runtime.row_stats import StatsSpec
from .autograd import HeadFunction, flatten_records, run_backward, save_for_backward
from .chunks import Chunks
from .gradients import GradAccumulator
from .head import Head, HeadGradMask, HeadGrads, LinearSpec
from .loss_scale import compute_loss_scale, compute_lse_bound
from .saved_grads import get_saved_grads, scale_grads
from .unfused import decompose_logits

_IGNORE_INDEX = 0


class DivergenceSettings(NamedTuple):
    spec: DivergenceSpec
    linear: LinearSpec
    teacher_linear: LinearSpec
    shard: ClassShard
    is_summed: bool


class LinearDivergence(NamedTuple):
    divergence: Tensor  # per token, or summed
    loss_scale: Tensor
    # The gradients of `(divergence * upstream).sum() * loss_scale`:
    d_hidden: Tensor | None
    d_weight: Tensor | None
    d_bias: Tensor | None
    d_temperature: Tensor | None
    d_low_rank_input: Tensor | None
    d_low_rank_weight: Tensor | None
    d_teacher_hidden: Tensor | None
    d_teacher_weight: Tensor | None
    d_teacher_bias: Tensor | None
    d_teacher_temperature: Tensor | None
    d_teacher_low_rank_input: Tensor | None
    d_teacher_low_rank_weight: Tensor | None


def dispatch_linear_divergence(
    head: Head, teacher: Head, labels: Labels, settings: DivergenceSettings
) -> Tensor:
    dispatch_path = select_dispatch_path((*head, *teacher, *labels))
    if dispatch_path is DECOMPOSITION:
        return _decompose_divergence(head, teacher, labels, settings)[0]
    masks = [h.get_grad_mask() if settings.is_summed else HeadGradMask() for h in (head, teacher)]
    arguments = head, teacher, labels, None, *settings, *masks
    if dispatch_path is EAGER and needs_grad((*head, *teacher)):
        return LinearDivergenceFunction.apply(arguments, *head, *teacher)
    return _dispatch_chunks(dispatch_path, *arguments).divergence


class LinearDivergenceFunction(HeadFunction):
    @staticmethod
    def forward(ctx: Any, arguments: Any, *head_fields: Tensor | None) -> Tensor:
        output = _run_chunks(*arguments)
        _save_output(ctx, output, *arguments)
        return output.divergence


def _dispatch_chunks(dispatch_path: DispatchPath, *arguments: Any) -> LinearDivergence:
    if dispatch_path is EAGER:
        return _run_chunks(*arguments)
    return LinearDivergence(*_OPERATOR(*flatten_records(arguments)))


def _run_chunks(
    head: Head,
    teacher: Head,
    labels: Labels,
    upstream: Tensor | None,
    spec: DivergenceSpec,
    linear: LinearSpec,
    teacher_linear: LinearSpec,
    shard: ClassShard,
    is_summed: bool,
    grad_mask: HeadGradMask,
    teacher_grad_mask: HeadGradMask,
) -> LinearDivergence:
    """`upstream` has one value per token, and defaults to 1."""
    stats_spec = StatsSpec(spec.dim, spec.backend, spec.dtype, spec.scale, 0.0, _IGNORE_INDEX)
    chunk_spec = spec._replace(dim=1)
    needed = DivergenceGradMask(
        any(grad_mask._replace(temperature=False)), any(teacher_grad_mask), grad_mask.temperature
    )
    divergences = head.hidden.new_zeros(head.hidden.shape[:-1], dtype=spec.dtype)
    with head.disable_autocast():
        chunks = Chunks(head, labels, stats_spec, linear)
        teacher = teacher._replace(temperature=head.temperature)
        teacher_chunks = Chunks(teacher, labels, stats_spec, teacher_linear, chunks.selection)
        sums = GradAccumulator(head, chunks, grad_mask)
        teacher_sums = GradAccumulator(teacher, teacher_chunks, teacher_grad_mask)
        upstream = divergences.new_ones(()) if upstream is None else upstream.reshape(-1)
        loss_scale = _compute_loss_scale(chunks, teacher_chunks, upstream, needed, spec, shard)
        upstream = upstream * loss_scale

        for chunk, teacher_chunk in zip(chunks, teacher_chunks, strict=True):
            x, _, temperature = chunk.logits
            non_ignored = chunk.labels.target if chunks.selection.includes_ignored else None
            inputs = DivergenceInputs(x, teacher_chunk.logits.x, temperature, non_ignored)
            buffers = (
                sums.get_logit_grad_buffer(chunk) if needed.x else None,
                teacher_sums.get_logit_grad_buffer(teacher_chunk) if needed.teacher else None,
            )
            chunk_upstream = upstream[chunk.token_index] if upstream.ndim else upstream
            out = _run_kernels(inputs, chunk_upstream, chunk_spec, shard, needed, buffers)
            divergences.view(-1)[chunk.token_index] = out.divergence
            sums.backpropagate_chunk(chunk, out.x, out.temperature)
            teacher_sums.backpropagate_chunk(teacher_chunk, out.teacher)
    result = divergences.sum() if is_summed else divergences
    return LinearDivergence(result, loss_scale, *sums.get_grads(), *teacher_sums.get_grads())


def _run_kernels(
    inputs: DivergenceInputs,
    upstream: Tensor,
    spec: DivergenceSpec,
    shard: ClassShard,
    grad_mask: DivergenceGradMask,
    buffers: tuple[Tensor | None, Tensor | None],
) -> DivergenceAndGrads:
    if any(grad_mask) and not shard.group:  # shards must exchange their statistics first
        return compute_divergence_and_grads(inputs, upstream, spec, grad_mask, buffers)
    stats, grads = compute_sharded_divergence(inputs, spec, shard), DivergenceInputGrads()
    if any(grad_mask):
        grads = compute_divergence_grads(inputs, stats, upstream, spec, grad_mask, buffers)
    return DivergenceAndGrads(*grads, require_tensor(stats.divergence))


def _compute_loss_scale(
    chunks: Chunks,
    teacher_chunks: Chunks,
    upstream: Tensor,
    needed: DivergenceGradMask,
    spec: DivergenceSpec,
    shard: ClassShard,
) -> Tensor:
    """The student's gradient `s - t` is at most 1. The teacher's has a factor of `log(t / s)`."""
    sides = (chunks, needed.x), (teacher_chunks, needed.teacher)
    if not any(is_needed and s.linear.matmul_dtype == torch.float16 for s, is_needed in sides):
        return upstream.new_ones(())
    class_count = shard.class_count or len(chunks.head.weight)
    if needed.teacher and not spec.beta:  # with a mixture, `p * log(p / m)` is small
        lse_bound = sum(compute_lse_bound(side, class_count) for side, _ in sides)
        upstream = upstream * (2 * lse_bound + 1)
    return compute_loss_scale(chunks, StatGrads(lse=upstream), class_count)


def _allocate_output(head: Head, teacher: Head, *others: Any) -> LinearDivergence:
    _labels, _upstream, spec, *_, is_summed, grad_mask, teacher_grad_mask = others
    return LinearDivergence(
        head.hidden.new_empty(() if is_summed else head.hidden.shape[:-1], dtype=spec.dtype),
        head.hidden.new_empty((), dtype=spec.dtype),
        *head.allocate_grads(grad_mask, spec.dtype),
        *teacher.allocate_grads(teacher_grad_mask, spec.dtype),
    )


def _decompose_divergence(
    head: Head, teacher: Head, labels: Labels, settings: DivergenceSettings
) -> tuple[Tensor]:
    x = decompose_logits(head, labels, _IGNORE_INDEX, settings.linear).x
    teacher_x = decompose_logits(teacher, labels, _IGNORE_INDEX, settings.teacher_linear).x
    inputs = DivergenceInputs(x, teacher_x, head.temperature, labels.target)
    divergences = divergence.decompose_divergence(inputs, settings.spec, settings.shard)
    return (divergences.sum() if settings.is_summed else divergences,)


def _get_intermediates(output: LinearDivergence) -> tuple[Tensor, HeadGrads, HeadGrads]:
    return output.loss_scale, get_saved_grads(output), get_saved_grads(output, "d_teacher_")


def _save_output(ctx: Any, output: LinearDivergence, *arguments: Any) -> None:
    head, teacher, labels, _upstream, *fields, _grad_mask, _teacher_grad_mask = arguments
    saved = (head, teacher, labels), _get_intermediates(output), DivergenceSettings(*fields)
    save_for_backward(ctx, *saved, _decompose_divergence, _compute_grads)


def _compute_grads(ctx: Any, dispatch_path: DispatchPath, upstream: Any, saved: Any) -> Record:
    head, teacher, labels, *intermediates = saved
    (d_divergence, *_), is_summed = upstream, ctx.settings.is_summed
    if ctx.is_overwritten or not is_summed:
        inputs = head, teacher, labels, None if is_summed else d_divergence
        output = _dispatch_chunks(dispatch_path, *inputs, *ctx.settings, *ctx.grad_masks)
        intermediates = [*_get_intermediates(output)]
    loss_scale, grads, teacher_grads = intermediates
    factor = (d_divergence if is_summed else 1) / loss_scale
    return (
        *scale_grads(head, grads, factor, dispatch_path),
        *scale_grads(teacher, teacher_grads, factor, dispatch_path),
    )


_OPERATOR = register_operator(
    "linear_divergence",
    _run_chunks,
    _allocate_output,
    _save_output,
    run_backward,
    not_differentiable=[name for name in LinearDivergence._fields if name != "divergence"],
)
