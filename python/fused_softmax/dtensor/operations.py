"""Runs each operation on DTensors. Callers import this lazily, since DTensor's import is slow."""

from math import inf

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_softmax_kernels.reference.rows import Rows
from fused_softmax_kernels.reference.softmax import apply_bias
from fused_softmax_kernels.signatures import (
    DivergenceInputs,
    Labels,
    Logits,
    RequestedStats,
    RowStats,
    Scalars,
    SoftmaxInputs,
)

from ..linear.cross_entropy import LossSettings, dispatch_linear_loss
from ..linear.divergence import DivergenceSettings, dispatch_linear_divergence
from ..linear.head import Head
from ..linear.row_stats import StatsSettings, dispatch_linear_stats
from ..ops.divergence import dispatch_divergence
from ..ops.row_stats import dispatch_row_stats
from ..ops.softmax import dispatch_softmax
from ..runtime.divergence import DivergenceSpec
from ..runtime.dtypes import get_compute_dtype
from ..runtime.row_stats import StatsSpec
from ..runtime.softmax import SoftmaxSpec
from .shards import Shards


def compute_softmax(inputs: SoftmaxInputs, spec: SoftmaxSpec) -> Tensor:
    shards, dim = Shards(inputs, spec.dim), spec.dim
    if shards.class_mesh_dim is None:
        return shards.wrap_elements(dispatch_softmax(shards.to_local(inputs), spec))
    scalars, shard = Scalars(spec.scale, spec.softcap), shards.get_class_shard()
    logits, scalars = apply_bias(shards.to_local(inputs), dim, scalars, spec.dtype)
    dtype = get_compute_dtype(logits.x.dtype)
    stats_spec = StatsSpec(dim, spec.backend, dtype, scalars.scale, scalars.softcap)
    with torch.no_grad():
        stats = dispatch_row_stats(logits, Labels(), stats_spec, RequestedStats(), shard)
    # The second term propagates a NaN to the whole row.
    safe_max = stats.max_logit.masked_fill(stats.max_logit == -inf, 0) + 0 * stats.sum_exp_m1
    rows = Rows(dim, logits, scalars)
    d = rows.apply_scale(rows.compute_logits() - safe_max.unsqueeze(dim))
    exp_d = d.exp()
    sum_exp = shards.sum_over_classes(rows.sum(exp_d)).clamp(min=0.5)  # 0 for a fully masked row
    y, masked_value = (d - sum_exp.log(), -inf) if spec.log else (exp_d / sum_exp, 0)
    return shards.wrap_elements(rows.fill_masked(y, masked_value).to(spec.dtype))


def compute_row_stats(
    logits: Logits, labels: Labels, spec: StatsSpec, requested: RequestedStats
) -> RowStats:
    shards = Shards((*logits, *labels), spec.dim)
    local = shards.to_local(logits), shards.to_local(labels)
    return shards.wrap_stats(dispatch_row_stats(*local, spec, requested, shards.get_class_shard()))


def compute_divergence(inputs: DivergenceInputs, spec: DivergenceSpec) -> Tensor:
    tensors = inputs if isinstance(inputs.x, DTensor) else (inputs.teacher, *inputs)
    shards = Shards(tensors, spec.dim)
    rows = dispatch_divergence(shards.to_local(inputs), spec, shards.get_class_shard())
    return shards.wrap_rows(rows)


def compute_linear_stats(head: Head, labels: Labels, settings: StatsSettings) -> RowStats:
    shards = Shards((*head, *labels), settings.spec.dim, head.weight)
    settings = settings._replace(shard=shards.get_class_shard())
    stats = dispatch_linear_stats(shards.to_local(head), shards.to_local(labels), settings)
    return shards.wrap_stats(stats)


def compute_linear_loss(
    head: Head, labels: Labels, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    shards = Shards((*head, *labels), settings.spec.dim, head.weight)
    local = shards.to_local(head), shards.to_local(labels)
    settings = settings._replace(shard=shards.get_class_shard())
    loss_sum, weight_sum = dispatch_linear_loss(*local, settings)
    return shards.sum_over_rows(loss_sum), shards.sum_over_rows(weight_sum)


def compute_linear_divergence(
    head: Head, teacher: Head, labels: Labels, settings: DivergenceSettings
) -> Tensor:
    weight = head.weight if isinstance(head.weight, DTensor) else teacher.weight
    shards = Shards((*head, *teacher, *labels), settings.spec.dim, weight)
    local = shards.to_local(head), shards.to_local(teacher), shards.to_local(labels)
    result = dispatch_linear_divergence(*local, settings._replace(shard=shards.get_class_shard()))
    return shards.sum_over_rows(result) if settings.is_summed else shards.wrap_rows(result)
