"""Softmax and its gradient. A tile is read from memory once, and from cache in later passes."""

from math import inf

from .common.candidates import load_ranked
from .common.elementary import (
    apply_exp_scale,
    compute_scaled_exp,
    exp,
    log,
    log1p,
    normalize_scaled_exp,
)
from .common.filters import find_max_and_threshold, sum_kept_mass
from .common.logits import (
    apply_masks,
    compute_input_grad,
    compute_temperature_terms,
    load_biased_logits,
    load_logits,
    load_scale,
    shift_logits,
    store_temperature_grad,
)
from .common.memory import (
    load_row_buffer,
    load_tile,
    overwrite_tile,
    prefetch_tile,
    store_row_buffer,
    store_tile,
)
from .common.pipeline import advance_pipeline, is_active, make_next_stage
from .common.tiles import (
    Tile,
    advance_tile,
    align_steps,
    begin_tiles,
    count_steps,
    fill_tile,
    fold_register_max,
    fold_register_sum,
    has_flag,
    has_operand,
    make_accumulator,
    reduce_row_max,
    reduce_row_sum,
    to_compute_dtype,
    zero_overlap,
)
from .common.vector import Vector, inline, is_any_true, maximum, where


def softmax_forward(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        scale = load_scale(tile, "logits")

        maxima = fill_tile(tile, -inf)
        for step in range(count_steps(tile)):
            maxima = maximum(maxima, _load_first_pass(tile, step, scale))
        max_logit = reduce_row_max(tile, maxima)

        partial_sums = fold_register_sum(make_accumulator(tile))
        for step in range(count_steps(tile)):
            d = shift_logits(tile, _load_second_pass(tile, step, scale), max_logit, scale)
            e = _compute_exp(tile, d)
            _buffer_numerator(tile, step, d, e)
            partial_sums += fold_register_sum(zero_overlap(tile, step, e))
        sum_exp = reduce_row_sum(tile, partial_sums)

        reciprocal, log_sum_exp = 1.0 / sum_exp, log(sum_exp)
        align_steps(tile)
        for step in range(count_steps(tile)):
            numerator = _load_numerator(tile, step, max_logit, scale)
            _store_normalized(tile, step, numerator, reciprocal, log_sum_exp)


def softmax_forward_pipelined(job: Tile) -> None:
    """Fuses the three passes: the next row's max, this row's exp, the previous row's division."""
    max_stage = begin_tiles(job)
    exp_stage = make_next_stage(max_stage)
    store_stage = make_next_stage(exp_stage)
    scale = next_scale = max_logit = reciprocal = log_sum_exp = to_compute_dtype(max_stage, 1.0)
    while advance_pipeline(max_stage, store_stage):
        if is_active(max_stage):
            next_scale = load_scale(max_stage, "logits")

        maxima = fold_register_max(fill_tile(max_stage, -inf))
        partial_sums = fold_register_sum(make_accumulator(exp_stage))
        for step in range(count_steps(max_stage)):
            # Loads come first: a load stalls behind a store with the same low address bits.
            u = fill_tile(exp_stage, 0)
            if is_active(max_stage):
                next_u = load_biased_logits(max_stage, step, next_scale)
                maxima = maximum(maxima, fold_register_max(next_u))
            if is_active(exp_stage):
                u = load_biased_logits(exp_stage, step, scale)
            if is_active(store_stage):
                numerator = load_row_buffer(store_stage, step)
                _store_normalized(store_stage, step, numerator, reciprocal, log_sum_exp)
            if is_active(exp_stage):
                d = shift_logits(exp_stage, u, max_logit, scale)
                e = _compute_exp(exp_stage, d)
                _buffer_numerator(exp_stage, step, d, e)
                partial_sums += fold_register_sum(zero_overlap(exp_stage, step, e))

        sum_exp = reduce_row_sum(exp_stage, partial_sums)
        reciprocal, log_sum_exp = 1.0 / sum_exp, log(sum_exp)
        max_logit, scale = reduce_row_max(max_stage, maxima), next_scale


def filtered_softmax(job: Tile) -> None:
    """The softmax of the classes that top-k, top-p and min-p keep."""
    tile = begin_tiles(job)
    while advance_tile(tile):
        scale = load_scale(tile, "logits")
        max_logit, threshold = find_max_and_threshold(tile, scale, scale == inf)
        kept_mass = sum_kept_mass(tile, threshold, max_logit, scale)
        reciprocal = 1.0 / apply_exp_scale(to_compute_dtype(tile, kept_mass))
        log_sum_exp = log1p(to_compute_dtype(tile, kept_mass - 1))

        removed_value = fill_tile(tile, -inf if has_flag(tile, "log") else 0.0)
        align_steps(tile)
        for step in range(count_steps(tile)):
            u = load_ranked(tile, step, scale)
            if is_any_true(u >= threshold):
                d = where(u < threshold, -inf, shift_logits(tile, u, max_logit, scale))
                _store_normalized(tile, step, _compute_numerator(tile, d), reciprocal, log_sum_exp)
            else:
                overwrite_tile(tile, "out.y", step, removed_value)


@inline
def _load_first_pass(tile: Tile, step: Vector, scale: Vector) -> Vector:
    u = load_biased_logits(tile, step, scale)
    if tile.config.buffers_logits:
        store_row_buffer(tile, step, u)
    return u


@inline
def _load_second_pass(tile: Tile, step: Vector, scale: Vector) -> Vector:
    """This pass reads from cache, so it prefetches the output and the next tile's logits."""
    prefetch_tile(tile, "logits.x", step, tile.make_constant(1))
    prefetch_tile(tile, "out.y", step, tile.make_constant(0))
    if tile.config.buffers_logits:
        return load_row_buffer(tile, step)
    return load_biased_logits(tile, step, scale)


@inline
def _compute_exp(tile: Tile, d: Vector) -> Vector:
    """A probability may be subnormal, so the terms are scaled until `normalize_scaled_exp`."""
    return exp(d) if tile.config.flags.log else compute_scaled_exp(d)


@inline
def _buffer_numerator(tile: Tile, step: Vector, d: Vector, e: Vector) -> None:
    store_row_buffer(tile, step, d if tile.config.flags.log else e)


@inline
def _compute_numerator(tile: Tile, d: Vector) -> Vector:
    return d if tile.config.flags.log else compute_scaled_exp(d)


@inline
def _load_numerator(tile: Tile, step: Vector, max_logit: Vector, scale: Vector) -> Vector:
    """Loads the result of `_compute_numerator` from the row buffer, or else recomputes it."""
    if tile.config.has_row_buffer:
        return load_row_buffer(tile, step)
    u = load_biased_logits(tile, step, scale)
    return _compute_numerator(tile, shift_logits(tile, u, max_logit, scale))


@inline
def _store_normalized(
    tile: Tile, step: Vector, numerator: Vector, reciprocal: Vector, log_sum_exp: Vector
) -> None:
    if tile.config.flags.log:
        y = apply_masks(tile, "logits", step, numerator - log_sum_exp, -inf)
    else:
        p = normalize_scaled_exp(numerator, reciprocal, tile.operands["out.y"].dtype)
        y = apply_masks(tile, "logits", step, p, 0)
    overwrite_tile(tile, "out.y", step, y)


def softmax_backward(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        scale = load_scale(tile, "saved")

        partial_sums = make_accumulator(tile)
        for step in range(count_steps(tile)):
            partial_sums += zero_overlap(tile, step, _compute_grad_term(tile, step))
        grad_sum = reduce_row_sum(tile, partial_sums)

        align_steps(tile)
        temperature_grad_partial = make_accumulator(tile)
        for step in range(count_steps(tile)):
            d_d = _compute_shifted_grad(tile, step, grad_sum)
            store_tile(tile, "out.x", step, compute_input_grad(tile, "saved", step, d_d, scale))
            store_tile(tile, "out.bias", step, d_d)
            if has_operand(tile, "out.temperature"):
                terms = compute_temperature_terms(d_d, _load_scaled_logits(tile, step, scale))
                temperature_grad_partial += zero_overlap(tile, step, terms)
        store_temperature_grad(tile, temperature_grad_partial, scale)


@inline
def _load_scaled_logits(tile: Tile, step: Vector, scale: Vector) -> Vector:
    return apply_masks(tile, "saved", step, load_logits(tile, "saved", step) * scale, -inf)


def _load_grad(tile: Tile, step: Vector) -> Vector:
    return apply_masks(tile, "saved", step, load_tile(tile, "saved.grad", step), 0)


@inline
def _compute_grad_term(tile: Tile, step: Vector) -> Vector:
    grad = _load_grad(tile, step)
    return grad if tile.config.flags.log else grad * load_tile(tile, "saved.y", step)


@inline
def _compute_shifted_grad(tile: Tile, step: Vector, grad_sum: Vector) -> Vector:
    y, grad = load_tile(tile, "saved.y", step), _load_grad(tile, step)
    d_d = grad - exp(y) * grad_sum if tile.config.flags.log else y * (grad - grad_sum)
    return apply_masks(tile, "saved", step, d_d, 0) if tile.has_operand("saved.bias") else d_d
