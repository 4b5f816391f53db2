"""The divergence's kernels, and their loops over a row's blocks.

Forward reads a row once if it fits in registers, or if the direct formula of `sums` is accurate.
Otherwise a second pass adds the terms. A split row takes three launches: the sums, the terms, and
their total.
"""

import triton
import triton.language as tl

from ...signatures import (
    DivergenceAndGrads,
    DivergenceGrad,
    DivergenceInputGrads,
    DivergenceInputs,
    DivergenceNormalizers,
    DivergenceStats,
)
from ..common.logits import check_temperatures
from ..common.memory import DEFAULT_EVICTION, EVICT_FIRST, load_row, store_partial, store_row
from ..common.tiles import (
    Sizes,
    Span,
    Tile,
    get_block_range,
    make_accumulator,
    make_body_span,
    make_peel_span,
    make_row_spans,
    make_tile,
    mask_rows,
    reduce_row_sum,
    to_compute_dtype,
)
from .sums import (
    Sums,
    combine_sums,
    compute_direct_kl,
    compute_sums,
    get_normalizer,
    load_partial_values,
    reduce_normalizer,
    store_sums,
)
from .terms import (
    Normalizer,
    RowFactors,
    Settings,
    accumulate_kls,
    load_logit_pair,
    load_settings,
    store_grads,
)

KL_FIELD, TEACHER_KL_FIELD = tl.constexpr(6), tl.constexpr(7)  # of the partial results


@triton.jit
def divergence_forward(
    pair: DivergenceInputs,
    normalizers: DivergenceNormalizers,
    out: DivergenceStats,
    partials: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    teacher_softcap: tl.float64,
    student_coefficient: tl.float64,
    teacher_coefficient: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(pair.x, sizes, CONFIG)
    settings = load_settings(
        pair,
        tile,
        scale,
        softcap,
        teacher_softcap,
        student_coefficient,
        teacher_coefficient,
        CONFIG,
    )
    check_temperatures(pair.temperature, tile, CONFIG)
    if CONFIG.fits_in_registers:
        spans = make_row_spans(tile, tile.valid, CONFIG)
        row_logits = [load_logit_pair(pair, settings, tile, span, CONFIG) for span in spans]
        if normalizers.max_logit is None:
            student = reduce_normalizer(
                [logits[0] for logits in row_logits], settings, tile, CONFIG
            )
            teacher = reduce_normalizer(
                [logits[1] for logits in row_logits], settings, tile, CONFIG
            )
        else:
            student, teacher = _load_normalizers(normalizers, tile, CONFIG)
        kls = _sum_row_terms(row_logits, student, teacher, settings, CONFIG)
        _store_stats(out, student, teacher, kls, settings, tile, CONFIG)
    elif normalizers.max_logit is not None:
        student, teacher = _load_normalizers(normalizers, tile, CONFIG)
        kls = _sum_block_terms(pair, student, teacher, settings, tile, sizes, True, CONFIG)
        _store_stats(out, student, teacher, kls, settings, tile, CONFIG)
    elif CONFIG.is_split_stage and not CONFIG.is_combine_stage:
        store_sums(partials, compute_sums(pair, settings, tile, sizes, CONFIG), CONFIG)
    else:
        if CONFIG.is_combine_stage:
            sums = combine_sums(partials, settings, tile, sizes, CONFIG)
        else:
            sums = compute_sums(pair, settings, tile, sizes, CONFIG)
        kls = _compute_kls(pair, partials, sums, settings, tile, sizes, CONFIG)
        if CONFIG.is_split_stage:
            store_partial(partials, KL_FIELD, kls[0], CONFIG)
            store_partial(partials, TEACHER_KL_FIELD, kls[1], CONFIG)
        else:
            student, teacher = get_normalizer(sums.student), get_normalizer(sums.teacher)
            _store_stats(out, student, teacher, kls, settings, tile, CONFIG)


@triton.jit
def divergence_backward(
    pair: DivergenceInputs,
    stats: DivergenceStats,
    grads: DivergenceGrad,
    out: DivergenceInputGrads,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    teacher_softcap: tl.float64,
    student_coefficient: tl.float64,
    teacher_coefficient: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(pair.x, sizes, CONFIG)
    settings = load_settings(
        pair,
        tile,
        scale,
        softcap,
        teacher_softcap,
        student_coefficient,
        teacher_coefficient,
        CONFIG,
    )
    student, teacher = _load_normalizers(stats, tile, CONFIG)
    kl, teacher_kl = load_row(stats.kl, tile, CONFIG), load_row(stats.teacher_kl, tile, CONFIG)
    grad = to_compute_dtype(load_row(grads.divergence, tile, CONFIG), CONFIG)
    row = RowFactors(student, teacher, kl, teacher_kl, grad)
    if CONFIG.fits_in_registers:
        spans = make_row_spans(tile, tile.valid, CONFIG)
        row_logits = [load_logit_pair(pair, settings, tile, span, CONFIG) for span in spans]
        _store_row_grads(out, row, row_logits, spans, settings, tile, CONFIG)
    else:
        _store_block_grads(pair, out, row, settings, tile, sizes, False, CONFIG)


@triton.jit
def divergence_and_grads(
    pair: DivergenceInputs,
    grads: DivergenceGrad,
    out: DivergenceAndGrads,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    teacher_softcap: tl.float64,
    student_coefficient: tl.float64,
    teacher_coefficient: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(pair.x, sizes, CONFIG)
    settings = load_settings(
        pair,
        tile,
        scale,
        softcap,
        teacher_softcap,
        student_coefficient,
        teacher_coefficient,
        CONFIG,
    )
    check_temperatures(pair.temperature, tile, CONFIG)
    grad = to_compute_dtype(load_row(grads.divergence, tile, CONFIG), CONFIG)
    if CONFIG.fits_in_registers:
        spans = make_row_spans(tile, tile.valid, CONFIG)
        row_logits = [load_logit_pair(pair, settings, tile, span, CONFIG) for span in spans]
        student = reduce_normalizer([logits[0] for logits in row_logits], settings, tile, CONFIG)
        teacher = reduce_normalizer([logits[1] for logits in row_logits], settings, tile, CONFIG)
        kls = _sum_row_terms(row_logits, student, teacher, settings, CONFIG)
        row = RowFactors(student, teacher, kls[0], kls[1], grad)
        _store_row_grads(out, row, row_logits, spans, settings, tile, CONFIG)
    else:
        sums = compute_sums(pair, settings, tile, sizes, CONFIG)
        student, teacher = get_normalizer(sums.student), get_normalizer(sums.teacher)
        if CONFIG.use_mixture or out.teacher is not None or out.temperature is not None:
            kls = _compute_kls(pair, None, sums, settings, tile, sizes, CONFIG)
            row = RowFactors(student, teacher, kls[0], kls[1], grad)
            _store_block_grads(pair, out, row, settings, tile, sizes, True, CONFIG)
        else:  # the student's gradient does not depend on the KL, so one pass computes both
            row = RowFactors(student, teacher, 0, 0, grad)
            kls = _store_block_grads(pair, out, row, settings, tile, sizes, True, CONFIG)
    _store_divergence(out, kls, settings, tile, CONFIG)


@triton.jit
def _load_normalizers(
    stats: "DivergenceNormalizers | DivergenceStats", tile: Tile, CONFIG: tl.constexpr
) -> tuple[Normalizer, Normalizer]:
    student = Normalizer(
        load_row(stats.max_logit, tile, CONFIG), load_row(stats.sum_exp_m1, tile, CONFIG)
    )
    teacher = Normalizer(
        load_row(stats.teacher_max_logit, tile, CONFIG),
        load_row(stats.teacher_sum_exp_m1, tile, CONFIG),
    )
    return student, teacher


@triton.jit
def _reduce_kls(
    kls: "tuple[tl.tensor, tl.tensor]", CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    kl = reduce_row_sum((kls[0],), CONFIG) if CONFIG.use_mixture else make_accumulator(CONFIG)
    return kl, reduce_row_sum((kls[1],), CONFIG)


@triton.jit
def _sum_row_terms(
    row_logits: "tuple[tuple[tl.tensor, tl.tensor], ...]",
    student: Normalizer,
    teacher: Normalizer,
    settings: Settings,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns `kl` and `teacher_kl` of a row that fits in registers."""
    kls = make_accumulator(CONFIG), make_accumulator(CONFIG)
    for i in tl.static_range(len(row_logits)):
        kls = accumulate_kls(kls, row_logits[i], student, teacher, settings, CONFIG)
    return _reduce_kls(kls, CONFIG)


@triton.jit
def _sum_block_terms(
    pair: DivergenceInputs,
    student: Normalizer,
    teacher: Normalizer,
    settings: Settings,
    tile: Tile,
    sizes: Sizes,
    is_needed: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Sums the terms of this program's blocks. The result is undefined unless `is_needed`."""
    kls = make_accumulator(CONFIG), make_accumulator(CONFIG)
    first, end = get_block_range(tile, sizes, CONFIG)
    for i in range(0, tl.where(is_needed, end - first, 0)):
        span = make_body_span(tile, settings.load_mask, end - 1 - i, CONFIG)
        logits = load_logit_pair(pair, settings, tile, span, CONFIG, EVICT_FIRST)
        kls = accumulate_kls(kls, logits, student, teacher, settings, CONFIG)
    if CONFIG.has_peel:
        peel_span = make_peel_span(tile, settings.load_mask, CONFIG)
        peel_logits = load_logit_pair(pair, settings, tile, peel_span, CONFIG)
        kls = accumulate_kls(kls, peel_logits, student, teacher, settings, CONFIG)
    return _reduce_kls(kls, CONFIG)


@triton.jit
def _compute_kls(
    pair: DivergenceInputs,
    partials: "tl.tensor | None",
    sums: Sums,
    settings: Settings,
    tile: Tile,
    sizes: Sizes,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns `kl` and `teacher_kl` of a wide row, or in a split stage this program's part."""
    direct_kl, is_accurate = compute_direct_kl(sums, settings)
    if CONFIG.is_combine_stage and not CONFIG.is_split_stage:
        partial_kls = (
            load_partial_values(partials, KL_FIELD, sizes, 0, CONFIG),
            load_partial_values(partials, TEACHER_KL_FIELD, sizes, 0, CONFIG),
        )
        kl, teacher_kl = _reduce_kls(partial_kls, CONFIG)
    else:
        if CONFIG.use_mixture:
            is_needed = True
        else:
            is_needed = tl.max((settings.non_ignored & ~is_accurate).to(tl.int32)) > 0
        student, teacher = get_normalizer(sums.student), get_normalizer(sums.teacher)
        kl, teacher_kl = _sum_block_terms(
            pair, student, teacher, settings, tile, sizes, is_needed, CONFIG
        )
    if not (CONFIG.use_mixture or CONFIG.is_split_stage):
        teacher_kl = tl.where(is_accurate, direct_kl, teacher_kl)
    return kl, teacher_kl


@triton.jit
def _store_divergence(
    out: "DivergenceStats | DivergenceAndGrads",
    kls: "tuple[tl.tensor, tl.tensor]",
    settings: Settings,
    tile: Tile,
    CONFIG: tl.constexpr,
) -> None:
    divergence = settings.student_coefficient * kls[0] + settings.teacher_coefficient * kls[1]
    divergence = tl.where(settings.non_ignored & ~(divergence < 0), divergence, 0)
    store_row(out.divergence, tile, divergence, CONFIG)


@triton.jit
def _store_stats(
    out: DivergenceStats,
    student: Normalizer,
    teacher: Normalizer,
    kls: "tuple[tl.tensor, tl.tensor]",
    settings: Settings,
    tile: Tile,
    CONFIG: tl.constexpr,
) -> None:
    store_row(out.max_logit, tile, student.max_logit, CONFIG)
    store_row(out.sum_exp_m1, tile, student.sum_exp_m1, CONFIG)
    store_row(out.teacher_max_logit, tile, teacher.max_logit, CONFIG)
    store_row(out.teacher_sum_exp_m1, tile, teacher.sum_exp_m1, CONFIG)
    store_row(out.kl, tile, kls[0], CONFIG)
    store_row(out.teacher_kl, tile, kls[1], CONFIG)
    _store_divergence(out, kls, settings, tile, CONFIG)


@triton.jit
def _store_row_grads(
    out: "DivergenceInputGrads | DivergenceAndGrads",
    row: RowFactors,
    row_logits: "tuple[tuple[tl.tensor, tl.tensor], ...]",
    spans: "tuple[Span, ...]",
    settings: Settings,
    tile: Tile,
    CONFIG: tl.constexpr,
) -> None:
    temperature_grad_partial = make_accumulator(CONFIG)
    for i in tl.static_range(len(spans)):
        temperature_grad_partial += store_grads(
            out, settings, row, tile, spans[i], row_logits[i], CONFIG
        )
    d_temperature = -reduce_row_sum((temperature_grad_partial,), CONFIG) * settings.scale
    store_row(out.temperature, tile, d_temperature, CONFIG)


@triton.jit
def _store_block_grads(
    pair: DivergenceInputs,
    out: "DivergenceInputGrads | DivergenceAndGrads",
    row: RowFactors,
    settings: Settings,
    tile: Tile,
    sizes: Sizes,
    IS_SECOND_PASS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Also returns `kl` and `teacher_kl`, which the compiler eliminates if they are not used."""
    temperature_grad_partial = make_accumulator(CONFIG)
    kls = make_accumulator(CONFIG), make_accumulator(CONFIG)
    first, end = get_block_range(tile, sizes, CONFIG)
    policy: tl.constexpr = EVICT_FIRST if IS_SECOND_PASS else DEFAULT_EVICTION
    for i in range(first, end):
        span = make_body_span(tile, tile.valid, end - 1 - i if IS_SECOND_PASS else i, CONFIG)
        input_span = mask_rows(span, settings.load_mask)
        logits = load_logit_pair(pair, settings, tile, input_span, CONFIG, policy)
        kls = accumulate_kls(kls, logits, row.student, row.teacher, settings, CONFIG)
        temperature_grad_partial += store_grads(out, settings, row, tile, span, logits, CONFIG)
    if CONFIG.has_peel:
        peel_span = make_peel_span(tile, tile.valid, CONFIG)
        peel_input_span = mask_rows(peel_span, settings.load_mask)
        peel_logits = load_logit_pair(pair, settings, tile, peel_input_span, CONFIG)
        kls = accumulate_kls(kls, peel_logits, row.student, row.teacher, settings, CONFIG)
        temperature_grad_partial += store_grads(
            out, settings, row, tile, peel_span, peel_logits, CONFIG
        )
    d_temperature = -reduce_row_sum((temperature_grad_partial,), CONFIG) * settings.scale
    store_row(out.temperature, tile, d_temperature, CONFIG)
    return _reduce_kls(kls, CONFIG)
