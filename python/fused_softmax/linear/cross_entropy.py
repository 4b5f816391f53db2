"""The summed loss of a linear layer. Forward computes its gradients, and backward scales them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Labels, Record, require_tensor

from ..ops import row_stats
from ..ops.registration import register_operator
from ..ops.vocab_parallel import ClassShard, compute_sharded_stats
from ..runtime.cross_entropy import compute_row_loss_gradients, compute_row_losses, get_loss_stats
from ..runtime.dispatch import CUSTOM_OP, DECOMPOSITION, DispatchPath, select_dispatch_path
from ..runtime.row_stats import StatsSpec, compute_loss_and_grads, get_saved_stats
from .autograd import HeadFunction, flatten_records, run_backward, save_for_backward
from .chunks import Chunks
from .gradients import GradAccumulator
from .head import Head, HeadGradMask, LinearSpec
from .loss_scale import compute_loss_scale, compute_lse_bound, scale_upstream
from .saved_grads import get_saved_grads, scale_grads
from .unfused import decompose_logits


class LossSettings(NamedTuple):
    spec: StatsSpec
    linear: LinearSpec
    shard: ClassShard
    z_loss: float


class LinearLoss(NamedTuple):
    loss_sum: Tensor
    weight_sum: Tensor
    loss_scale: Tensor
    # The gradients of `loss_sum * loss_scale`:
    d_hidden: Tensor | None
    d_weight: Tensor | None
    d_bias: Tensor | None
    d_temperature: Tensor | None
    d_low_rank_input: Tensor | None
    d_low_rank_weight: Tensor | None


def dispatch_linear_loss(
    head: Head, labels: Labels, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Returns the sums of the tokens' losses and of their weights. `labels` get no gradient."""
    dispatch_path = select_dispatch_path((*head, *labels))
    if dispatch_path is DECOMPOSITION:
        return _decompose_loss(head, labels, settings)
    grad_mask = head.get_grad_mask()
    arguments = head, labels, *settings, grad_mask
    if dispatch_path is CUSTOM_OP:
        output = LinearLoss(*_OPERATOR(*flatten_records(arguments)))
    elif any(grad_mask):
        return LinearCrossEntropyFunction.apply(arguments, *head)
    else:
        output = _run_chunks(*arguments)
    return output.loss_sum, output.weight_sum


class LinearCrossEntropyFunction(HeadFunction):
    @staticmethod
    def forward(ctx: Any, arguments: Any, *head_fields: Tensor | None) -> Record:
        output = _run_chunks(*arguments)
        _save_output(ctx, output, *arguments)
        ctx.mark_non_differentiable(output.weight_sum)
        return output.loss_sum, output.weight_sum


def _run_chunks(
    head: Head,
    labels: Labels,
    spec: StatsSpec,
    linear: LinearSpec,
    shard: ClassShard,
    z_loss: float,
    grad_mask: HeadGradMask,
) -> LinearLoss:
    with head.disable_autocast():
        chunks, class_count = (
            Chunks(head, labels, spec, linear),
            shard.class_count or len(head.weight),
        )
        accumulator = GradAccumulator(head, chunks, grad_mask)
        requested = get_loss_stats(labels, spec.smoothing, z_loss, weight_sum=True)
        loss_sum, weight_sum = (head.hidden.new_zeros((), dtype=spec.dtype) for _ in range(2))
        # Only the z-loss's gradient reads the value of `lse`, and only float16 has a loss scale.
        needs_bound = z_loss and linear.matmul_dtype == torch.float16
        lse = compute_lse_bound(chunks, class_count) if needs_bound else loss_sum
        max_upstream = compute_row_loss_gradients(requested, lse, spec.smoothing, z_loss)
        loss_scale = compute_loss_scale(chunks, max_upstream, class_count)
        fused_spec = chunks.spec._replace(includes_soft_loss=requested.soft_loss, z_loss=z_loss)

        for chunk in chunks:
            if any(grad_mask) and not shard.group:  # shards must exchange their statistics first
                buffer = accumulator.get_logit_grad_buffer(chunk)
                out = compute_loss_and_grads(
                    chunk.logits,
                    chunk.labels,
                    fused_spec,
                    loss_scale,
                    grad_mask.temperature,
                    buffer,
                )
                loss_sum += require_tensor(out.loss_sum)
                weight_sum += require_tensor(out.weight_sum)
                accumulator.backpropagate_chunk(chunk, out.x, out.temperature)
                continue
            stats = compute_sharded_stats(chunk.logits, chunk.labels, chunks.spec, requested, shard)
            loss_sum += compute_row_losses(stats, spec.smoothing, z_loss).sum()
            weight_sum += len(chunk.hidden) if stats.weight_sum is None else stats.weight_sum
            if any(grad_mask):
                lse = lse if stats.lse is None else stats.lse
                upstream = compute_row_loss_gradients(requested, lse, spec.smoothing, z_loss)
                upstream = scale_upstream(upstream, loss_scale)
                accumulator.backpropagate_stats(chunk, get_saved_stats(stats), upstream, shard)
    return LinearLoss(loss_sum, weight_sum, loss_scale, *accumulator.get_grads())


def _allocate_output(head: Head, labels: Labels, spec: StatsSpec, *others: Any) -> LinearLoss:
    *_, grad_mask = others
    loss_sum, weight_sum, scale = (head.hidden.new_empty((), dtype=spec.dtype) for _ in range(3))
    return LinearLoss(loss_sum, weight_sum, scale, *head.allocate_grads(grad_mask, spec.dtype))


def _decompose_loss(head: Head, labels: Labels, settings: LossSettings) -> tuple[Tensor, Tensor]:
    spec, linear, shard, z_loss = settings
    requested = get_loss_stats(labels, spec.smoothing, z_loss, weight_sum=True)
    logits = decompose_logits(head, labels, spec.ignore_index, linear)
    stats = row_stats.decompose_row_stats(logits, labels, spec, requested, shard)
    losses = compute_row_losses(stats, spec.smoothing, z_loss)
    if stats.weight_sum is None:
        return losses.sum(), losses.new_full((), losses.numel())
    return losses.sum(), stats.weight_sum


def _save_output(ctx: Any, output: LinearLoss, head: Head, labels: Labels, *others: Any) -> None:
    *fields, _grad_mask = others
    settings, intermediates = LossSettings(*fields), (output.loss_scale, get_saved_grads(output))
    save_for_backward(ctx, (head, labels), intermediates, settings, _decompose_loss, _compute_grads)


def _compute_grads(ctx: Any, dispatch_path: DispatchPath, upstream: Any, saved: Any) -> Record:
    (d_loss_sum, *_), (head, labels, loss_scale, grads) = upstream, saved
    if ctx.is_overwritten:
        grads = get_saved_grads(_run_chunks(head, labels, *ctx.settings, *ctx.grad_masks))
    return scale_grads(head, grads, d_loss_sum / loss_scale, dispatch_path)


_OPERATOR = register_operator(
    "linear_cross_entropy_forward",
    _run_chunks,
    _allocate_output,
    _save_output,
    run_backward,
    not_differentiable=[name for name in LinearLoss._fields if name != "loss_sum"],
)
