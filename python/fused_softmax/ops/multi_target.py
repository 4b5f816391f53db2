"""Row statistics for one target per row or for `K` of them: `target` is then `[..., K]`.

The kernels compute each row's max and sum, and PyTorch's operators gather the targets' logits.
`loss` and its gradient have the targets' shape. The classes are last, and have no weights.
"""

from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_softmax_kernels.reference import row_stats as reference
from fused_softmax_kernels.reference.rows import Rows
from fused_softmax_kernels.reference.softmax import softmax_forward
from fused_softmax_kernels.signatures import (
    Labels,
    LogitGrads,
    Logits,
    RequestedStats,
    RowStats,
    SavedStats,
    SoftmaxInputs,
    StatGrads,
    require_tensor,
)

from ..runtime.operand_checks import check_storages
from ..runtime.row_stats import StatsSpec, empty_row_stats
from ..runtime.value_checks import check_targets
from .vocab_parallel import (
    ClassShard,
    compute_sharded_grads,
    compute_sharded_stats,
    sum_over_shards,
)


class _GatheredTargets(NamedTuple):
    logits: Logits
    classes: Tensor  # in this shard; 0 for a target that is ignored, or in another shard
    is_local: Tensor


def has_multiple_targets(x: Tensor, labels: Labels) -> bool:
    return labels.target is not None and labels.target.ndim == x.ndim


def collapse_targets(target: Tensor, ignore_index: int) -> Labels:
    """Returns one target per row, which is `ignore_index` if all of that row's targets are."""
    target = target.long()
    max_target = F.pad(target.masked_fill(target == ignore_index, -1), (0, 1), value=-1).amax(-1)
    return Labels(max_target.masked_fill(max_target < 0, ignore_index))


def empty_stats(
    like: Tensor, labels: Labels, spec: StatsSpec, requested_stats: RequestedStats
) -> RowStats:
    stats = empty_row_stats(like, spec, requested_stats)
    if not has_multiple_targets(like, labels):
        return stats
    return stats._replace(
        loss=like.new_empty(require_tensor(labels.target).shape, dtype=spec.dtype)
    )


def compute_multi_target_stats(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
) -> RowStats:
    if not has_multiple_targets(logits.x, labels):
        return compute_sharded_stats(logits, labels, spec, requested_stats, shard)
    check_storages(labels)
    target = require_tensor(labels.target)
    check_targets(target, shard.class_count or logits.x.shape[-1], spec.ignore_index)
    row_labels = collapse_targets(target, spec.ignore_index)
    other_stats = requested_stats._replace(loss=False)
    stats = compute_sharded_stats(logits, row_labels, spec, other_stats, shard)
    gathered = _gather_targets(logits, target, spec, shard)
    d = _compute_shifted_logits(gathered, stats.max_logit, spec)
    loss = (stats.sum_exp_m1.log1p()[..., None] - d).where(gathered.is_local, 0)
    return stats._replace(loss=sum_over_shards([loss], shard)[0] if shard.group else loss)


def compute_multi_target_grads(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    spec: StatsSpec,
    shard: ClassShard,
    needs_temperature_grad: bool,
    into: Tensor | None = None,
) -> LogitGrads:
    if not has_multiple_targets(logits.x, labels):
        return compute_sharded_grads(
            logits, labels, stats, grads, spec, shard, needs_temperature_grad, into
        )
    check_storages(logits + labels)
    target = require_tensor(labels.target)
    row_labels = collapse_targets(target, spec.ignore_index)
    if grads.loss is None or logits.x.shape[-1] == 0:
        grads = grads._replace(loss=None)
        return compute_sharded_grads(
            logits, row_labels, stats, grads, spec, shard, needs_temperature_grad, into
        )

    # The gradient is that of soft targets that equal the upstream gradient. The kernel computes it
    # as if they were 0 at every class, and the targets' entries are then overwritten.
    gathered, grad = _gather_targets(logits, target, spec, shard), grads.loss
    stats = stats._replace(
        target_prob_sum=grad.where(target.long() != spec.ignore_index, 0).sum(-1)
    )
    grads = StatGrads(soft_loss=grad.new_ones(()), entropy=grads.entropy)
    local_grad = grad.where(gathered.is_local, 0)
    soft = Labels(row_labels.target, _sum_duplicates(local_grad, gathered.classes))
    target_grads = reference.row_stats_backward(
        gathered.logits, soft, stats, grads, spec.dim, spec.get_scalars(local_grad)
    )
    result = compute_sharded_grads(
        logits, row_labels, stats, grads, spec, shard, needs_temperature_grad, into
    )
    result.x.scatter_(-1, gathered.classes, require_tensor(target_grads.x).to(result.x.dtype))
    if result.temperature is not None:
        d = _compute_shifted_logits(gathered, stats.max_logit, spec)
        temperature_term = (local_grad * d).where(gathered.is_local & (d != -inf), 0).sum(-1)
        result.temperature.add_(temperature_term / require_tensor(logits.temperature))
    return result


def decompose_multi_target_stats(
    logits: Logits, labels: Labels, spec: StatsSpec, requested_stats: RequestedStats
) -> RowStats:
    scalars, flags = spec.get_scalars(logits.x), spec.get_flags()
    if not has_multiple_targets(logits.x, labels):
        return reference.row_stats_forward(
            logits, labels, spec.dim, scalars, requested_stats, flags
        )
    target = require_tensor(labels.target).long()
    row_labels, non_ignored = (
        collapse_targets(target, spec.ignore_index),
        target != spec.ignore_index,
    )
    stats = reference.row_stats_forward(
        logits, row_labels, spec.dim, scalars, requested_stats, flags
    )
    x = logits.x.where(non_ignored.any(-1, keepdim=True), 0)
    inputs = SoftmaxInputs(x, logits.mask, logits.temperature)
    log_p = softmax_forward(inputs, spec.dim, scalars, True, spec.dtype)
    return stats._replace(
        loss=-log_p.gather(-1, target.where(non_ignored, 0)).where(non_ignored, -0.0)
    )


def _gather_targets(
    logits: Logits, target: Tensor, spec: StatsSpec, shard: ClassShard
) -> _GatheredTargets:
    (x, mask, temperature), index = logits, target.long() - shard.first_class
    is_local = (target.long() != spec.ignore_index) & (index >= 0) & (index < x.shape[-1])
    index = index.where(is_local, 0)
    if x.shape[-1] == 0:
        return _GatheredTargets(
            Logits(x.new_zeros(index.shape), None, temperature), index, is_local
        )
    mask = mask if mask is None else mask.gather(-1, index)
    return _GatheredTargets(Logits(x.gather(-1, index), mask, temperature), index, is_local)


def _compute_shifted_logits(
    gathered: _GatheredTargets, max_logit: Tensor, spec: StatsSpec
) -> Tensor:
    """Returns `d`. The clamp is needed because PyTorch's tanh may round above the kernel's."""
    rows = Rows(spec.dim, gathered.logits, spec.get_scalars(gathered.logits.x))
    return rows.fill_masked(
        rows.apply_scale((rows.compute_logits() - max_logit[..., None]).clamp(max=0)), -inf
    )


def _sum_duplicates(values: Tensor, index: Tensor) -> Tensor:
    """Replaces each value with the sum of those in its row that have the same index."""
    index = index.contiguous()
    first_index = torch.searchsorted(index.sort().values, index)
    return torch.zeros_like(values).scatter_add_(-1, first_index, values).gather(-1, first_index)
