"""Computes row statistics for the public functions, from ordinary tensors or DTensors."""

from torch import Tensor

from fused_softmax_kernels.signatures import Labels, Logits, RequestedStats, RowStats

from ..linear.head import Head, LinearSpec
from ..linear.row_stats import StatsSettings, dispatch_linear_stats
from ..ops.row_stats import dispatch_row_stats
from ..ops.vocab_parallel import ALL_CLASSES
from ..runtime.call_cache import CallKey
from ..runtime.row_stats import StatsSpec
from .checks import has_dtensor

NO_LABELS = Labels()


def compute_logit_stats(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    key: CallKey | None = None,
) -> RowStats:
    if has_dtensor(*logits, *labels):
        from ..dtensor import operations as dtensor

        return dtensor.compute_row_stats(logits, labels, spec, requested_stats)
    return dispatch_row_stats(logits, labels, spec, requested_stats, ALL_CLASSES, key)


def compute_head_stats(
    head: Head, labels: Labels, spec: StatsSpec, linear: LinearSpec, requested_stats: RequestedStats
) -> RowStats:
    settings = StatsSettings(spec, linear, ALL_CLASSES, requested_stats)
    if has_dtensor(*head, *labels):
        from ..dtensor import operations as dtensor

        return dtensor.compute_linear_stats(head, labels, settings)
    return dispatch_linear_stats(head, labels, settings)


def sum_rows(values: Tensor) -> Tensor:
    """Returns `values.sum()`, replicated on all ranks if it is a DTensor."""
    if has_dtensor(values):
        from ..dtensor.shards import replicate_tensor

        return replicate_tensor(values.sum())
    return values.sum()
