"""Reduces top-k, top-p and min-p to one threshold per row: the lowest key that is kept.

A row that no filter applies to has the lowest finite number as its threshold.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...signatures import Filters, SoftmaxInputs
from ..common.elementary import compute_fast_exp
from ..common.logits import make_constant
from ..common.memory import load_row
from ..common.online import get_lowest_finite
from ..common.tiles import Operand, Tile, to_compute_dtype
from .candidates import Criterion, WideRow, bound_top_k, search_threshold
from .groups import load_group_sums, restrict_group_sums
from .rows import Rows, compute_weights
from .search import bisect_threshold, compute_pivot, get_next_float, reduce_sum

TOP_P_BOUND_STEPS = tl.constexpr(7)


class Settings(NamedTuple):
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor


@triton.jit
def _load_setting(
    operand: "Operand | None", default: tl.tensor, tile: Tile, CONFIG: tl.constexpr
) -> tl.tensor:
    if operand is None:
        return default
    else:
        return to_compute_dtype(load_row(operand, tile, CONFIG), CONFIG)


@triton.jit
def load_settings(
    filters: Filters,
    tile: Tile,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    is_enabled: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[Settings, tl.tensor]:
    """Also returns whether they are in range. They are neutral if not, or unless `is_enabled`."""
    zero = to_compute_dtype(tl.zeros_like(is_enabled), CONFIG)  # broadcasts a scalar to the rows
    k = zero + _load_setting(filters.top_k, to_compute_dtype(top_k, CONFIG), tile, CONFIG)
    p = zero + _load_setting(filters.top_p, make_constant(top_p, CONFIG), tile, CONFIG)
    min_ratio = zero + _load_setting(filters.min_p, make_constant(min_p, CONFIG), tile, CONFIG)
    in_range = (k >= 0) & (p >= 0) & (p <= 1) & (min_ratio >= 0) & (min_ratio <= 1)
    is_enabled &= in_range
    k = tl.where(is_enabled & (k < tile.class_count), k, 0)
    return Settings(k, tl.where(is_enabled, p, 1), tl.where(is_enabled, min_ratio, 0)), in_range


@triton.jit
def _apply_min_p(
    threshold: tl.tensor, min_p: tl.tensor, max_key: tl.tensor, rows: Rows, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.has_min_p:
        min_d = tl.log(min_p)
        min_key = max_key + min_d / rows.scale
        # Beside a large `max_key`, the sum may round down to a key that min-p removes.
        is_removed = (min_key - max_key) * rows.scale < min_d
        min_key = tl.where(is_removed, get_next_float(min_key), min_key)
        threshold = tl.where(min_key > threshold, min_key, threshold)
    return threshold


@triton.jit
def _bound_by_tail_mass(
    threshold: tl.tensor, tail_mass: tl.tensor, max_key: tl.tensor, rows: Rows
) -> tl.tensor:
    """Raises `threshold` to a key below which even all classes would have half of `tail_mass`."""
    min_key = max_key + tl.log(tail_mass / (2 * rows.tile.class_count)) / rows.scale
    return tl.where(min_key > threshold, min_key, threshold)


@triton.jit
def filter_narrow_rows(
    keys: tl.tensor, max_key: tl.tensor, rows: Rows, settings: Settings, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the thresholds of rows whose `keys` are in registers."""
    top_k, top_p, min_p = settings
    threshold = get_lowest_finite(max_key)
    if CONFIG.has_top_k:
        high = tl.where(top_k > 0, max_key, threshold)
        threshold = bisect_threshold(keys, 1.0, threshold, high, top_k, 0)
    if CONFIG.has_top_p:
        weights = compute_weights(keys, threshold, max_key, rows)
        total = reduce_sum(weights)
        low = _bound_by_tail_mass(threshold, (1 - top_p) * total, max_key, rows)
        high = tl.where(top_p < 1, max_key, low)
        threshold = bisect_threshold(keys, weights, low, high, top_p * total, 0)
    return _apply_min_p(threshold, min_p, max_key, rows, CONFIG)


@triton.jit
def _bound_top_p(
    row: WideRow, min_key: tl.tensor, settings: Settings, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a lower bound of the threshold, and the mass of the keys at or above `min_key`.

    The group sums must be restricted to `min_key`, which is the threshold of top-k.
    """
    rows, maxima, max_key = row.rows, row.maxima, row.max_key
    max_weights = compute_weights(maxima, min_key, max_key, rows)
    other_masses = max_weights * load_group_sums(row.workspace, maxima, min_key)
    masses = max_weights + other_masses
    total = reduce_sum(masses)
    tail_mass = (1 - settings.top_p) * total
    low = _bound_by_tail_mass(min_key, tail_mass, max_key, rows)
    low, high = _apply_min_p(low, settings.min_p, max_key, rows, CONFIG), max_key
    # Raise `low` while the group statistics prove that less than `tail_mass` lies below it.
    for _ in range(TOP_P_BOUND_STEPS):
        pivot = compute_pivot(low, high)
        max_mass = CONFIG.group_size * compute_fast_exp(pivot - max_key, rows.scale)
        masses_below = tl.where(maxima < pivot, masses, tl.minimum(other_masses, max_mass))
        is_bound = reduce_sum(masses_below) < 0.999 * tail_mass  # a margin for rounding errors
        low, high = tl.where(is_bound, pivot, low), tl.where(is_bound, high, pivot)
    return low, total


@triton.jit
def filter_wide_row(
    logits: SoftmaxInputs, row: WideRow, settings: Settings, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the threshold, and restricts the group sums to it."""
    rows, workspace, maxima, max_key = row
    top_k, top_p, min_p = settings
    threshold = get_lowest_finite(max_key)
    searches: tl.constexpr = CONFIG.has_top_k or CONFIG.has_top_p
    if searches or CONFIG.has_min_p:
        # Step 0 is top-k and step 1 is top-p. As a loop, the search is compiled only once.
        # Addresses that were hoisted out of the loop would spill.
        first_step: tl.constexpr = 1 if CONFIG.has_top_p and not CONFIG.has_top_k else 0
        for step in tl.range(first_step, 2 if CONFIG.has_top_p else 1, disable_licm=True):
            by_mass, min_key = tl.cast(step, tl.int32) == 1, threshold
            if searches and tl.where(by_mass, top_p < 1, top_k > 0):
                if by_mass:
                    low, total = _bound_top_p(row, min_key, settings, CONFIG)
                else:
                    low, total = bound_top_k(row, top_k), top_k
                criterion = Criterion(
                    tl.where(by_mass, top_p * total, top_k), by_mass, min_key, total
                )
                threshold = search_threshold(logits, row, low, criterion, CONFIG)
            if by_mass | (top_p == 1):  # min-p must not change the total of top-p
                threshold = _apply_min_p(threshold, min_p, max_key, rows, CONFIG)
            if threshold > min_key:
                restrict_group_sums(logits, rows, workspace, maxima, threshold, CONFIG)
    return threshold


@triton.jit
def compute_group_masses(row: WideRow, threshold: tl.tensor) -> tl.tensor:
    """Returns each group's sum of `exp(d)` in float64, or 0 if its maximum is below `threshold`."""
    max_weights = compute_weights(row.maxima, threshold, row.max_key, row.rows).to(tl.float64)
    return max_weights * (1 + load_group_sums(row.workspace, row.maxima, threshold).to(tl.float64))
