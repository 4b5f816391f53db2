"""The divergence between two softmaxes, and its gradient. See `signatures.DivergenceStats`."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..series import KL_SERIES, MAX_SERIES_ARGUMENT
from ..signatures import (
    DivergenceInputGrads,
    DivergenceInputs,
    DivergenceNormalizers,
    DivergenceStats,
    Logits,
    RequestedStats,
    Scalars,
    require_tensor,
)
from .row_stats import row_stats_forward
from .rows import NO_LABELS, Rows, multiply_or_zero

NO_NORMALIZERS = DivergenceNormalizers()


class _Side(NamedTuple):
    rows: Rows
    u: Tensor
    max_logit: Tensor
    sum_exp_m1: Tensor
    d: Tensor
    p: Tensor


def _make_side(
    pair: DivergenceInputs,
    x: Tensor,
    dim: int,
    scalars: Scalars,
    max_logit: Tensor | None,
    sum_exp_m1: Tensor | None,
) -> _Side:
    if torch.float64 in (pair.x.dtype, pair.teacher.dtype):
        x = x.double()
    if pair.non_ignored is not None:
        x = x.where(pair.non_ignored.unsqueeze(dim), 0)
    logits = Logits(x, None, pair.temperature)
    rows = Rows(dim, logits, scalars)
    u = rows.compute_logits()
    if max_logit is None or sum_exp_m1 is None:
        max_logit = row_stats_forward(logits, NO_LABELS, dim, scalars, RequestedStats()).max_logit
        # The 1 that `sum_exp_m1` excludes is a constant, so its gradient is that of the whole sum.
        e = rows.apply_scale(u - rows.get_safe_max(rows.expand_row_values(max_logit))).exp()
        is_max = rows.is_class(u.argmax(dim, keepdim=True))
        sum_exp_m1 = rows.sum(torch.where(is_max, e - 1, e)).squeeze(dim)
    max_logit, sum_exp_m1 = (
        rows.get_safe_max(rows.expand_row_values(max_logit)),
        rows.expand_row_values(sum_exp_m1),
    )
    d = rows.apply_scale(u - max_logit)
    return _Side(rows, u, max_logit, sum_exp_m1, d, d.exp() / (1 + sum_exp_m1))


def _make_sides(
    pair: DivergenceInputs,
    dim: int,
    scalars: Scalars,
    normalizers: DivergenceNormalizers | DivergenceStats,
) -> tuple[_Side, _Side]:
    teacher_scalars = Scalars(scalars.scale, scalars.teacher_softcap)
    return (
        _make_side(pair, pair.x, dim, scalars, normalizers.max_logit, normalizers.sum_exp_m1),
        _make_side(
            pair,
            pair.teacher,
            dim,
            teacher_scalars,
            normalizers.teacher_max_logit,
            normalizers.teacher_sum_exp_m1,
        ),
    )


def _compute_log_ratio(student: _Side, teacher: _Side) -> Tensor:
    """Returns log(t / s), or 0 where both are 0."""
    rows, shift = student.rows, teacher.max_logit - student.max_logit
    u, v = (side.u.masked_fill(side.u == -inf, 0) for side in (student, teacher))
    is_close = rows.apply_scale(shift).abs() < 1
    logit_difference = torch.where(
        is_close, (v - u) - shift, (v - teacher.max_logit) - (u - student.max_logit)
    )
    is_infinite = logit_difference.isinf()  # must not reach the temperature's gradient
    delta = torch.where(
        is_infinite,
        logit_difference.detach(),
        rows.apply_scale(logit_difference.masked_fill(is_infinite, 0)),
    )
    delta = delta + (student.sum_exp_m1.log1p() - teacher.sum_exp_m1.log1p())
    no_s, no_t = student.u == -inf, teacher.u == -inf
    return delta.masked_fill(no_s, inf).masked_fill(no_t, -inf).masked_fill(no_s & no_t, 0)


def _compute_mixture_log_ratios(delta: Tensor, scalars: Scalars) -> tuple[Tensor, Tensor]:
    """Returns log(s / m) and log(t / m), computed relative to the larger of `s` and `t`."""
    teacher_larger = delta > 0
    coefficients = (
        delta.new_full((), scalars.student_coefficient),
        delta.new_full((), scalars.teacher_coefficient),
    )
    smaller_coefficient, larger_coefficient = (
        torch.where(teacher_larger, *s) for s in (coefficients, coefficients[::-1])
    )
    x = torch.where(teacher_larger, -delta, delta)
    mixture = larger_coefficient + smaller_coefficient * x.exp()
    mixture_m1 = smaller_coefficient * torch.where(
        x > -MAX_SERIES_ARGUMENT, _evaluate_series(-x) + x, x.exp() - 1
    )
    log_mixture = torch.where(mixture > 0.5, mixture_m1.clamp(min=-0.75).log1p(), mixture.log())
    return x.where(teacher_larger, 0) - log_mixture, x.where(~teacher_larger, 0) - log_mixture


def _evaluate_series(log_ratio: Tensor) -> Tensor:
    """Returns `log_ratio - 1 + exp(-log_ratio)` near 0, where that expression would cancel."""
    x, (last, *others) = log_ratio.where(log_ratio.abs() < MAX_SERIES_ARGUMENT, 0), KL_SERIES[::-1]
    total = torch.full_like(x, last)
    for coefficient in others:
        total = total * x + coefficient
    return x * x * total


def _compute_kl_terms(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    is_small = log_ratio.abs() < MAX_SERIES_ARGUMENT
    return torch.where(
        is_small, p * _evaluate_series(log_ratio), multiply_or_zero(p, log_ratio) - p + q
    )


def divergence_forward(
    pair: DivergenceInputs,
    dim: int,
    scalars: Scalars,
    normalizers: DivergenceNormalizers = NO_NORMALIZERS,
) -> DivergenceStats:
    if pair.x.shape[dim] == 0:  # equivalent to one class
        x, teacher = pair.x.sum(dim, keepdim=True), pair.teacher.sum(dim, keepdim=True)
        pair, normalizers = (
            DivergenceInputs(x, teacher, pair.temperature, pair.non_ignored),
            NO_NORMALIZERS,
        )
    student, teacher_side = _make_sides(pair, dim, scalars, normalizers)
    s, t, delta = student.p, teacher_side.p, _compute_log_ratio(student, teacher_side)
    if scalars.student_coefficient:
        m = scalars.student_coefficient * s + scalars.teacher_coefficient * t
        log_s, log_t = _compute_mixture_log_ratios(delta, scalars)
        kl, teacher_kl = (
            _compute_kl_terms(s, m, log_s).sum(dim),
            _compute_kl_terms(t, m, log_t).sum(dim),
        )
    else:
        # Where the student's logit is -inf the term is infinite, even if `t` has underflowed to 0.
        is_infinite = ((delta == inf) & (student.u == -inf)).any(dim)
        kl = torch.zeros_like(is_infinite, dtype=delta.dtype)
        teacher_kl = _compute_kl_terms(t, s, delta).sum(dim) + kl.masked_fill(is_infinite, inf)
    divergence = scalars.student_coefficient * kl + scalars.teacher_coefficient * teacher_kl
    if pair.non_ignored is not None:
        divergence = divergence.where(pair.non_ignored, 0)
    return DivergenceStats(
        student.max_logit.squeeze(dim),
        student.sum_exp_m1.squeeze(dim),
        teacher_side.max_logit.squeeze(dim),
        teacher_side.sum_exp_m1.squeeze(dim),
        kl,
        teacher_kl,
        divergence,
    )


def divergence_backward(
    pair: DivergenceInputs, stats: DivergenceStats, grad: Tensor, dim: int, scalars: Scalars
) -> DivergenceInputGrads:
    student, teacher = _make_sides(pair, dim, scalars, stats)
    rows, s, t, delta = student.rows, student.p, teacher.p, _compute_log_ratio(student, teacher)
    if scalars.student_coefficient:
        log_s, log_t = _compute_mixture_log_ratios(delta, scalars)
        d_s = scalars.student_coefficient * multiply_or_zero(
            s, log_s - rows.expand_row_values(stats.kl)
        )
    else:
        log_t, d_s = (
            delta,
            torch.where(
                delta.abs() < MAX_SERIES_ARGUMENT, t * (_evaluate_series(delta) - delta), s - t
            ),
        )
    d_t = scalars.teacher_coefficient * multiply_or_zero(
        t, log_t - rows.expand_row_values(stats.teacher_kl)
    )
    d_s, d_t = d_s * rows.expand_row_values(grad), d_t * rows.expand_row_values(grad)
    if pair.non_ignored is not None:
        d_s, d_t = (d.where(require_tensor(pair.non_ignored).unsqueeze(dim), 0) for d in (d_s, d_t))
    d_temperature = rows.compute_temperature_grad(d_s, student.d)
    d_temperature += rows.compute_temperature_grad(d_t, teacher.d)
    return DivergenceInputGrads(
        rows.compute_x_grad(d_s), teacher.rows.compute_x_grad(d_t), d_temperature
    )
