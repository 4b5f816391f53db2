"""Row statistics and their gradient, for logits that may be one shard of the classes.

Each rank runs the ordinary kernels on its shard, and the ranks exchange a few numbers per row.
"""

from math import inf
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax_kernels.signatures import (
    Labels,
    LogitGrads,
    Logits,
    RequestedStats,
    RowStats,
    SavedStats,
    StatGrads,
    require_tensor,
)

from ..runtime.operand_checks import check_storages
from ..runtime.row_stats import StatsSpec, bind_row_stats_backward, compute_row_stats
from ..runtime.torch_private import get_process_group
from ..runtime.value_checks import check_targets

_IGNORED = -1


class ClassShard(NamedTuple):
    group: str  # the process group's name
    first_class: int
    class_count: int  # on all ranks together


ALL_CLASSES = ClassShard("", 0, 0)


class _Ownership(NamedTuple):
    is_local: Tensor  # which rows have their target in this shard
    weight: Tensor  # of that target, or 0


def compute_sharded_stats(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    shard: ClassShard,
) -> RowStats:
    if not shard.group:
        return compute_row_stats(logits, labels, spec, requested_stats)
    if labels.target is not None:
        check_targets(labels.target, shard.class_count, spec.ignore_index)
    local_labels, local_spec, ownership = _localize_labels(logits, labels, spec, shard)
    per_row_stats = requested_stats._replace(
        loss=True, loss_sum=False, loss_mean=False, weight_sum=False
    )
    local_stats = compute_row_stats(
        logits, local_labels, local_spec, per_row_stats, shard.class_count
    )
    if local_stats.argmax is not None:
        local_stats.argmax.add_(shard.first_class)
    *shard_stats, is_local, weight = _all_gather([*local_stats, *ownership], shard)
    shards, owners = RowStats._make(shard_stats), _Ownership._make((is_local, weight))
    merged = _merge_stats(shards, owners, logits, labels, spec, requested_stats)
    return RowStats._make(
        t if t is None else t.to(torch.int64 if t is merged.argmax else spec.dtype) for t in merged
    )


def _localize_labels(
    logits: Logits, labels: Labels, spec: StatsSpec, shard: ClassShard
) -> tuple[Labels, StatsSpec, _Ownership]:
    """Maps the targets to this shard's indices. One in another shard becomes class 0."""
    if labels.target is None:
        no_rows = logits.x.new_zeros((), dtype=torch.bool)
        return labels, spec, _Ownership(no_rows, no_rows)
    target, local_class_count = labels.target.long(), logits.x.shape[spec.dim]
    non_ignored, index = target != spec.ignore_index, target - shard.first_class
    is_local = non_ignored & (index >= 0) & (index < local_class_count)
    index = index.where(is_local, 0)
    weight = is_local.to(spec.dtype)
    if labels.weight is not None and local_class_count > 0:
        weight = labels.weight[index].to(spec.dtype).where(is_local, 0)
    local_labels = labels._replace(
        target=index.where(non_ignored & (local_class_count > 0), _IGNORED)
    )
    return local_labels, spec._replace(ignore_index=_IGNORED), _Ownership(is_local, weight)


def _all_gather(tensors: list[Tensor | None], shard: ClassShard) -> list[Tensor | None]:
    """Returns each tensor from every rank, as `[ranks, *rows]`. float64 represents an index too."""
    group = get_process_group(shard.group)
    local_values = torch.stack(
        torch.broadcast_tensors(*(t.double() for t in tensors if t is not None))
    )
    all_values = local_values.new_empty((group.size(), *local_values.shape))
    dist.all_gather(list(all_values), local_values, group)
    gathered = iter(all_values.unbind(1))
    return [None if t is None else next(gathered) for t in tensors]


def sum_over_shards(tensors: list[Tensor], shard: ClassShard) -> list[Tensor]:
    """Adds in rank order, so that every rank gets the same bits."""
    gathered = _all_gather([*tensors], shard)
    return [
        require_tensor(t).sum(0).to(like.dtype) for t, like in zip(gathered, tensors, strict=True)
    ]


def check_decomposable(shard: ClassShard) -> None:
    if shard.group:
        raise NotImplementedError(
            "input is sharded over classes, which allows one ordinary backward pass only: no "
            "double backward, forward mode, torch.func or export"
        )


def _merge_stats(
    shards: RowStats,
    owners: _Ownership,
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
) -> RowStats:
    scale = spec.scale if logits.temperature is None else 1 / logits.temperature.double()
    max_logit, argmax_rank = shards.max_logit.max(0)
    is_empty = shards.max_logit == -inf  # such a shard has statistics of NaN, and no probability
    d = (shards.max_logit - max_logit) * scale
    shard_sums = ((1 + shards.sum_exp_m1) * d.exp()).masked_fill(is_empty, 0)
    sum_exp = shard_sums.sum(0)
    sum_exp_m1 = torch.where(
        sum_exp < 2, torch.where(d == 0, shards.sum_exp_m1, shard_sums).sum(0), sum_exp - 1
    )
    sum_exp_m1 = torch.where(max_logit == -inf, shards.sum_exp_m1.sum(0), sum_exp_m1)
    log_sum_exp = sum_exp_m1.log1p()
    # A shard's log-probabilities exceed the row's by minus the log of the shard's probability.
    offset = torch.where(is_empty, inf + log_sum_exp, log_sum_exp - shards.sum_exp_m1.log1p() - d)

    def fill_ignored(t: Tensor, fill: int = 0) -> Tensor:
        target = labels.target
        return t if target is None else t.where(target.long() != spec.ignore_index, fill)

    if labels.target is None:
        loss = log_sum_exp.masked_fill(is_empty.all(0), inf) + 0 * sum_exp_m1
    else:
        losses = require_tensor(shards.loss).masked_fill(is_empty, 0) + owners.weight * offset
        loss = losses.where(owners.is_local > 0, 0).sum(0)
    lse = soft_loss = target_prob_sum = entropy = argmax = None
    if requested_stats.lse:
        lse = fill_ignored(
            torch.where(max_logit.isfinite(), max_logit * scale + log_sum_exp, max_logit)
        )
    if shards.soft_loss is not None and shards.target_prob_sum is not None:
        correction = (shards.target_prob_sum * offset).masked_fill(
            is_empty & (shards.target_prob_sum == 0), 0
        )
        soft_loss = fill_ignored(
            (shards.soft_loss.masked_fill(is_empty, 0) + correction).sum(0) + 0 * sum_exp_m1
        )
        target_prob_sum = shards.target_prob_sum.sum(0)
    if shards.entropy is not None:
        terms = (shard_sums * (shards.entropy + offset)).masked_fill(shard_sums == 0, 0)
        entropy = fill_ignored(terms.sum(0) / (1 + sum_exp_m1))
    if shards.argmax is not None:
        argmax = fill_ignored(shards.argmax.gather(0, argmax_rank[None])[0], spec.ignore_index)
    return RowStats(
        max_logit,
        sum_exp_m1,
        loss if requested_stats.loss else None,
        lse,
        soft_loss,
        target_prob_sum,
        entropy,
        argmax,
        loss.sum() if requested_stats.loss_sum else None,
        loss.sum() / owners.weight.sum() if requested_stats.loss_mean else None,
        owners.weight.sum() if requested_stats.weight_sum else None,
    )


def compute_sharded_grads(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    spec: StatsSpec,
    shard: ClassShard,
    needs_temperature_grad: bool,
    into: Tensor | None = None,
) -> LogitGrads:
    local_labels, local_stats, local_grads, local_spec = labels, stats, grads, spec
    if shard.group:
        local_labels, local_stats, local_grads, local_spec = _localize_gradients(
            logits, labels, stats, grads, spec, shard
        )
    records = logits, local_labels, local_stats, local_grads
    call = bind_row_stats_backward(
        *records, local_spec, needs_temperature_grad, into, shard.class_count
    )
    result = LogitGrads._make(call.run(sum(records, ()), () if into is None else (into,)))
    # The kernel omits the derivative of `lse`'s term `max_logit / temperature`. One shard adds it.
    if result.temperature is not None and grads.lse is not None and shard.first_class == 0:
        term = grads.lse * stats.max_logit / require_tensor(logits.temperature) ** 2
        if labels.target is not None:
            term = term.where(labels.target.long() != spec.ignore_index, 0)
        result.temperature.sub_(term)
    return result


def _localize_gradients(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    spec: StatsSpec,
    shard: ClassShard,
) -> tuple[Labels, SavedStats, StatGrads, StatsSpec]:
    """For a shard without the row's target, the loss's gradient is a multiple of logsumexp's."""
    check_storages(labels)
    local_labels, local_spec, (is_local, weight) = _localize_labels(logits, labels, spec, shard)
    if grads.loss is not None:
        d_loss = grads.loss if stats.weight_sum is None else grads.loss / stats.weight_sum
        d_lse = d_loss
        if labels.weight is not None:
            d_lse = d_loss * sum_over_shards([weight], shard)[0]
        d_lse = d_lse.where(~is_local, 0) + (0 if grads.lse is None else grads.lse)
        grads = grads._replace(loss=d_loss.where(is_local, 0), lse=d_lse)
    return local_labels, stats._replace(weight_sum=None), grads, local_spec
