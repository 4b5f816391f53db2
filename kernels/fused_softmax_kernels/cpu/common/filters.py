"""Reduces top-k, top-p and min-p to one threshold per row, and sums the mass that it keeps."""

from math import inf

from ...signatures import Filters
from .candidates import get_listed_step, list_steps, load_unique_ranked
from .elementary import log
from .logits import get_shift_scale
from .memory import load_setting
from .search import (
    bisect_threshold,
    clamp_to_finite,
    compute_terms,
    find_max_and_lower_bound,
    make_partial_sums,
)
from .tiles import (
    Tile,
    count_steps,
    fold_register_sum,
    get_job_field,
    reduce_any,
    reduce_row_total,
    to_compute_dtype,
)
from .vector import Vector, force_inline, inline, is_finite, maximum, minimum, where


@force_inline
def find_max_and_threshold(tile: Tile, scale: Vector, is_greedy: Vector) -> tuple[Vector, Vector]:
    """Returns each row's maximum, and the threshold below which the filters remove a class.

    The threshold is the maximum if `is_greedy`, and -inf if the maximum is not finite.
    """
    top_k, top_p = load_setting(tile, "filters.top_k"), load_setting(tile, "filters.top_p")
    min_p, class_count = load_setting(tile, "filters.min_p"), get_job_field(tile, "class_count")
    max_logit, low = find_max_and_lower_bound(tile, top_k, scale)
    shift_scale = get_shift_scale(tile, scale)

    has_top_k = (top_k > 0) & (top_k < class_count)
    low = clamp_to_finite(where(has_top_k, low, -inf))  # no pass lists a step that is all -inf
    low = where(is_greedy | ~is_finite(max_logit), max_logit, low)
    high = where(has_top_k, max_logit, low)
    top_k_threshold = bisect_threshold(tile, "count", top_k, low, high, max_logit, scale)

    min_p_threshold = where(min_p > 0, max_logit + log(min_p) / shift_scale, -inf)
    threshold = maximum(top_k_threshold, min_p_threshold)
    if reduce_any(tile, top_p < 1):
        total = sum_kept_mass(tile, top_k_threshold, max_logit, scale)
        # The classes below `tail_bound` have at most half of the mass that top-p removes.
        tail_weight = to_compute_dtype(tile, (1 - top_p) * total / (2 * class_count))
        tail_bound = minimum(max_logit + log(tail_weight) / shift_scale, max_logit)
        low = where(top_p < 1, maximum(threshold, tail_bound), threshold)
        high = where(top_p < 1, max_logit, low)
        threshold = bisect_threshold(tile, "mass", top_p * total, low, high, max_logit, scale)
    return max_logit, where(is_finite(max_logit), threshold, -inf)


@inline
def has_valid_filters(tile: Tile) -> Vector:
    top_k, top_p, min_p = (load_setting(tile, f"filters.{name}") for name in Filters._fields)
    return (top_k >= 0) & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)


@force_inline
def sum_kept_mass(tile: Tile, threshold: Vector, max_logit: Vector, scale: Vector) -> Vector:
    """Returns each row's float64 sum of `exp(d)` over the classes that `threshold` keeps."""
    length = list_steps(tile, count_steps(tile), threshold, scale)
    partial_sums = sum_listed_weights(tile, 0, length, threshold, max_logit, scale)
    return reduce_row_total(tile, partial_sums)


@force_inline
def sum_listed_weights(
    tile: Tile, start: int, end: int, threshold: Vector, max_logit: Vector, scale: Vector
) -> Vector:
    """Returns per-lane sums of `compute_weights` over the list's positions [start, end)."""
    partial_sums = make_partial_sums(tile, "mass")
    for position in range(start, end):
        step = get_listed_step(tile, position)
        partial_sums += fold_register_sum(compute_weights(tile, step, threshold, max_logit, scale))
    return partial_sums


@inline
def compute_weights(
    tile: Tile, step: Vector, threshold: Vector, max_logit: Vector, scale: Vector
) -> Vector:
    """Returns `exp(d)` in float64, or 0 for a class below `threshold`."""
    u = load_unique_ranked(tile, step, scale)
    return compute_terms(tile, "mass", u < threshold, u, max_logit, scale)
