"""The threshold search in a wide row.

A pass over the active groups copies the keys within a window, the candidates, to the workspace. If
the window contains the threshold and the candidates fit, the search ends in registers. Otherwise
the pass narrows the range of the next window.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...signatures import SoftmaxInputs
from ..common.elementary import compute_fast_exp
from ..common.online import get_lowest_finite
from ..common.tiles import INF, get_class_index
from .groups import (
    THREAD_COUNT,
    Workspace,
    append_selected,
    count_blocks,
    count_groups,
    gather_keys,
    list_active_groups,
    load_active_groups,
    make_group_span,
)
from .rows import Rows, load_keys, merge_vector_axis
from .search import bisect_threshold, compute_pivot, get_next_float, reduce_max, reduce_sum

WINDOW_OCCUPANCY = tl.constexpr(0.75)  # the fraction of `max_candidates` in an estimated window


class WideRow(NamedTuple):
    rows: Rows
    workspace: Workspace
    maxima: tl.tensor  # of the groups
    max_key: tl.tensor


class Criterion(NamedTuple):
    """The keys at or above the threshold must have a count, or a mass, of `required_total`."""

    required_total: tl.tensor
    by_mass: tl.tensor
    # Only if `by_mass`: the keys at or above `min_key` have a mass of `total`.
    min_key: tl.tensor
    total: tl.tensor


class WindowStats(NamedTuple):
    """The compiler eliminates the fields that a caller does not use."""

    candidate_count: tl.tensor
    min_key: tl.tensor
    max_key: tl.tensor
    aggregate: tl.tensor  # the count or mass of the candidates
    aggregate_above: tl.tensor  # that of the keys above the window


@triton.jit
def get_candidate_classes(workspace: Workspace, CONFIG: tl.constexpr) -> tl.tensor:
    """If candidates are stored with their classes, those take the second half of the buffer."""
    return workspace.candidates + CONFIG.max_candidates // 2


@triton.jit
def _weigh_keys(keys: tl.tensor, row: WideRow, by_mass: tl.tensor) -> tl.tensor:
    return tl.where(by_mass, compute_fast_exp(keys - row.max_key, row.rows.scale), 1)


@triton.jit
def _flatten_block(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Returns `[elements_per_thread, THREAD_COUNT]`."""
    values = merge_vector_axis(tl.broadcast_to(values, like.shape))
    return values.reshape(values.shape[0], THREAD_COUNT)


@triton.jit
def collect_candidates(
    logits: SoftmaxInputs,
    row: WideRow,
    low: tl.tensor,
    high: tl.tensor,
    count: tl.tensor,
    by_mass: tl.tensor,
    WITH_CLASSES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> WindowStats:
    """Appends the keys in `[low, high]` to the first `count` candidates, ordered by group."""
    capacity: tl.constexpr = CONFIG.max_candidates // 2 if WITH_CLASSES else CONFIG.max_candidates
    workspace, count = row.workspace, tl.cast(count, tl.int32)
    aggregates = tl.zeros((THREAD_COUNT,), row.maxima.dtype)
    aggregates_above, min_keys, max_keys = aggregates, aggregates + INF, aggregates - INF
    active_count = list_active_groups(workspace, row.maxima, low)
    for block in range(0, count_blocks(active_count, CONFIG)):
        groups, mask = load_active_groups(workspace, block, active_count, CONFIG)
        span = make_group_span(row.rows.tile, groups, mask, CONFIG)
        block_keys = load_keys(logits, row.rows, span, CONFIG)
        keys = _flatten_block(block_keys, block_keys)
        is_candidate = (keys >= low) & (keys <= high)
        if WITH_CLASSES:  # only then can `low` be -inf, which is the key of the padding
            is_candidate &= _flatten_block(span.in_bounds, block_keys)
            classes = _flatten_block(get_class_index(span, CONFIG), block_keys)
            pointer = get_candidate_classes(workspace, CONFIG)
            append_selected(pointer, classes, is_candidate, count, capacity)
        count = append_selected(workspace.candidates, keys, is_candidate, count, capacity)
        weights = _weigh_keys(keys, row, by_mass)
        aggregates += tl.sum(tl.where(is_candidate, weights, 0), 0)
        aggregates_above += tl.sum(tl.where(keys <= high, 0, weights), 0)
        min_keys = tl.minimum(min_keys, tl.min(tl.where(is_candidate, keys, INF), 0))
        max_keys = tl.maximum(max_keys, tl.max(tl.where(is_candidate, keys, -INF), 0))
    tl.debug_barrier()
    return WindowStats(
        count,
        -reduce_max(-min_keys),
        reduce_max(max_keys),
        reduce_sum(aggregates),
        reduce_sum(aggregates_above),
    )


@triton.jit
def _bisect_candidates(
    row: WideRow,
    window: WindowStats,
    low: tl.tensor,
    high: tl.tensor,
    criterion: Criterion,
    SIZE: tl.constexpr,
) -> tl.tensor:
    offsets = tl.arange(0, SIZE)
    keys = tl.load(row.workspace.candidates + offsets, offsets < window.candidate_count, -INF)
    weights = _weigh_keys(keys, row, criterion.by_mass)
    required_total = criterion.required_total - window.aggregate_above
    return bisect_threshold(keys, weights, low, high, required_total, 0)


@triton.jit
def _estimate_window(
    logits: SoftmaxInputs, row: WideRow, low: tl.tensor, criterion: Criterion, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a window around the threshold of an evenly spaced subset of the classes."""
    stride = tl.cdiv(row.rows.tile.class_count, CONFIG.max_candidates)
    keys = gather_keys(logits, row.rows, tl.arange(0, CONFIG.max_candidates) * stride, CONFIG)
    max_count = WINDOW_OCCUPANCY * CONFIG.max_candidates / stride  # of the subset, in the window
    high = row.max_key
    if reduce_sum((keys >= low).to(tl.int32)) > max_count:
        weights = _weigh_keys(keys, row, criterion.by_mass)
        required_total = criterion.required_total / stride
        if criterion.by_mass:  # match the mass below the threshold, which no outlier dominates
            subset_total = reduce_sum(tl.where(keys < criterion.min_key, 0, weights))
            required_total += subset_total - criterion.total / stride
        center = bisect_threshold(keys, weights, low, high, required_total, 0)
        radius = (high - center) / 32  # measure the density of keys here, and scale to it
        count = reduce_sum((tl.abs(keys - center) <= radius).to(tl.int32))
        radius *= tl.minimum(max_count / count, 8)
        low, high = center - radius, center + radius
    return low, high


@triton.jit
def search_threshold(
    logits: SoftmaxInputs, row: WideRow, low: tl.tensor, criterion: Criterion, CONFIG: tl.constexpr
) -> tl.tensor:
    """As `bisect_threshold`, over all of the row's keys from the finite `low` upwards."""
    high, required_total, by_mass = row.max_key, criterion.required_total, criterion.by_mass
    window_low, window_high = low, high
    active_count = reduce_sum((row.maxima >= low).to(tl.int32))
    if (low < high) & (4 * active_count > count_groups(row.rows.tile, CONFIG)):
        window_low, window_high = _estimate_window(logits, row, low, criterion, CONFIG)
    # If the estimate misses, try the adjacent window. After any later miss, try the whole range.
    width = window_high - window_low
    while low < high:
        window_low = tl.where(window_low > low, tl.minimum(window_low, high), low)  # also for NaN
        window_high = tl.where(window_high < high, tl.maximum(window_high, window_low), high)
        window = collect_candidates(logits, row, window_low, window_high, 0, by_mass, False, CONFIG)
        if (window_high < high) & (window.aggregate_above >= required_total):
            low = get_next_float(window_high)
            window_low, window_high = low, low + width
        elif (window_low > low) & (window.aggregate_above + window.aggregate < required_total):
            high = -get_next_float(-window_low)
            window_low, window_high = high - width, high
        else:
            low = tl.minimum(window.min_key, window_high)
            high = tl.maximum(window.max_key, low)
            if window.candidate_count <= CONFIG.max_candidates:
                if window.candidate_count <= THREAD_COUNT:  # each step is cheaper
                    low = _bisect_candidates(row, window, low, high, criterion, THREAD_COUNT)
                else:
                    low = _bisect_candidates(
                        row, window, low, high, criterion, CONFIG.max_candidates
                    )
                high = low
            window_low, window_high = compute_pivot(low, high), high
        width = tl.full((), INF, width.dtype)
    return low


@triton.jit
def bound_top_k(row: WideRow, top_k: tl.tensor) -> tl.tensor:
    """Returns a lower bound of the `top_k`th key: one that about `top_k` group maxima reach."""
    low = get_lowest_finite(row.max_key)
    return bisect_threshold(row.maxima, 1.0, low, row.max_key, top_k, top_k * 0.25)
