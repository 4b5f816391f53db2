"""A divergence between logits that may be one shard of the classes. Backward is local."""

from torch import Tensor

from fused_softmax_kernels.signatures import (
    DivergenceInputs,
    DivergenceNormalizers,
    DivergenceStats,
    Labels,
    Logits,
    RequestedStats,
    require_tensor,
)

from ..runtime.divergence import NO_NORMALIZERS, DivergenceSpec, compute_divergence_stats
from ..runtime.row_stats import StatsSpec
from .vocab_parallel import ClassShard, compute_sharded_stats, sum_over_shards

_IGNORED = -1


def make_ignore_labels(non_ignored: Tensor | None) -> tuple[Labels, int]:
    """Returns targets that ignore the same rows, and their `ignore_index`."""
    return Labels(None if non_ignored is None else non_ignored.long() + _IGNORED), _IGNORED


def compute_sharded_divergence(
    pair: DivergenceInputs, spec: DivergenceSpec, shard: ClassShard
) -> DivergenceStats:
    if not shard.group:
        return compute_divergence_stats(pair, spec, NO_NORMALIZERS)
    labels, ignore_index = make_ignore_labels(pair.non_ignored)
    normalizers = []
    for x, softcap in (pair.x, spec.softcap), (pair.teacher, spec.teacher_softcap):
        stats_spec = StatsSpec(
            spec.dim, spec.backend, spec.dtype, spec.scale, softcap, ignore_index
        )
        x = x if spec.dtype.itemsize == 4 else x.double()
        stats = compute_sharded_stats(
            Logits(x, None, pair.temperature), labels, stats_spec, RequestedStats(), shard
        )
        normalizers += [stats.max_logit, stats.sum_exp_m1]
    local_stats = compute_divergence_stats(pair, spec, DivergenceNormalizers(*normalizers))
    sums = sum_over_shards(
        [local_stats.kl, local_stats.teacher_kl, require_tensor(local_stats.divergence)], shard
    )
    return DivergenceStats(*normalizers, *sums)
