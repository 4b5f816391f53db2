"""The divergence between two softmaxes, and its gradient. See `signatures.DivergenceStats`."""

from math import inf, nan

from llvmlite import ir

from ..series import FLOAT32_TERM_COUNT, KL_SERIES, MAX_SERIES_ARGUMENT
from .common.elementary import compute_exp_and_expm1, evaluate_polynomial, exp, log, log1p
from .common.logits import (
    apply_softcap,
    compute_softcap_derivative,
    compute_temperature_terms,
    load_scale,
    multiply_or_zero,
    store_temperature_grad,
)
from .common.memory import (
    load_row,
    load_row_buffer,
    load_tile,
    overwrite_tile,
    prefetch_tile,
    store_row,
    store_row_buffer,
    store_tile,
)
from .common.tiles import (
    Tile,
    advance_tile,
    align_steps,
    begin_tiles,
    broadcast_to_rows,
    count_steps,
    count_steps_if,
    fill_tile,
    fold_register_sum,
    get_job_field,
    has_flag,
    has_operand,
    make_accumulator,
    reduce_row_max,
    reduce_row_sum,
    reduce_sum_exp_m1,
    zero_overlap,
)
from .common.vector import (
    BOOL,
    F32,
    Vector,
    fma,
    force_inline,
    inline,
    is_any_true,
    is_finite,
    maximum,
    minimum,
    where,
)

# `max_logit` and `sum_exp_m1`, of the student and then of the teacher.
type Normalizers = tuple[Vector, Vector, Vector, Vector]


def divergence_forward(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        if has_operand(tile, "normalizers.max_logit"):
            normalizers = (
                load_row(tile, "normalizers.max_logit"),
                load_row(tile, "normalizers.sum_exp_m1"),
                load_row(tile, "normalizers.teacher_max_logit"),
                load_row(tile, "normalizers.teacher_sum_exp_m1"),
            )
        else:
            normalizers = _compute_normalizers(tile)
        kl, teacher_kl = _compute_kls(tile, normalizers)
        max_logit, sum_exp_m1, teacher_max_logit, teacher_sum_exp_m1 = normalizers
        store_row(tile, "out.max_logit", max_logit)
        store_row(tile, "out.sum_exp_m1", sum_exp_m1)
        store_row(tile, "out.teacher_max_logit", teacher_max_logit)
        store_row(tile, "out.teacher_sum_exp_m1", teacher_sum_exp_m1)
        store_row(tile, "out.kl", kl)
        store_row(tile, "out.teacher_kl", teacher_kl)
        _store_divergence(tile, kl, teacher_kl)


def divergence_backward(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        normalizers = (
            load_row(tile, "stats.max_logit"),
            load_row(tile, "stats.sum_exp_m1"),
            load_row(tile, "stats.teacher_max_logit"),
            load_row(tile, "stats.teacher_sum_exp_m1"),
        )
        kl, teacher_kl = load_row(tile, "stats.kl"), load_row(tile, "stats.teacher_kl")
        _store_grads(tile, normalizers, kl, teacher_kl)


def divergence_and_grads(job: Tile) -> None:
    """Writes each tile's gradients while its logits are in cache."""
    tile = begin_tiles(job)
    while advance_tile(tile):
        normalizers = _compute_normalizers(tile)
        kl = teacher_kl = broadcast_to_rows(tile, 0.0)
        if not _sums_kl_with_grads(tile):
            kl, teacher_kl = _compute_kls(tile, normalizers)
        teacher_terms = _store_grads(tile, normalizers, kl, teacher_kl)
        if _sums_kl_with_grads(tile):
            teacher_kl = reduce_row_sum(tile, teacher_terms)
        _store_divergence(tile, kl, teacher_kl)


@inline
def _sums_kl_with_grads(tile: Tile) -> ir.Value:
    """The student's gradient of the forward KL does not depend on the KL, which saves a pass."""
    needs_kl = tile.has_operand("out.teacher") or tile.has_operand("out.temperature")
    return BOOL(
        "out.divergence" in tile.operands and not (needs_kl or tile.config.flags.use_mixture)
    )


@force_inline
def _compute_normalizers(tile: Tile) -> Normalizers:
    scale, non_ignored = load_scale(tile, "pair"), _load_non_ignored(tile)
    maxima = teacher_maxima = fill_tile(tile, -inf)
    for step in range(count_steps_if(tile, non_ignored)):
        maxima = maximum(maxima, _load_capped(tile, "pair.x", step))
        teacher_maxima = maximum(teacher_maxima, _load_capped(tile, "pair.teacher", step))
    max_logit, teacher_max_logit = (
        reduce_row_max(tile, maxima),
        reduce_row_max(tile, teacher_maxima),
    )
    return (
        max_logit,
        _compute_sum_exp_m1(tile, "pair.x", max_logit, scale, non_ignored),
        teacher_max_logit,
        _compute_sum_exp_m1(tile, "pair.teacher", teacher_max_logit, scale, non_ignored),
    )


@force_inline
def _compute_kls(tile: Tile, normalizers: Normalizers) -> tuple[Vector, Vector]:
    """Returns `kl` and `teacher_kl`."""
    scale, non_ignored = load_scale(tile, "pair"), _load_non_ignored(tile)
    student_coefficient = get_job_field(tile, "student_coefficient")
    teacher_coefficient = get_job_field(tile, "teacher_coefficient")
    max_logit, sum_exp_m1, teacher_max_logit, teacher_sum_exp_m1 = normalizers
    offset = _compute_log_ratio_offset(
        max_logit, sum_exp_m1, teacher_max_logit, teacher_sum_exp_m1, scale
    )
    terms = teacher_terms = fold_register_sum(make_accumulator(tile))
    for step in range(count_steps_if(tile, non_ignored)):
        prefetch_tile(tile, "pair.x", step, 1)
        prefetch_tile(tile, "pair.teacher", step, 1)
        u, v = _load_capped(tile, "pair.x", step), _load_capped(tile, "pair.teacher", step)
        s = _load_probability(tile, "pair.x", step, max_logit, sum_exp_m1, scale)
        t = _load_probability(
            tile, "pair.teacher", step, teacher_max_logit, teacher_sum_exp_m1, scale
        )
        delta = _compute_log_ratio(u, v, max_logit, teacher_max_logit, scale, offset)
        if has_flag(tile, "use_mixture"):
            m = student_coefficient * s + teacher_coefficient * t
            log_mixture = _compute_log_mixture(tile, delta)
            log_s, log_t = minimum(-delta, 0) - log_mixture, minimum(delta, 0) - log_mixture
            terms += _fold_terms(tile, step, _compute_kl_term(s, m, log_s))
            teacher_terms += _fold_terms(tile, step, _compute_kl_term(t, m, log_t))
        else:
            teacher_terms += _fold_terms(tile, step, _compute_forward_kl_term(t, s, delta, u))
    return reduce_row_sum(tile, terms), reduce_row_sum(tile, teacher_terms)


@inline
def _store_divergence(tile: Tile, kl: Vector, teacher_kl: Vector) -> None:
    total = tile["student_coefficient"] * kl + tile["teacher_coefficient"] * teacher_kl
    store_row(tile, "out.divergence", where(_load_non_ignored(tile), maximum(total, 0), 0))


@force_inline
def _store_grads(tile: Tile, normalizers: Normalizers, kl: Vector, teacher_kl: Vector) -> Vector:
    """If `_sums_kl_with_grads`, returns each lane's partial sum of `teacher_kl`."""
    scale, non_ignored = load_scale(tile, "pair"), _load_non_ignored(tile)
    student_coefficient = get_job_field(tile, "student_coefficient")
    teacher_coefficient = get_job_field(tile, "teacher_coefficient")
    max_logit, sum_exp_m1, teacher_max_logit, teacher_sum_exp_m1 = normalizers
    grad = load_row(tile, "grads.divergence")
    offset = _compute_log_ratio_offset(
        max_logit, sum_exp_m1, teacher_max_logit, teacher_sum_exp_m1, scale
    )

    align_steps(tile)
    terms = teacher_terms = fold_register_sum(make_accumulator(tile))
    for step in range(count_steps_if(tile, non_ignored)):
        u, v = _load_capped(tile, "pair.x", step), _load_capped(tile, "pair.teacher", step)
        s = _load_probability(tile, "pair.x", step, max_logit, sum_exp_m1, scale)
        t = _load_probability(
            tile, "pair.teacher", step, teacher_max_logit, teacher_sum_exp_m1, scale
        )
        delta = _compute_log_ratio(u, v, max_logit, teacher_max_logit, scale, offset)
        d, teacher_d = (u - max_logit) * scale, (v - teacher_max_logit) * scale
        if has_flag(tile, "use_mixture"):
            log_mixture = _compute_log_mixture(tile, delta)
            log_s, log_t = minimum(-delta, 0) - log_mixture, minimum(delta, 0) - log_mixture
            d_s = grad * student_coefficient * multiply_or_zero(s, log_s - kl)
        elif _sums_kl_with_grads(tile):
            log_t, d_s = delta, grad * _subtract_by_series(s, t, delta)
        else:
            difference = _subtract_by_expm1(d, teacher_d, sum_exp_m1, teacher_sum_exp_m1, delta)
            log_t, d_s = delta, grad * difference
        if _sums_kl_with_grads(tile):
            prefetch_tile(tile, "pair.x", step, 1)
            prefetch_tile(tile, "pair.teacher", step, 1)
            teacher_terms += _fold_terms(tile, step, _compute_forward_kl_term(t, s, delta, u))
        d_t = grad * teacher_coefficient * multiply_or_zero(t, log_t - teacher_kl)
        d_x = _compute_input_grad(tile, "pair.x", u, d_s * scale, non_ignored)
        d_teacher = _compute_input_grad(tile, "pair.teacher", v, d_t * scale, non_ignored)
        overwrite_tile(tile, "out.x", step, d_x)
        overwrite_tile(tile, "out.teacher", step, d_teacher)
        if has_operand(tile, "out.temperature"):
            step_terms = compute_temperature_terms(d_s, d)
            step_terms += compute_temperature_terms(d_t, teacher_d)
            terms += _fold_terms(tile, step, where(non_ignored, step_terms, 0))
    store_temperature_grad(tile, terms, scale)

    if not is_any_true(non_ignored):
        for step in range(count_steps(tile)):
            store_tile(tile, "out.x", step, fill_tile(tile, 0))
            store_tile(tile, "out.teacher", step, fill_tile(tile, 0))
    return teacher_terms


@force_inline
def _compute_sum_exp_m1(
    tile: Tile, operand: str, max_logit: Vector, scale: Vector, non_ignored: Vector
) -> Vector:
    partial_sums = sum_below_max = fold_register_sum(make_accumulator(tile))
    for step in range(count_steps_if(tile, non_ignored)):
        d = (_load_capped(tile, operand, step) - max_logit) * scale
        e = exp(d)
        store_row_buffer(tile, _get_buffer_step(tile, operand, step), e)
        e = zero_overlap(tile, step, e)
        partial_sums += fold_register_sum(e)
        sum_below_max += fold_register_sum(where(d == 0, 0, e))
    return reduce_sum_exp_m1(tile, reduce_row_sum(tile, partial_sums), sum_below_max)


@inline
def _load_non_ignored(tile: Tile) -> Vector:
    if tile.has_operand("pair.non_ignored"):
        return load_row(tile, "pair.non_ignored")
    return tile.make_constant(1, BOOL)


def _get_softcap(tile: Tile, operand: str) -> Vector | None:
    if operand == "pair.teacher":
        return tile["teacher_softcap"] if tile.config.flags.teacher_capped else None
    return tile["softcap"] if tile.config.flags.capped else None


@inline
def _load_capped(tile: Tile, operand: str, step: Vector) -> Vector:
    x, cap = load_tile(tile, operand, step), _get_softcap(tile, operand)
    return (x if cap is None else apply_softcap(x, cap)).broadcast_to(tile.shape)


@inline
def _compute_input_grad(
    tile: Tile, operand: str, u: Vector, d_u: Vector, non_ignored: Vector
) -> Vector:
    cap = _get_softcap(tile, operand)
    return where(non_ignored, d_u if cap is None else d_u * compute_softcap_derivative(u, cap), 0)


@inline
def _fold_terms(tile: Tile, step: Vector, terms: Vector) -> Vector:
    return fold_register_sum(zero_overlap(tile, step, terms))


@inline
def _get_buffer_step(tile: Tile, operand: str, step: Vector) -> Vector:
    """The student's and the teacher's steps alternate in the row buffer."""
    return step * 2 + int(operand == "pair.teacher")


@inline
def _load_probability(
    tile: Tile, operand: str, step: Vector, max_logit: Vector, sum_exp_m1: Vector, scale: Vector
) -> Vector:
    """Reuses the exponentials of `_compute_sum_exp_m1`, if that has run and buffered them."""
    if tile.config.has_row_buffer and "normalizers.max_logit" not in tile.operands:
        e = load_row_buffer(tile, _get_buffer_step(tile, operand, step))
    else:
        e = exp((_load_capped(tile, operand, step) - max_logit) * scale)
    return e * (1 / (1 + sum_exp_m1))


def _are_maxima_close(max_logit: Vector, teacher_max_logit: Vector, scale: Vector) -> Vector:
    """If so, `_compute_log_ratio` subtracts the logits from each other first, which is exact."""
    return ((teacher_max_logit - max_logit) * scale).abs() < 1


@inline
def _compute_log_ratio_offset(
    max_logit: Vector,
    sum_exp_m1: Vector,
    teacher_max_logit: Vector,
    teacher_sum_exp_m1: Vector,
    scale: Vector,
) -> Vector:
    """Returns the term of log(t / s) that all classes of a row share."""
    difference = (sum_exp_m1 - teacher_sum_exp_m1).abs()
    magnitude = log1p(difference / (1 + minimum(sum_exp_m1, teacher_sum_exp_m1)))
    is_close = _are_maxima_close(max_logit, teacher_max_logit, scale)
    shift = where(is_close, (teacher_max_logit - max_logit) * scale, 0)
    return where(sum_exp_m1 < teacher_sum_exp_m1, -magnitude, magnitude) - shift


@inline
def _compute_log_ratio(
    u: Vector,
    v: Vector,
    max_logit: Vector,
    teacher_max_logit: Vector,
    scale: Vector,
    offset: Vector,
) -> Vector:
    """Returns log(t / s), which is NaN where both are 0."""
    is_close = _are_maxima_close(max_logit, teacher_max_logit, scale)
    difference = (v - where(is_close, 0, teacher_max_logit)) - (u - where(is_close, 0, max_logit))
    return fma(difference, scale, offset)


def _is_in_series_range(log_ratio: Vector) -> Vector:
    return log_ratio.abs() < MAX_SERIES_ARGUMENT


def _evaluate_series(x: Vector) -> Vector:
    """Returns `x - 1 + exp(-x)` for small `x`, without cancellation."""
    coefficients = KL_SERIES[:FLOAT32_TERM_COUNT] if x.element_type == F32 else KL_SERIES
    return x * x * evaluate_polynomial(x, coefficients)


@inline
def _compute_kl_term(p: Vector, q: Vector, log_ratio: Vector) -> Vector:
    direct = multiply_or_zero(p, log_ratio - 1) + q
    return where(_is_in_series_range(log_ratio), p * _evaluate_series(log_ratio), direct)


@inline
def _compute_forward_kl_term(t: Vector, s: Vector, delta: Vector, u: Vector) -> Vector:
    """Where `u` is -inf the term is infinite, even if `t` has underflowed to 0."""
    return where((delta == inf) & (u == -inf), inf, _compute_kl_term(t, s, delta))


@inline
def _subtract_by_series(s: Vector, t: Vector, delta: Vector) -> Vector:
    """Returns `s - t` without cancellation. It shares its series with `_compute_kl_term`."""
    return where(_is_in_series_range(delta), t * (_evaluate_series(delta) - delta), s - t)


@inline
def _subtract_by_expm1(
    d: Vector, teacher_d: Vector, sum_exp_m1: Vector, teacher_sum_exp_m1: Vector, delta: Vector
) -> Vector:
    """Returns `s - t` without cancellation, from only the larger of the two."""
    is_teacher_larger = delta > 0
    # A NaN in the teacher's row makes `delta` NaN, which selects the student's side.
    student_factor = where(is_finite(teacher_sum_exp_m1), -1 / (1 + sum_exp_m1), nan)
    factor = where(is_teacher_larger, 1 / (1 + teacher_sum_exp_m1), student_factor)
    _, ratio_m1 = compute_exp_and_expm1(-delta.abs())
    return exp(where(is_teacher_larger, teacher_d, d)) * factor * ratio_m1


@inline
def _compute_log_mixture(tile: Tile, delta: Vector) -> Vector:
    """Returns log(m / max(s, t))."""
    student, teacher = tile["student_coefficient"], tile["teacher_coefficient"]
    minor, major = where(delta > 0, student, teacher), where(delta > 0, teacher, student)
    ratio, ratio_m1 = compute_exp_and_expm1(-delta.abs())
    mixture = fma(minor, ratio, major)
    rounding_error = minor * ratio_m1 - (mixture - 1)
    return log(mixture) + where(mixture > 0.5, rounding_error * (2 - mixture), 0)  # as in log1p
