"""Online softmax: the statistics of a row in a single pass.

An `OnlineState` describes a subset of the classes. `merge_states` combines a thread's elements, the
blocks of a loop, the threads of a row, and the programs of a split row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .elementary import compute_fast_exp, multiply_or_zero
from .memory import load_partials, store_partial
from .tiles import (
    INF,
    Span,
    Tile,
    get_class_index,
    make_accumulator,
    reduce_thread_max,
    reduce_thread_sum,
    to_compute_dtype,
)


class OnlineState(NamedTuple):
    """The compiler eliminates the fields that a launch does not use."""

    max_logit: tl.tensor
    sum_exp_m1: tl.tensor  # -1 if every logit is -inf
    target_prob_sum: tl.tensor  # sum(q)
    sum_q_d: tl.tensor  # sum(q * d)
    sum_exp_d: tl.tensor  # sum(exp(d) * d)
    argmax: tl.tensor


@triton.jit
def get_lowest_finite(like: tl.tensor) -> tl.tensor:
    """As a lower bound of `max_logit`, this value avoids the NaN of -inf minus -inf."""
    if like.dtype == tl.float64:
        return tl.full(like.shape, -1.7976931348623157e308, tl.float64)
    else:
        return tl.full(like.shape, -3.4028234663852886e38, tl.float32)


@triton.jit
def init_state(tile: Tile, CONFIG: tl.constexpr) -> OnlineState:
    zero = make_accumulator(CONFIG)
    argmax = zero.to(tile.class_count.dtype)
    return OnlineState(get_lowest_finite(zero), zero - 1, zero, zero, zero, argmax)


@triton.jit
def make_element_states(
    u: tl.tensor, q: tl.tensor, tile: Tile, span: Span, CONFIG: tl.constexpr
) -> OnlineState:
    """Returns one state per class."""
    zero = tl.full(u.shape, -0.0, u.dtype)  # adding -0.0 compiles to no instruction
    index = tl.broadcast_to(get_class_index(span, CONFIG), u.shape).to(tile.class_count.dtype)
    return OnlineState(u, zero, q + zero, zero, zero, index)


@triton.jit
def _reduce_sum(
    values: "tuple[tl.tensor, ...]", PER_ROW: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    result = reduce_thread_sum(values, CONFIG)
    return tl.sum(result, CONFIG.thread_axis, keep_dims=True) if PER_ROW else result


@triton.jit
def _reduce_max(
    values: "tuple[tl.tensor, ...]", PER_ROW: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    result = reduce_thread_max(values, CONFIG)
    return tl.max(result, CONFIG.thread_axis, keep_dims=True) if PER_ROW else result


class _Terms(NamedTuple):
    """A state's contribution to each sum."""

    sum_exp: tl.tensor
    sum_exp_m1: tl.tensor  # `sum_exp`, without the 1 of the maximum if this state has it
    sum_q_d: tl.tensor
    sum_exp_d: tl.tensor


@triton.jit
def _rescale_state(state: OnlineState, max_logit: tl.tensor, scale: tl.tensor) -> _Terms:
    """Returns the sums of `state` relative to `max_logit`, which is at least its own maximum."""
    shift = state.max_logit - max_logit
    e, d = compute_fast_exp(shift, scale), shift * scale
    sum_exp = (state.sum_exp_m1 + 1) * e
    return _Terms(
        sum_exp,
        tl.where(shift == 0, tl.where(state.sum_exp_m1 < 0, -0.0, state.sum_exp_m1), sum_exp),
        state.sum_q_d + multiply_or_zero(state.target_prob_sum, d),
        multiply_or_zero(e, state.sum_exp_d + (state.sum_exp_m1 + 1) * d),
    )


@triton.jit
def _select_argmax(state: OnlineState, max_logit: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Returns `state.argmax` if `state` has the maximum or a NaN, else `other`."""
    has_max = (state.max_logit == max_logit) & ~(state.sum_exp_m1 < 0)
    return tl.where(has_max | (state.max_logit != state.max_logit), state.argmax, other)


@triton.jit
def merge_states(
    states: "tuple[OnlineState, ...]",
    tile: Tile,
    scale: tl.tensor,
    PER_ROW: tl.constexpr,
    CONFIG: tl.constexpr,
) -> OnlineState:
    """Returns one state per row if `PER_ROW`, else one per thread of each row."""
    max_logit = _reduce_max([state.max_logit for state in states], PER_ROW, CONFIG)
    max_logit = tl.maximum(max_logit, get_lowest_finite(max_logit))
    terms = [_rescale_state(state, max_logit, scale) for state in states]
    sum_exp = _reduce_sum([term.sum_exp for term in terms], PER_ROW, CONFIG)
    sum_exp_m1 = sum_exp - 1
    if CONFIG.exact_sum_exp_m1:
        # If sum_exp < 2, the maximum is unique. Sum the other terms: sum_exp - 1 would cancel.
        other_sum = _reduce_sum([term.sum_exp_m1 for term in terms], PER_ROW, CONFIG)
        sum_exp_m1 = tl.where((sum_exp > 0) & (sum_exp < 2), other_sum, sum_exp_m1)
    if CONFIG.propagate_nan:
        is_nan = [(state.max_logit != state.max_logit).to(tl.int32) for state in states]
        max_logit = tl.where(_reduce_max(is_nan, PER_ROW, CONFIG) > 0, sum_exp, max_logit)
    return OnlineState(
        max_logit,
        sum_exp_m1,
        _reduce_sum([state.target_prob_sum for state in states], PER_ROW, CONFIG),
        _reduce_sum([term.sum_q_d for term in terms], PER_ROW, CONFIG),
        _reduce_sum([term.sum_exp_d for term in terms], PER_ROW, CONFIG),
        -_reduce_max(
            [-_select_argmax(state, max_logit, tile.class_count) for state in states],
            PER_ROW,
            CONFIG,
        ),
    )


@triton.jit
def store_state(partials: tl.tensor, state: OnlineState, CONFIG: tl.constexpr) -> None:
    for field in tl.static_range(len(state)):
        store_partial(partials, field, state[field], CONFIG)


@triton.jit
def load_states(
    partials: tl.tensor, split_count: tl.tensor, tile: Tile, CONFIG: tl.constexpr
) -> OnlineState:
    return OnlineState(
        to_compute_dtype(load_partials(partials, 0, split_count, -INF, CONFIG), CONFIG),
        to_compute_dtype(load_partials(partials, 1, split_count, -1, CONFIG), CONFIG),
        to_compute_dtype(load_partials(partials, 2, split_count, 0, CONFIG), CONFIG),
        to_compute_dtype(load_partials(partials, 3, split_count, 0, CONFIG), CONFIG),
        to_compute_dtype(load_partials(partials, 4, split_count, 0, CONFIG), CONFIG),
        load_partials(partials, 5, split_count, 0, CONFIG).to(tile.class_count.dtype),
    )
