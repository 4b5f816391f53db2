"""Launches the kernels for row statistics and their gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import (
    LOSS_AND_GRADS,
    ROW_STATS_BACKWARD,
    ROW_STATS_FORWARD,
    CompileFlags,
    Labels,
    LogitGrads,
    Logits,
    LossAndGrads,
    RequestedStats,
    RowStats,
    SavedStats,
    Scalars,
    StatGrads,
    require_tensor,
)

from .allocate import META, empty_temperature_gradient
from .call_cache import Call, bind_call
from .launch_cache import get_entry, get_output_key


class StatsSpec(NamedTuple):
    dim: int
    backend: str  # "" selects the device's default
    dtype: torch.dtype  # of the statistics
    scale: float = 1.0  # the reciprocal of a temperature that is a number
    softcap: float = 0.0  # 0 for none
    ignore_index: int = -100
    smoothing: float = 0.0
    # These add the term for label smoothing or soft targets, and the z-loss, to `RowStats.loss`.
    includes_soft_loss: bool = False
    z_loss: float = 0.0

    def get_scalars(self, x: Tensor, class_count: int = 0) -> Scalars:
        """`class_count` is needed if `x` has only a shard of the classes."""
        uniform_coefficient = self.smoothing and self.smoothing / max(
            class_count or x.shape[self.dim], 1
        )
        return Scalars(
            self.scale,
            self.softcap,
            self.ignore_index,
            soft_coefficient=1.0 - self.smoothing,
            uniform_coefficient=uniform_coefficient,
            z_loss=self.z_loss,
        )

    def get_flags(self) -> CompileFlags:
        return CompileFlags(
            scaled=self.scale != 1,
            capped=self.softcap != 0,
            includes_soft_loss=self.includes_soft_loss,
            includes_z_loss=self.z_loss != 0,
        )


def bind_row_stats_forward(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    class_count: int = 0,
) -> Call:
    """The call's `spec` is `(spec, requested_stats)`."""
    entry = get_entry(
        ROW_STATS_FORWARD,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (logits, labels),
        (spec.dtype, requested_stats),
        lambda: empty_row_stats(logits.x, spec, requested_stats, META),
    )
    return bind_call(entry, spec.get_scalars(logits.x, class_count), (spec, requested_stats))


def compute_row_stats(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    class_count: int = 0,
) -> RowStats:
    call = bind_row_stats_forward(logits, labels, spec, requested_stats, class_count)
    return RowStats._make(call.run(logits + labels))


def empty_row_stats(
    like: Tensor,
    spec: StatsSpec,
    requested_stats: RequestedStats,
    device: torch.device | None = None,
) -> RowStats:
    """Allocates the statistics for the rows of `like`."""
    row_shape = (*like.shape[: spec.dim], *like.shape[spec.dim + 1 :])

    def allocate(is_requested: bool, shape: Sequence[int] = row_shape) -> Tensor | None:
        return like.new_empty(shape, dtype=spec.dtype, device=device) if is_requested else None

    return RowStats(
        max_logit=require_tensor(allocate(True)),
        sum_exp_m1=require_tensor(allocate(True)),
        loss=allocate(requested_stats.loss),
        lse=allocate(requested_stats.lse),
        soft_loss=allocate(requested_stats.soft_loss),
        target_prob_sum=allocate(requested_stats.soft_loss or spec.includes_soft_loss),
        entropy=allocate(requested_stats.entropy),
        argmax=like.new_empty(row_shape, dtype=torch.int64, device=device)
        if requested_stats.argmax
        else None,
        loss_sum=allocate(requested_stats.loss_sum, ()),
        loss_mean=allocate(requested_stats.loss_mean, ()),
        weight_sum=allocate(requested_stats.weight_sum, ()),
    )


def get_saved_stats(stats: RowStats) -> SavedStats:
    divisor = None if stats.loss_mean is None else stats.weight_sum
    entropy = None if stats.entropy is None else stats.entropy.clone()  # the caller may modify it
    return SavedStats(stats.max_logit, stats.sum_exp_m1, stats.target_prob_sum, entropy, divisor)


def bind_row_stats_backward(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    spec: StatsSpec,
    needs_temperature_grad: bool,
    into: Tensor | None = None,
    class_count: int = 0,
) -> Call:
    """The gradient of `x` goes to a new tensor, or `into` a given one, which may be `x` itself.

    The temperature's gradient omits the derivative of `lse`'s term `max_logit / temperature`.
    """
    entry = get_entry(
        ROW_STATS_BACKWARD,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (logits, labels, stats, grads),
        (needs_temperature_grad, get_output_key(into, logits.x)),
        lambda: empty_logit_gradients(logits, needs_temperature_grad, into, META),
    )
    return bind_call(entry, spec.get_scalars(logits.x, class_count), spec)


def empty_logit_gradients(
    logits: Logits,
    needs_temperature_grad: bool,
    into: Tensor | None = None,
    device: torch.device | None = None,
) -> LogitGrads:
    x = torch.empty_like(logits.x, device=device) if into is None else into
    return LogitGrads(
        x, empty_temperature_gradient(logits.temperature, needs_temperature_grad, device)
    )


def compute_loss_and_grads(
    logits: Logits,
    labels: Labels,
    spec: StatsSpec,
    grad: Tensor,
    needs_temperature_grad: bool,
    into: Tensor,
) -> LossAndGrads:
    """Computes `loss_sum`, `weight_sum` and the gradients of `loss_sum * grad`, in one kernel.

    The gradient of `x` is written to `into`, which may be `x` itself.
    """
    needs_correction = needs_temperature_grad and spec.z_loss != 0
    requested_stats = RequestedStats(lse=needs_correction, loss_sum=True, weight_sum=True)
    grads = StatGrads(loss=grad)

    def describe_outputs() -> LossAndGrads:
        logit_grads = empty_logit_gradients(logits, needs_temperature_grad, into, META)
        return LossAndGrads(*logit_grads, *empty_row_stats(logits.x, spec, requested_stats, META))

    entry = get_entry(
        LOSS_AND_GRADS,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (logits, labels, grads),
        (spec.dtype, needs_temperature_grad, get_output_key(into, logits.x)),
        describe_outputs,
    )
    out = LossAndGrads._make(
        entry.run(spec.get_scalars(logits.x), logits + labels + grads, (into,))
    )
    if (
        needs_correction
    ):  # the kernel omits the derivative of `lse`'s term `max_logit / temperature`
        lse, temperature = require_tensor(out.lse), require_tensor(logits.temperature)
        term = 2 * spec.z_loss * grad * lse * require_tensor(out.max_logit) / temperature**2
        require_tensor(out.temperature).sub_(term.where(lse != 0, 0))  # `lse` is 0 if ignored
    return out
