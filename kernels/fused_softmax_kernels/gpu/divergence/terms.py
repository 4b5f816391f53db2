"""Loads a span of both sides, and computes its terms of the divergence and its gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import series
from ...signatures import (
    DivergenceAndGrads,
    DivergenceInputGrads,
    DivergenceInputs,
)
from ..common.elementary import (
    apply_softcap,
    compute_fast_exp,
    compute_log1p,
    compute_reciprocal,
    compute_softcap_derivative,
    multiply_or_zero,
)
from ..common.logits import load_scale, make_constant
from ..common.memory import (
    DEFAULT_EVICTION,
    load_raw,
    load_row,
    store_span,
)
from ..common.tiles import (
    INF,
    Span,
    Tile,
    reduce_thread_sum,
    to_compute_dtype,
)

MAX_SERIES_ARGUMENT = tl.constexpr(series.MAX_SERIES_ARGUMENT)
KL_SERIES = tl.constexpr(series.KL_SERIES)
FLOAT32_TERM_COUNT = tl.constexpr(series.FLOAT32_TERM_COUNT)
FLOAT64_TERM_COUNT = tl.constexpr(len(series.KL_SERIES))


class Settings(NamedTuple):
    non_ignored: tl.tensor
    # The rows to load. Narrow rows are loaded even if ignored, so as not to wait for `non_ignored`.
    load_mask: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor
    teacher_softcap: tl.tensor
    student_coefficient: tl.tensor
    teacher_coefficient: tl.tensor


class Normalizer(NamedTuple):
    """Of the student's or the teacher's softmax."""

    max_logit: tl.tensor
    sum_exp_m1: tl.tensor


class RowFactors(NamedTuple):
    """Per-row inputs of the gradient."""

    student: Normalizer
    teacher: Normalizer
    kl: tl.tensor
    teacher_kl: tl.tensor
    grad: tl.tensor


@triton.jit
def load_settings(
    pair: DivergenceInputs,
    tile: Tile,
    scale: tl.tensor,
    softcap: tl.tensor,
    teacher_softcap: tl.tensor,
    student_coefficient: tl.tensor,
    teacher_coefficient: tl.tensor,
    CONFIG: tl.constexpr,
) -> Settings:
    non_ignored = tile.valid
    if pair.non_ignored is not None:
        non_ignored = non_ignored & (load_row(pair.non_ignored, tile, CONFIG) != 0)
    return Settings(
        non_ignored,
        non_ignored if CONFIG.skips_ignored_rows else tile.valid,
        load_scale(pair.temperature, tile, scale, CONFIG),
        make_constant(softcap, CONFIG),
        make_constant(teacher_softcap, CONFIG),
        make_constant(student_coefficient, CONFIG),
        make_constant(teacher_coefficient, CONFIG),
    )


@triton.jit
def load_logit_pair(
    pair: DivergenceInputs,
    settings: Settings,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = DEFAULT_EVICTION,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns `u` and `v`, with -inf where the span is out of bounds."""
    u = to_compute_dtype(load_raw(pair.x, tile, span, -INF, CONFIG, EVICTION_POLICY), CONFIG)
    v = to_compute_dtype(load_raw(pair.teacher, tile, span, -INF, CONFIG, EVICTION_POLICY), CONFIG)
    if CONFIG.capped:
        u = apply_softcap(u, settings.softcap, span.in_bounds)
    if CONFIG.teacher_capped:
        v = apply_softcap(v, settings.teacher_softcap, span.in_bounds)
    return u, v


@triton.jit
def _compute_probs(
    u: tl.tensor, v: tl.tensor, student: Normalizer, teacher: Normalizer, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns `s`, `t` and `log(t / s)`, which is NaN where both are 0."""
    s = compute_fast_exp(u - student.max_logit, scale) * compute_reciprocal(1 + student.sum_exp_m1)
    t = compute_fast_exp(v - teacher.max_logit, scale) * compute_reciprocal(1 + teacher.sum_exp_m1)
    min_sum_m1 = tl.minimum(student.sum_exp_m1, teacher.sum_exp_m1)
    sum_difference = tl.abs(student.sum_exp_m1 - teacher.sum_exp_m1)
    log_sum_ratio = compute_log1p(sum_difference * compute_reciprocal(1 + min_sum_m1))
    max_difference = (teacher.max_logit - student.max_logit) * scale
    is_close = tl.abs(max_difference) < 1  # then `v - u` is computed first, which is exact
    offset = tl.where(student.sum_exp_m1 < teacher.sum_exp_m1, -log_sum_ratio, log_sum_ratio)
    offset -= tl.where(is_close, max_difference, 0)
    shifted_v = v - tl.where(is_close, 0, teacher.max_logit)
    logit_difference = shifted_v - (u - tl.where(is_close, 0, student.max_logit))
    return s, t, logit_difference * scale + offset


@triton.jit
def _evaluate_series(x: tl.tensor) -> tl.tensor:
    """Returns `x - 1 + exp(-x)` without cancellation, for `abs(x) < MAX_SERIES_ARGUMENT`."""
    term_count: tl.constexpr = FLOAT64_TERM_COUNT if x.dtype == tl.float64 else FLOAT32_TERM_COUNT
    polynomial = tl.full(x.shape, KL_SERIES[term_count - 1], x.dtype)
    for k in tl.static_range(term_count - 2, -1, -1):
        polynomial = polynomial * x + tl.full((), KL_SERIES[k], x.dtype)
    return x * x * polynomial


@triton.jit
def _compute_kl_term(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    """Returns `p * log_ratio - p + q`, where `log_ratio` is `log(p / q)`."""
    return tl.where(
        tl.abs(log_ratio) < MAX_SERIES_ARGUMENT,
        p * _evaluate_series(log_ratio),
        multiply_or_zero(p, log_ratio - 1) + q,
    )


@triton.jit
def _compute_mixture_logs(log_ratio: tl.tensor, settings: Settings) -> tuple[tl.tensor, tl.tensor]:
    """Returns `log(s / m)` and `log(t / m)`, given `log(t / s)`."""
    student, teacher = settings.student_coefficient, settings.teacher_coefficient
    min_coefficient = tl.where(log_ratio > 0, student, teacher)  # of min(s, t)
    max_coefficient = tl.where(log_ratio > 0, teacher, student)
    distance = tl.abs(log_ratio)
    ratio = compute_fast_exp(distance, -1)
    mixture = min_coefficient * ratio + max_coefficient  # m / max(s, t)
    is_close = distance < MAX_SERIES_ARGUMENT
    ratio_m1 = tl.where(is_close, _evaluate_series(distance) - distance, ratio - 1)
    rounding_error = min_coefficient * ratio_m1 - (mixture - 1)  # corrected as in log1p
    log_mixture = tl.log(mixture) + tl.where(mixture > 0.5, rounding_error * (2 - mixture), 0)
    return tl.minimum(-log_ratio, 0) - log_mixture, tl.minimum(log_ratio, 0) - log_mixture


@triton.jit
def accumulate_kls(
    kls: "tuple[tl.tensor, tl.tensor]",
    logits: "tuple[tl.tensor, tl.tensor]",
    student: Normalizer,
    teacher: Normalizer,
    settings: Settings,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds a span's terms to `kls`, each thread's partial sums of `kl` and `teacher_kl`."""
    kl, teacher_kl = kls
    u, v = logits
    s, t, log_ratio = _compute_probs(u, v, student, teacher, settings.scale)
    if CONFIG.use_mixture:
        m = settings.student_coefficient * s + settings.teacher_coefficient * t
        log_s, log_t = _compute_mixture_logs(log_ratio, settings)
        kl += reduce_thread_sum((_compute_kl_term(s, m, log_s),), CONFIG)
        term = _compute_kl_term(t, m, log_t)
    else:
        # Where the student's logit is -inf the term is infinite, even if `t` has underflowed to 0.
        term = tl.where((log_ratio == INF) & (u == -INF), INF, _compute_kl_term(t, s, log_ratio))
    return kl, teacher_kl + reduce_thread_sum((term,), CONFIG)


@triton.jit
def store_grads(
    out: "DivergenceInputGrads | DivergenceAndGrads",
    settings: Settings,
    row: RowFactors,
    tile: Tile,
    span: Span,
    logits: "tuple[tl.tensor, tl.tensor]",
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Stores a span of the gradients. Returns each thread's partial sum for the temperature's."""
    non_ignored, scale = settings.non_ignored, settings.scale
    u, v = logits
    s, t, log_ratio = _compute_probs(u, v, row.student, row.teacher, scale)
    if CONFIG.use_mixture:
        log_s, log_t = _compute_mixture_logs(log_ratio, settings)
        d_s = row.grad * settings.student_coefficient * multiply_or_zero(s, log_s - row.kl)
    else:
        log_t, is_close = log_ratio, tl.abs(log_ratio) < MAX_SERIES_ARGUMENT
        d_s = row.grad * tl.where(is_close, t * (_evaluate_series(log_ratio) - log_ratio), s - t)
    d_t = row.grad * settings.teacher_coefficient * multiply_or_zero(t, log_t - row.teacher_kl)
    if out.x is not None:
        d_u = d_s * compute_softcap_derivative(u, settings.softcap) if CONFIG.capped else d_s
        store_span(out.x, tile, span, tl.where(non_ignored, d_u * scale, 0), CONFIG)
    if out.teacher is not None:
        d_v = d_t
        if CONFIG.teacher_capped:
            d_v *= compute_softcap_derivative(v, settings.teacher_softcap)
        store_span(out.teacher, tile, span, tl.where(non_ignored, d_v * scale, 0), CONFIG)
    terms = tl.where(u == -INF, 0, d_s * (u - row.student.max_logit))
    terms += tl.where(v == -INF, 0, d_t * (v - row.teacher.max_logit))
    return reduce_thread_sum((tl.where(non_ignored, terms * scale, 0),), CONFIG)
