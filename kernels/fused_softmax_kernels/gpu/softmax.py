"""Softmax and its gradient: one read and one write if a row fits in registers.

A wider row is read twice. The second pass runs backwards, since the row's end is the part most
likely to be still in L2.
"""

import triton
import triton.language as tl

from ..signatures import SoftmaxBackwardInputs, SoftmaxGrads, SoftmaxInputs, SoftmaxOutput
from .common.elementary import compute_fast_exp
from .common.logits import (
    Scaling,
    apply_mask_and_bias_mask,
    check_temperatures,
    compute_x_grad,
    get_remaining_scale,
    load_biased_logits,
    load_logits,
    load_scaling,
    normalize_exp,
)
from .common.memory import (
    DEFAULT_EVICTION,
    EVICT_FIRST,
    load_partials,
    load_span,
    store_partial,
    store_row,
    store_span,
)
from .common.online import OnlineState, init_state, load_states, make_element_states, merge_states
from .common.tiles import (
    INF,
    Sizes,
    Span,
    Tile,
    get_block_range,
    make_accumulator,
    make_body_span,
    make_peel_span,
    make_row_spans,
    make_tile,
    reduce_row_max,
    reduce_row_sum,
    reduce_thread_sum,
    to_compute_dtype,
)


@triton.jit
def softmax_forward(
    logits: SoftmaxInputs,
    out: SoftmaxOutput,
    partials: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    check_temperatures(logits.temperature, tile, CONFIG)
    scaling = load_scaling(logits, tile, scale, softcap, out.y, CONFIG)
    if CONFIG.fits_in_registers:
        spans = make_row_spans(tile, tile.valid, CONFIG)
        us = [load_biased_logits(logits, scaling, tile, span, CONFIG) for span in spans]
        max_logit = reduce_row_max(us, CONFIG)
        ds = [(u - max_logit) * get_remaining_scale(logits, scaling) for u in us]
        exps = [tl.exp(d) for d in ds]
        sum_exp = reduce_row_sum(exps, CONFIG)
        for i in tl.static_range(len(spans)):
            y = normalize_exp(logits, tile, spans[i], ds[i], exps[i], sum_exp, CONFIG)
            store_span(out.y, tile, spans[i], y, CONFIG)
    else:
        _run_two_passes(logits, out, partials, sizes, scaling, tile, CONFIG)


@triton.jit
def _load_element_states(
    logits: SoftmaxInputs, scaling: Scaling, tile: Tile, span: Span, CONFIG: tl.constexpr
) -> OnlineState:
    u = load_biased_logits(logits, scaling, tile, span, CONFIG)
    return make_element_states(u, 0, tile, span, CONFIG)


@triton.jit
def _normalize_span(
    logits: SoftmaxInputs,
    out: SoftmaxOutput,
    scaling: Scaling,
    tile: Tile,
    span: Span,
    row_state: OnlineState,
    CONFIG: tl.constexpr,
) -> None:
    u = load_biased_logits(logits, scaling, tile, span, CONFIG, EVICT_FIRST)
    d = (u - row_state.max_logit) * get_remaining_scale(logits, scaling)
    y = normalize_exp(logits, tile, span, d, tl.exp(d), row_state.sum_exp_m1 + 1, CONFIG)
    store_span(out.y, tile, span, y, CONFIG)


@triton.jit
def _run_two_passes(
    logits: SoftmaxInputs,
    out: SoftmaxOutput,
    partials: tl.tensor,
    sizes: Sizes,
    scaling: Scaling,
    tile: Tile,
    CONFIG: tl.constexpr,
) -> None:
    first, end = get_block_range(tile, sizes, CONFIG)
    scale = get_remaining_scale(logits, scaling)
    if CONFIG.is_combine_stage:
        states: tl.tuple = (load_states(partials, sizes.split_count, tile, CONFIG),)
    else:
        thread_state = init_state(tile, CONFIG)
        for block in range(first, end):
            span = make_body_span(tile, tile.valid, block, CONFIG)
            block_states = _load_element_states(logits, scaling, tile, span, CONFIG)
            thread_state = merge_states((thread_state, block_states), tile, scale, False, CONFIG)
        if CONFIG.has_peel:
            peel_span = make_peel_span(tile, tile.valid, CONFIG)
            states = thread_state, _load_element_states(logits, scaling, tile, peel_span, CONFIG)
        else:
            states = (thread_state,)
    row_state = merge_states(states, tile, scale, True, CONFIG)

    if CONFIG.is_split_stage:
        store_partial(partials, 0, row_state.max_logit, CONFIG)
        store_partial(partials, 1, row_state.sum_exp_m1, CONFIG)
    else:
        for i in range(0, end - first):
            span = make_body_span(tile, tile.valid, end - 1 - i, CONFIG)
            _normalize_span(logits, out, scaling, tile, span, row_state, CONFIG)
        if CONFIG.has_peel:
            peel_span = make_peel_span(tile, tile.valid, CONFIG)
            _normalize_span(logits, out, scaling, tile, peel_span, row_state, CONFIG)


@triton.jit
def softmax_backward(
    saved: SoftmaxBackwardInputs,
    out: SoftmaxGrads,
    partials: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(saved.y, sizes, CONFIG)
    scaling = load_scaling(saved, tile, scale, softcap, saved.y, CONFIG)
    temperature_grad_partial = make_accumulator(CONFIG)
    if CONFIG.fits_in_registers:
        spans = make_row_spans(tile, tile.valid, CONFIG)
        inputs = [_load_y_and_grad(saved, tile, span, CONFIG) for span in spans]
        grad_sum = reduce_row_sum([_compute_sum_term(pair, CONFIG) for pair in inputs], CONFIG)
        for i in tl.static_range(len(spans)):
            temperature_grad_partial += _store_grads(
                saved, out, scaling, tile, spans[i], inputs[i], grad_sum, CONFIG
            )
    else:
        first, end = get_block_range(tile, sizes, CONFIG)
        if CONFIG.is_combine_stage:
            thread_sum = load_partials(partials, 0, sizes.split_count, 0, CONFIG)
            thread_sum = to_compute_dtype(thread_sum, CONFIG)
        else:
            thread_sum = make_accumulator(CONFIG)
            for block in range(first, end):
                span = make_body_span(tile, tile.valid, block, CONFIG)
                term = _compute_sum_term(_load_y_and_grad(saved, tile, span, CONFIG), CONFIG)
                thread_sum += reduce_thread_sum((term,), CONFIG)
            if CONFIG.has_peel:
                peel_span = make_peel_span(tile, tile.valid, CONFIG)
                peel_inputs = _load_y_and_grad(saved, tile, peel_span, CONFIG)
                thread_sum += _compute_sum_term(peel_inputs, CONFIG)
        grad_sum = reduce_row_sum((thread_sum,), CONFIG)

        if CONFIG.is_split_stage:
            store_partial(partials, 0, grad_sum, CONFIG)
        else:
            for i in range(0, end - first):
                span = make_body_span(tile, tile.valid, end - 1 - i, CONFIG)
                block_inputs = _load_y_and_grad(saved, tile, span, CONFIG, EVICT_FIRST)
                temperature_grad_partial += _store_grads(
                    saved, out, scaling, tile, span, block_inputs, grad_sum, CONFIG
                )
            if CONFIG.has_peel:
                peel_span = make_peel_span(tile, tile.valid, CONFIG)
                peel_inputs = _load_y_and_grad(saved, tile, peel_span, CONFIG)
                temperature_grad_partial += _store_grads(
                    saved, out, scaling, tile, peel_span, peel_inputs, grad_sum, CONFIG
                )
    d_temperature = -reduce_row_sum((temperature_grad_partial,), CONFIG) * scaling.scale
    store_row(out.temperature, tile, d_temperature, CONFIG)


@triton.jit
def _load_y_and_grad(
    saved: SoftmaxBackwardInputs,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = DEFAULT_EVICTION,
) -> tuple[tl.tensor, tl.tensor]:
    y = load_span(saved.y, tile, span, CONFIG, EVICTION_POLICY)
    grad = load_span(saved.grad, tile, span, CONFIG, EVICTION_POLICY)
    return y, apply_mask_and_bias_mask(saved, tile, span, grad, 0, CONFIG)


@triton.jit
def _compute_sum_term(y_and_grad: "tuple[tl.tensor, tl.tensor]", CONFIG: tl.constexpr) -> tl.tensor:
    """Returns each class's term of `grad_sum`."""
    y, grad = y_and_grad
    return grad if CONFIG.log else grad * y


@triton.jit
def _store_grads(
    saved: SoftmaxBackwardInputs,
    out: SoftmaxGrads,
    scaling: Scaling,
    tile: Tile,
    span: Span,
    y_and_grad: "tuple[tl.tensor, tl.tensor]",
    grad_sum: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Stores a span of the gradients. Returns each thread's partial sum for the temperature's."""
    y, grad = y_and_grad
    d_d = grad - compute_fast_exp(y, 1) * grad_sum if CONFIG.log else y * (grad - grad_sum)
    if saved.bias is not None:
        d_d = apply_mask_and_bias_mask(saved, tile, span, d_d, 0, CONFIG)
    store_span(out.x, tile, span, compute_x_grad(saved, scaling, tile, span, d_d, CONFIG), CONFIG)
    if out.bias is not None:
        store_span(out.bias, tile, span, d_d, CONFIG)
    if out.temperature is None:
        return make_accumulator(CONFIG)
    else:
        u = load_logits(saved, scaling, tile, span, CONFIG)
        u = apply_mask_and_bias_mask(saved, tile, span, u, -INF, CONFIG)
        return reduce_thread_sum((tl.where(u == -INF, 0, d_d * (u * scaling.scale)),), CONFIG)
