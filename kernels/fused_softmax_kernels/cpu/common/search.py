"""The threshold search for top-k and top-p. docs/cpu.md explains it."""

from math import inf

from llvmlite import ir

from .candidates import (
    append_step_if,
    get_listed_step,
    has_narrow_rows,
    has_step_maxima,
    list_steps,
    load_ranked,
    load_step_max,
    load_unique_ranked,
    store_step_max,
)
from .elementary import exp
from .logits import shift_logits
from .tiles import (
    Tile,
    broadcast_to_rows,
    count_steps,
    count_steps_if,
    fill_tile,
    fold_register_max,
    fold_register_min,
    fold_register_sum,
    get_tile_width,
    reduce_any,
    reduce_row_max,
    reduce_row_min,
    reduce_row_total,
    sum_lanes,
)
from .vector import (
    BOOL,
    F32,
    F64,
    Vector,
    force_inline,
    inline,
    is_any_true,
    maximum,
    minimum,
    where,
)

_MIN_FINITE = {F32: -3.4028234663852886e38, F64: -1.7976931348623157e308}


@force_inline
def find_max_and_lower_bound(tile: Tile, k: Vector, scale: Vector) -> tuple[Vector, Vector]:
    """Returns each row's maximum, and a lower bound of its `k`-th largest value.

    The bound is the smallest maximum of at least `k` disjoint groups of classes. If there are too
    few groups, it is the row's minimum with `has_step_maxima`, and otherwise -inf.
    """
    maxima, minima = fill_tile(tile, -inf), fold_register_min(fill_tile(tile, inf))
    step_count = count_steps(tile)
    for step in range(step_count):
        minima = minimum(minima, fold_register_min(load_ranked(tile, step, scale)))
        u = load_unique_ranked(tile, step, scale)
        maxima = maximum(maxima, u)
        store_step_max(tile, step, u)

    bound, group_count = _compute_lane_bound(tile, maxima, k), _get_first_lane(k)
    if has_step_maxima(tile) and get_tile_width(tile) < group_count <= step_count:
        bound = broadcast_to_rows(tile, inf)
        for group in range(group_count):
            # The groups are interleaved, since a vocabulary's likely tokens are often adjacent.
            group_max = broadcast_to_rows(tile, -inf)
            for step in range(group, step_count, group_count):
                group_max = maximum(group_max, load_step_max(tile, step))
            bound = minimum(bound, group_max)
    if has_step_maxima(tile):
        bound = maximum(bound, reduce_row_min(tile, minima))
    return reduce_row_max(tile, maxima), reduce_row_max(tile, bound)


@force_inline
def bisect_threshold(
    tile: Tile,
    measure: str,
    required_total: Vector,
    low: Vector,
    high: Vector,
    max_logit: Vector,
    scale: Vector,
) -> Vector:
    """Returns the largest threshold that keeps `required_total`, or `low` if that is larger.

    `measure` is "count" or "mass". `high` is `max_logit`, or `low` for a row that needs no search.
    This overwrites the list of steps.
    """
    # Without step maxima, listing all steps is free, and the first pass removes the others.
    list_bound = low if has_step_maxima(tile) else broadcast_to_rows(tile, -inf)
    active_count = list_steps(tile, count_steps_if(tile, low < high), list_bound, scale)
    total_above_high = sum_lanes(make_partial_sums(tile, measure))
    while reduce_any(tile, low < high):
        pivot, kept_count = _compute_pivot(low, high), 0
        partial_sums = make_partial_sums(tile, measure)
        min_above = fold_register_min(fill_tile(tile, inf))
        max_below = fold_register_max(fill_tile(tile, -inf))
        for position in range(active_count):
            step = get_listed_step(tile, position)
            u = load_unique_ranked(tile, step, scale)
            above = fold_register_min(where(u < pivot, inf, u))
            below = fold_register_max(where(u < pivot, u, -inf))
            min_above, max_below = minimum(min_above, above), maximum(max_below, below)
            kept_count = append_step_if(tile, kept_count, step, (above <= high) | (below >= low))
            if _should_compute_terms(tile, measure, above <= high):
                terms = compute_terms(tile, measure, (u < pivot) | (u > high), u, max_logit, scale)
                partial_sums += fold_register_sum(terms)
        active_count = kept_count

        total = total_above_high + reduce_row_total(tile, partial_sums)
        raises_low = (low < high) & (total >= required_total)
        lowers_high = (low < high) & ~raises_low
        low = where(raises_low, reduce_row_min(tile, min_above), low)
        high = where(lowers_high, reduce_row_max(tile, max_below), high)
        total_above_high = where(lowers_high, total, total_above_high)
    return low


@inline
def make_partial_sums(tile: Tile, measure: str) -> Vector:
    """Returns an accumulator for `fold_register_sum` of `compute_terms`."""
    zero = tile.make_constant(0, F64 if measure == "mass" else tile.compute_type)
    return fold_register_sum(zero.broadcast_to(tile.shape))


@inline
def compute_terms(
    tile: Tile, measure: str, is_excluded: Vector, u: Vector, max_logit: Vector, scale: Vector
) -> Vector:
    """Returns each class's contribution to a "count" or a "mass": 1, or `exp(d)` in float64.

    The order of a sum depends on the launch plan. In float64 its effect on a mass is negligible.
    """
    if measure == "count":
        return where(is_excluded, 0, tile.make_constant(1, tile.compute_type))
    # Selecting the argument is faster: LLVM would move a select of the result to float64 lanes.
    return exp(where(is_excluded, -inf, shift_logits(tile, u, max_logit, scale))).to(F64)


@inline
def clamp_to_finite(low: Vector) -> Vector:
    return maximum(low, _MIN_FINITE[low.element_type])


@inline
def _should_compute_terms(tile: Tile, measure: str, is_candidate: Vector) -> ir.Value:
    """A branch that skips a step is worthwhile only if it saves exponentials."""
    if measure == "count":
        return BOOL(1)
    return tile.builder.or_(has_narrow_rows(tile), is_any_true(is_candidate))


@inline
def _compute_pivot(low: Vector, high: Vector) -> Vector:
    """Returns a value in (low, high]."""
    middle = minimum(clamp_to_finite(low) * 0.5 + high * 0.5, high)
    return where(middle > low, middle, high)


@inline
def _compute_lane_bound(tile: Tile, maxima: Vector, k: Vector) -> Vector:
    """Uses lanes as groups, and merges them while `k` remain: fewer give a tighter bound."""
    bound = where(k <= tile.width, maxima.fold_classes(minimum), -inf)
    while tile.height == 1 and maxima.lane_count % 2 == 0:
        maxima = maxima.fold_to_width(maxima.lane_count // 2, maximum)
        bound = where(k <= maxima.lane_count, maxima.fold_classes(minimum), bound)
    return bound


@inline
def _get_first_lane(values: Vector) -> ir.Value:
    return values.select_lanes([0]).value
