"""The first pass over a row: each side's max and sum, and the forward KL by its direct formula.

That formula, `sum(t * (v - u)) * scale - (teacher's lse - student's lse)`, needs no second pass.
But it cancels if the two sides are close, so it is used only where its result is large.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...signatures import (
    DivergenceInputs,
)
from ..common.elementary import (
    compute_fast_exp,
)
from ..common.memory import (
    load_partials,
    store_partial,
)
from ..common.online import OnlineState, init_state, make_element_states, merge_states
from ..common.tiles import (
    INF,
    Sizes,
    Span,
    Tile,
    get_block_range,
    make_accumulator,
    make_body_span,
    make_peel_span,
    make_thread_zeros,
    reduce_row_sum,
    reduce_thread_sum,
    to_compute_dtype,
)
from .terms import Normalizer, Settings, load_logit_pair

# The direct formula is used if its terms' magnitudes sum to at most this many times its result.
MAX_CANCELLATION = tl.constexpr(8)


class Moments(NamedTuple):
    """Sums over classes, with the weight `exp(d)` of the teacher."""

    difference: tl.tensor  # of v - u
    distance: tl.tensor  # of abs(v - u)


class Sums(NamedTuple):
    student: OnlineState
    teacher: OnlineState
    moments: Moments


@triton.jit
def _make_states(u: tl.tensor, tile: Tile, CONFIG: tl.constexpr) -> OnlineState:
    unused_span = Span((), make_thread_zeros(CONFIG), tile.valid)  # only an argmax would read it
    return make_element_states(u, 0, tile, unused_span, CONFIG)


@triton.jit
def _update_state(
    state: OnlineState, u: tl.tensor, settings: Settings, tile: Tile, CONFIG: tl.constexpr
) -> OnlineState:
    return merge_states((state, _make_states(u, tile, CONFIG)), tile, settings.scale, False, CONFIG)


@triton.jit
def _update_sums(
    sums: Sums,
    pair: DivergenceInputs,
    settings: Settings,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
) -> Sums:
    u, v = load_logit_pair(pair, settings, tile, span, CONFIG)
    student = _update_state(sums.student, u, settings, tile, CONFIG)
    teacher = _update_state(sums.teacher, v, settings, tile, CONFIG)
    # The compiler reuses both exponentials from `_update_state`.
    e = compute_fast_exp(v - teacher.max_logit, settings.scale)
    factor = compute_fast_exp(sums.teacher.max_logit - teacher.max_logit, settings.scale)
    difference = tl.where(v == -INF, 0, v - u)
    moments = Moments(
        sums.moments.difference * factor + reduce_thread_sum((e * difference,), CONFIG),
        sums.moments.distance * factor + reduce_thread_sum((e * tl.abs(difference),), CONFIG),
    )
    return Sums(student, teacher, moments)


@triton.jit
def _reduce_sums(sums: Sums, settings: Settings, tile: Tile, CONFIG: tl.constexpr) -> Sums:
    """Merges the sums of each row's threads."""
    student = merge_states((sums.student,), tile, settings.scale, True, CONFIG)
    teacher = merge_states((sums.teacher,), tile, settings.scale, True, CONFIG)
    factor = compute_fast_exp(sums.teacher.max_logit - teacher.max_logit, settings.scale)
    moments = Moments(
        reduce_row_sum((sums.moments.difference * factor,), CONFIG),
        reduce_row_sum((sums.moments.distance * factor,), CONFIG),
    )
    return Sums(student, teacher, moments)


@triton.jit
def compute_sums(
    pair: DivergenceInputs, settings: Settings, tile: Tile, sizes: Sizes, CONFIG: tl.constexpr
) -> Sums:
    """Returns the sums over this program's blocks of each row."""
    moments = Moments(make_accumulator(CONFIG), make_accumulator(CONFIG))
    sums = Sums(init_state(tile, CONFIG), init_state(tile, CONFIG), moments)
    first, end = get_block_range(tile, sizes, CONFIG)
    for block in range(first, end):
        span = make_body_span(tile, settings.load_mask, block, CONFIG)
        sums = _update_sums(sums, pair, settings, tile, span, CONFIG)
    if CONFIG.has_peel:
        peel_span = make_peel_span(tile, settings.load_mask, CONFIG)
        sums = _update_sums(sums, pair, settings, tile, peel_span, CONFIG)
    return _reduce_sums(sums, settings, tile, CONFIG)


@triton.jit
def store_sums(partials: tl.tensor, sums: Sums, CONFIG: tl.constexpr) -> None:
    store_partial(partials, 0, sums.student.max_logit, CONFIG)
    store_partial(partials, 1, sums.student.sum_exp_m1, CONFIG)
    store_partial(partials, 2, sums.teacher.max_logit, CONFIG)
    store_partial(partials, 3, sums.teacher.sum_exp_m1, CONFIG)
    store_partial(partials, 4, sums.moments.difference, CONFIG)
    store_partial(partials, 5, sums.moments.distance, CONFIG)


@triton.jit
def load_partial_values(
    partials: tl.tensor,
    field: tl.constexpr,
    sizes: Sizes,
    other: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    return to_compute_dtype(
        load_partials(partials, field, sizes.split_count, other, CONFIG), CONFIG
    )


@triton.jit
def _load_state(
    partials: tl.tensor, field: tl.constexpr, tile: Tile, sizes: Sizes, CONFIG: tl.constexpr
) -> OnlineState:
    max_logit = load_partial_values(partials, field, sizes, -INF, CONFIG)
    sum_exp_m1 = load_partial_values(partials, field + 1, sizes, -1, CONFIG)
    zero = make_accumulator(CONFIG)
    return OnlineState(max_logit, sum_exp_m1, zero, zero, zero, zero.to(tile.class_count.dtype))


@triton.jit
def combine_sums(
    partials: tl.tensor, settings: Settings, tile: Tile, sizes: Sizes, CONFIG: tl.constexpr
) -> Sums:
    """Merges what each of a row's programs has stored with `store_sums`."""
    student = _load_state(partials, 0, tile, sizes, CONFIG)
    teacher = _load_state(partials, 2, tile, sizes, CONFIG)
    difference = load_partial_values(partials, 4, sizes, 0, CONFIG)
    distance = load_partial_values(partials, 5, sizes, 0, CONFIG)
    return _reduce_sums(
        Sums(student, teacher, Moments(difference, distance)), settings, tile, CONFIG
    )


@triton.jit
def get_normalizer(state: OnlineState) -> Normalizer:
    """`sum_exp_m1` is NaN for a row of only -inf."""
    return Normalizer(state.max_logit, tl.where(state.sum_exp_m1 < 0, INF - INF, state.sum_exp_m1))


@triton.jit
def reduce_normalizer(
    logits: "tuple[tl.tensor, ...]", settings: Settings, tile: Tile, CONFIG: tl.constexpr
) -> Normalizer:
    """For one side of a row that fits in registers. `logits` has one tensor per span."""
    states = [_make_states(u, tile, CONFIG) for u in logits]
    return get_normalizer(merge_states(states, tile, settings.scale, True, CONFIG))


@triton.jit
def compute_direct_kl(sums: Sums, settings: Settings) -> tuple[tl.tensor, tl.tensor]:
    """Returns KL(t, s), and whether it is accurate. A result that is not finite never is."""
    teacher_sum = 1 + sums.teacher.sum_exp_m1
    max_difference = sums.teacher.max_logit - sums.student.max_logit
    log_sum_ratio = tl.log(teacher_sum / (1 + sums.student.sum_exp_m1))
    kl = (sums.moments.difference / teacher_sum - max_difference) * settings.scale - log_sum_ratio
    magnitude = (sums.moments.distance / teacher_sum + tl.abs(max_difference)) * settings.scale + 1
    return kl, (magnitude < MAX_CANCELLATION * kl) & (kl < INF)
