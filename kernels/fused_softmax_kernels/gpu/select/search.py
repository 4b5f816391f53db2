"""Searches among values that are in registers: for a threshold, and for a random sample.

A tensor of several rows is `[elements_per_thread, rows, threads, 1]`, and reduces to one value per
row. A tensor of a single row has one axis or is `[elements_per_thread, threads]`, and reduces to a
scalar. A thread's elements are adjacent in the row.
"""

import triton
import triton.language as tl

from ..common.tiles import INF, expand_to_axis


@triton.jit
def reduce_sum(values: tl.tensor) -> tl.tensor:
    if len(values.shape) == 4:
        return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)
    else:
        return tl.sum(values.reshape(values.numel), 0)


@triton.jit
def reduce_max(values: tl.tensor) -> tl.tensor:
    if len(values.shape) == 4:
        return tl.max(tl.max(values, 0, keep_dims=True), 2, keep_dims=True)
    else:
        return tl.max(values.reshape(values.numel), 0)


@triton.jit
def _is_any_true(condition: tl.tensor) -> tl.tensor:
    if len(condition.shape) == 0:
        return condition
    else:
        return tl.max(condition.to(tl.int32)) > 0


@triton.jit
def get_indices(like: tl.tensor) -> tl.tensor:
    """Returns each element's index in its row."""
    elements = tl.arange(0, like.shape[0])
    if len(like.shape) == 4:
        threads = expand_to_axis(tl.arange(0, like.shape[2]), 2)
        return threads * like.shape[0] + expand_to_axis(elements, 0)
    else:
        return tl.arange(0, like.shape[1])[None, :] * like.shape[0] + elements[:, None]


@triton.jit
def compute_prefix_sums(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the inclusive prefix sums along each row, and the row's total."""
    thread_sums = tl.sum(values, 0, keep_dims=True)
    thread_starts = tl.cumsum(thread_sums, len(values.shape) // 2) - thread_sums
    return thread_starts + tl.cumsum(values, 0), reduce_sum(thread_sums)


@triton.jit
def get_next_float(x: tl.tensor) -> tl.tensor:
    """Returns the lowest number above `x`, or NaN if `x` is +inf."""
    bits = (x + 0.0).to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)  # not -0.0
    return tl.where(bits < 0, bits - 1, bits + 1).to(x.dtype, bitcast=True)


@triton.jit
def compute_pivot(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns the midpoint, or `high` if that rounds to `low`. `low` must be finite."""
    midpoint = low * 0.5 + high * 0.5
    return tl.where(midpoint > low, midpoint, high)


@triton.jit
def bisect_threshold(
    keys: tl.tensor,
    weights: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    required_total: tl.tensor,
    tolerance: tl.tensor,
) -> tl.tensor:
    """Returns the highest key in `[low, high]` whose aggregate is at least `required_total`.

    A value's aggregate is the sum of the weights of the keys at or above it. The result is `low` if
    there is no such key. The search stops early at a key whose aggregate exceeds `required_total`
    by at most `tolerance`. Each step moves one end to a key, so tied keys are never separated.
    """
    zero = tl.zeros_like(low + high + required_total)  # a loop variable must keep its shape
    low, high = low + zero, tl.maximum(low, high) + zero
    while _is_any_true(low < high):
        is_above = keys >= compute_pivot(low, high)
        aggregate = reduce_sum(tl.where(is_above, weights, 0))
        is_enough = aggregate >= required_total
        # The lowest key at or above the pivot if `is_enough`, else the highest key below it.
        sign = tl.where(is_enough, -1, 1).to(keys.dtype)
        nearest = sign * reduce_max(tl.where(is_above == is_enough, sign * keys, -INF))
        nearest = tl.minimum(tl.maximum(nearest, low), high)  # a finished row stays unchanged
        low = tl.where(is_enough, nearest, low)
        high = tl.where(aggregate > required_total + tolerance, high, nearest)
    return low


@triton.jit
def sample_index(weights: tl.tensor, uniform: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Inverts the CDF of float64 `weights` at `uniform`. Returns the index and the total weight."""
    sums, total = compute_prefix_sums(weights)
    indices = get_indices(weights)
    # Rounding can leave the last prefix sum below `uniform * total`.
    last = reduce_max(tl.where(weights > 0, indices, 0))
    is_past = (weights > 0) & (sums > uniform * total)
    return -reduce_max(tl.where(is_past, -indices, -last)), total
