"""Loads the keys of a tile's rows, and converts them to weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...signatures import SoftmaxInputs
from ..common.elementary import compute_fast_exp
from ..common.logits import Scaling, get_remaining_scale, load_biased_logits
from ..common.online import OnlineState, make_element_states, merge_states
from ..common.tiles import INF, Span, Tile, expand_to_axis, get_thread_in_row


class Rows(NamedTuple):
    tile: Tile
    scaling: Scaling
    scale: tl.tensor  # d = (key - max_key) * scale


@triton.jit
def make_rows(logits: SoftmaxInputs, tile: Tile, scaling: Scaling) -> Rows:
    return Rows(tile, scaling, get_remaining_scale(logits, scaling))


@triton.jit
def load_keys(logits: SoftmaxInputs, rows: Rows, span: Span, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns `u`, or with a bias `u * scale + bias`. NaN becomes +inf."""
    keys = load_biased_logits(logits, rows.scaling, rows.tile, span, CONFIG)
    return tl.where(keys < INF, keys, INF)


@triton.jit
def make_vector_span(tile: Tile, index: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr) -> Span:
    """`index` has each vector's first class. Vectors start at class 0, whatever the alignment."""
    last = index
    if CONFIG.has_partial_vector:  # then every operand is accessed one element at a time
        last = index + expand_to_axis(tl.arange(0, CONFIG.classes_per_vector), 3)
    return Span((tile.prologue_size,), index, mask & (last < tile.class_count))


@triton.jit
def make_narrow_span(tile: Tile, CONFIG: tl.constexpr) -> Span:
    """Covers rows that fit in registers. Each thread has a range of adjacent classes."""
    step = expand_to_axis(tl.arange(0, CONFIG.vectors_per_thread), 0)
    vector = get_thread_in_row(CONFIG) * CONFIG.vectors_per_thread + step
    return make_vector_span(tile, vector * CONFIG.classes_per_vector, tile.valid, CONFIG)


@triton.jit
def merge_vector_axis(values: tl.tensor) -> tl.tensor:
    """Returns `[elements_per_thread, rows, threads, 1]`. No value leaves its thread."""
    shape: tl.constexpr = values.shape
    return values.permute(0, 3, 1, 2).reshape(shape[0] * shape[3], shape[1], shape[2], 1)


@triton.jit
def compute_weights(
    keys: tl.tensor, threshold: tl.tensor, max_key: tl.tensor, rows: Rows
) -> tl.tensor:
    """Returns `exp(d)`, or 0 for a key below `threshold`."""
    return tl.where(keys < threshold, 0, compute_fast_exp(keys - max_key, rows.scale))


@triton.jit
def reduce_states(
    states: OnlineState, rows: Rows, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the maximum and `sum_exp_m1`, which are -inf and 0 if every key is -inf."""
    state = merge_states((states,), rows.tile, rows.scale, True, CONFIG)
    is_empty = state.sum_exp_m1 < 0
    return tl.where(is_empty, -INF, state.max_logit), tl.where(is_empty, 0, state.sum_exp_m1)


@triton.jit
def reduce_keys(
    keys: tl.tensor, rows: Rows, span: Span, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return reduce_states(make_element_states(keys, 0, rows.tile, span, CONFIG), rows, CONFIG)
