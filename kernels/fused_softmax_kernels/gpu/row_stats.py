"""Row statistics and their gradient with respect to the logits. No probability is stored.

As in `signatures`, `u` is the logits after softcap and mask, `d` is `(u - max_logit) * scale`,
`e` is `exp(d)`, `p` is the softmax, and `q` is the targets' probabilities. The prefix `d_` marks a
gradient.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..signatures import Labels, LogitGrads, Logits, LossAndGrads, RowStats, SavedStats, StatGrads
from .common.elementary import (
    compute_fast_exp,
    compute_log1p,
    compute_reciprocal,
    compute_softcap_derivative,
    multiply_or_zero,
)
from .common.logits import (
    Scaling,
    apply_mask,
    check_temperatures,
    load_class_mask,
    load_logits,
    load_scaling,
    make_constant,
)
from .common.memory import DEFAULT_EVICTION, EVICT_FIRST, load_row, load_span, store_row, store_span
from .common.online import (
    OnlineState,
    init_state,
    load_states,
    make_element_states,
    merge_states,
    store_state,
)
from .common.tiles import (
    INF,
    Operand,
    Sizes,
    Span,
    Tile,
    get_block_range,
    get_class_index,
    make_accumulator,
    make_body_span,
    make_peel_span,
    make_tile,
    mask_rows,
    reduce_row_sum,
    reduce_thread_sum,
    to_compute_dtype,
)
from .loss_sum import add_tile_losses


class Targets(NamedTuple):
    non_ignored: tl.tensor  # the valid rows whose target is not `ignore_index`
    # The rows to load. Narrow rows are loaded even if ignored, so as not to wait for the target.
    load_mask: tl.tensor
    span: Span  # each row's target class; out of bounds if it is ignored or out of range
    soft_coefficient: tl.tensor
    uniform_coefficient: tl.tensor


@triton.jit
def load_targets(
    labels: Labels,
    tile: Tile,
    ignore_index: tl.tensor,
    soft_coefficient: tl.tensor,
    uniform_coefficient: tl.tensor,
    CONFIG: tl.constexpr,
) -> Targets:
    if labels.target is None:
        non_ignored, span = tile.valid, Span((), 0, tile.valid)
    else:
        target = load_row(labels.target, tile, CONFIG).to(tl.int64)
        non_ignored = tile.valid & (target != ignore_index)
        in_range = target.to(tl.uint64) < tile.class_count.to(tl.uint64)
        span = Span((), target.to(tile.class_count.dtype), non_ignored & in_range)
    return Targets(
        non_ignored,
        non_ignored if CONFIG.skips_ignored_rows else tile.valid,
        span,
        make_constant(soft_coefficient, CONFIG),
        make_constant(uniform_coefficient, CONFIG),
    )


@triton.jit
def _load_class_weight(labels: Labels, tile: Tile, span: Span, CONFIG: tl.constexpr) -> tl.tensor:
    if labels.weight is None:
        return to_compute_dtype(span.in_bounds, CONFIG)
    else:
        return load_span(labels.weight, tile, span, CONFIG)


@triton.jit
def _compute_target_probs(
    labels: Labels, targets: Targets, tile: Tile, span: Span, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns `q`: the smoothed target probabilities, times the class weights."""
    q = targets.uniform_coefficient
    if labels.soft is not None:
        q += load_span(labels.soft, tile, span, CONFIG) * targets.soft_coefficient
    if labels.weight is None:
        return tl.where(span.in_bounds, q, 0)
    else:
        return q * load_span(labels.weight, tile, span, CONFIG)


@triton.jit
def make_loss_states(
    logits: Logits,
    labels: Labels,
    out: RowStats,
    targets: Targets,
    tile: Tile,
    span: Span,
    u: tl.tensor,
    CONFIG: tl.constexpr,
) -> OnlineState:
    """If `out.target_prob_sum` is None, that field of the state counts the unmasked classes."""
    if out.target_prob_sum is None:
        q = to_compute_dtype(load_class_mask(logits, tile, span, CONFIG), CONFIG)
    else:
        q = _compute_target_probs(labels, targets, tile, span, CONFIG)
    return make_element_states(u, q, tile, span, CONFIG)


@triton.jit
def _load_element_states(
    logits: Logits,
    labels: Labels,
    out: RowStats,
    scaling: Scaling,
    targets: Targets,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
) -> OnlineState:
    u = load_logits(logits, scaling, tile, span, CONFIG)
    return make_loss_states(logits, labels, out, targets, tile, span, u, CONFIG)


@triton.jit
def compute_states(
    logits: Logits,
    labels: Labels,
    out: RowStats,
    scaling: Scaling,
    targets: Targets,
    tile: Tile,
    sizes: Sizes,
    CONFIG: tl.constexpr,
) -> tuple[OnlineState, ...]:
    """Returns states that together cover this program's blocks of its rows."""
    if CONFIG.fits_in_registers:
        span = make_body_span(tile, targets.load_mask, 0, CONFIG)
        state = _load_element_states(logits, labels, out, scaling, targets, tile, span, CONFIG)
    else:
        state = init_state(tile, CONFIG)
        first, end = get_block_range(tile, sizes, CONFIG)
        for block in range(first, end):
            span = make_body_span(tile, targets.load_mask, block, CONFIG)
            block_states = _load_element_states(
                logits, labels, out, scaling, targets, tile, span, CONFIG
            )
            state = merge_states((state, block_states), tile, scaling.scale, False, CONFIG)
    if CONFIG.has_peel:
        peel_span = make_peel_span(tile, targets.load_mask, CONFIG)
        peel_states = _load_element_states(
            logits, labels, out, scaling, targets, tile, peel_span, CONFIG
        )
        return state, peel_states
    else:
        return (state,)


@triton.jit(do_not_specialize=["ignore_index"])
def row_stats_forward(
    logits: Logits,
    labels: Labels,
    out: RowStats,
    partials: tl.tensor,
    tile_sums: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    ignore_index: tl.int64,
    soft_coefficient: tl.float64,
    uniform_coefficient: tl.float64,
    z_loss: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    check_temperatures(logits.temperature, tile, CONFIG)
    scaling = load_scaling(logits, tile, scale, softcap, logits.x, CONFIG)
    targets = load_targets(
        labels, tile, ignore_index, soft_coefficient, uniform_coefficient, CONFIG
    )
    if CONFIG.is_combine_stage:
        states = (load_states(partials, sizes.split_count, tile, CONFIG),)
    else:
        states = compute_states(logits, labels, out, scaling, targets, tile, sizes, CONFIG)
    # Loaded early, so that the reduction hides its latency.
    target_logit = load_target_logit(logits, labels, scaling, targets, tile, CONFIG)
    state = merge_states(states, tile, scaling.scale, True, CONFIG)

    if CONFIG.is_split_stage:
        requested_state = OnlineState(  # the compiler eliminates a field that is replaced by 0
            state.max_logit,
            state.sum_exp_m1,
            0 if out.target_prob_sum is None and logits.mask is None else state.target_prob_sum,
            0 if out.target_prob_sum is None else state.sum_q_d,
            0 if out.entropy is None else state.sum_exp_d,
            0 if out.argmax is None else state.argmax,
        )
        store_state(partials, requested_state, CONFIG)
    else:
        row = store_stats(
            logits,
            labels,
            out,
            scaling,
            targets,
            tile,
            state,
            target_logit,
            ignore_index,
            z_loss,
            CONFIG,
        )
        if tile_sums is not None:
            add_tile_losses(out, tile_sums, row.loss, row.weight, CONFIG)


@triton.jit
def load_target_logit(
    logits: Logits,
    labels: Labels,
    scaling: Scaling,
    targets: Targets,
    tile: Tile,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    if labels.target is None:
        return to_compute_dtype(0, CONFIG)
    else:
        return load_logits(logits, scaling, tile, targets.span, CONFIG)


class RowResult(NamedTuple):
    max_logit: tl.tensor
    sum_exp_m1: tl.tensor
    target_prob_sum: tl.tensor
    loss: tl.tensor
    weight: tl.tensor  # the row's term of `weight_sum`


@triton.jit
def store_stats(
    logits: Logits,
    labels: Labels,
    out: "RowStats | LossAndGrads",
    scaling: Scaling,
    targets: Targets,
    tile: Tile,
    state: OnlineState,
    target_logit: tl.tensor,
    ignore_index: tl.tensor,
    z_loss: tl.tensor,
    CONFIG: tl.constexpr,
) -> RowResult:
    """Computes and stores the per-row statistics, given each row's complete `state`."""
    # A row of only -inf returns NaN, as in PyTorch. A fully masked row returns zeros.
    is_empty, non_ignored = state.sum_exp_m1 < 0, targets.non_ignored
    max_logit = tl.where(is_empty, -INF, state.max_logit)
    sum_exp_m1 = tl.where(is_empty, max_logit - max_logit, state.sum_exp_m1)
    if logits.mask is not None:
        sum_exp_m1 = tl.where(state.target_prob_sum == 0, 0, sum_exp_m1)
    log_sum = compute_log1p(sum_exp_m1)
    store_row(out.max_logit, tile, max_logit, CONFIG)
    store_row(out.sum_exp_m1, tile, sum_exp_m1, CONFIG)
    lse = tl.where(tl.abs(max_logit) < INF, max_logit * scaling.scale + log_sum, max_logit)
    store_row(out.lse, tile, tl.where(non_ignored, lse, 0), CONFIG)
    if labels.soft is None and labels.weight is None:
        target_prob_sum = targets.uniform_coefficient * tile.class_count
    else:
        target_prob_sum = state.target_prob_sum
    store_row(out.target_prob_sum, tile, target_prob_sum, CONFIG)
    soft_loss = target_prob_sum * log_sum - state.sum_q_d
    store_row(out.soft_loss, tile, tl.where(non_ignored, soft_loss, 0), CONFIG)
    entropy = log_sum - state.sum_exp_d / (1 + sum_exp_m1)
    store_row(out.entropy, tile, tl.where(non_ignored, entropy, 0), CONFIG)
    argmax = tl.where(is_empty, 0, state.argmax)
    store_row(out.argmax, tile, tl.where(non_ignored, argmax, ignore_index), CONFIG)

    weight = to_compute_dtype(non_ignored, CONFIG)
    if labels.target is not None:
        is_unmasked = load_class_mask(logits, tile, targets.span, CONFIG)
        shifted_logit = tl.where(is_unmasked, target_logit - max_logit, -INF)
        weight = _load_class_weight(labels, tile, targets.span, CONFIG)
        loss = weight * (log_sum - shifted_logit * scaling.scale)
        if CONFIG.includes_soft_loss:
            loss = soft_loss + targets.soft_coefficient * loss
        tl.device_assert(targets.span.in_bounds == non_ignored, "target is out of bounds")
    elif CONFIG.includes_soft_loss:
        loss = soft_loss
    else:
        loss = tl.where(is_empty & (sum_exp_m1 == 0), INF, log_sum)
    if CONFIG.includes_z_loss:
        loss += make_constant(z_loss, CONFIG) * lse * lse
    loss = tl.where(non_ignored, loss, 0)
    store_row(out.loss, tile, loss, CONFIG)
    return RowResult(max_logit, sum_exp_m1, target_prob_sum, loss, weight)


class RowFactors(NamedTuple):
    """Per-row inputs of the gradient. A `_factor` is an upstream gradient divided by `sum_exp`."""

    max_logit: tl.tensor
    sum_exp_m1: tl.tensor
    target_prob_sum: tl.tensor
    mean_d: tl.tensor  # sum(p * d)
    loss_factor: tl.tensor
    soft_loss_factor: tl.tensor
    lse_factor: tl.tensor
    entropy_factor: tl.tensor


@triton.jit
def _load_row_or_zero(operand: "Operand | None", tile: Tile, CONFIG: tl.constexpr) -> tl.tensor:
    if operand is None:
        return to_compute_dtype(0, CONFIG)
    else:
        return to_compute_dtype(load_row(operand, tile, CONFIG), CONFIG)


@triton.jit
def store_grad(
    logits: Logits,
    labels: Labels,
    grads: StatGrads,
    out: LogitGrads,
    scaling: Scaling,
    targets: Targets,
    row: RowFactors,
    tile: Tile,
    span: Span,
    u: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Stores a span of the gradient. Returns each thread's partial sum for the temperature's."""
    input_span = mask_rows(span, targets.load_mask)
    shifted_logits = u - row.max_logit
    e, d = compute_fast_exp(shifted_logits, scaling.scale), shifted_logits * scaling.scale
    # p - q = (e - q - q * sum_exp_m1) / sum_exp. For a target at the maximum, e - q is exactly 0,
    # so a small sum_exp_m1 keeps its relative accuracy.
    d_d = tl.full(e.shape, -0.0, e.dtype)
    if grads.loss is not None and labels.target is not None:
        is_target = get_class_index(span, CONFIG) == targets.span.index
        d_d += row.loss_factor * tl.where(is_target, e - 1 - row.sum_exp_m1, e)
    if grads.soft_loss is not None or CONFIG.includes_soft_loss:
        q = _compute_target_probs(labels, targets, tile, input_span, CONFIG)
        d_d += row.soft_loss_factor * (e * row.target_prob_sum - q - q * row.sum_exp_m1)
    if grads.lse is not None or CONFIG.includes_z_loss:
        d_d += row.lse_factor * e
    if grads.entropy is not None:
        d_d += row.entropy_factor * multiply_or_zero(e, row.mean_d - d)
    d_u = d_d * compute_softcap_derivative(u, scaling.softcap) if CONFIG.capped else d_d
    d_x = apply_mask(logits, tile, input_span, d_u * scaling.scale, 0, CONFIG)
    store_span(out.x, tile, span, tl.where(targets.non_ignored, d_x, 0), CONFIG)
    has_term = load_class_mask(logits, tile, input_span, CONFIG) & targets.non_ignored & (d != -INF)
    return reduce_thread_sum((tl.where(has_term, d_d * d, 0),), CONFIG)


@triton.jit(do_not_specialize=["ignore_index"])
def row_stats_backward(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    out: LogitGrads,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    ignore_index: tl.int64,
    soft_coefficient: tl.float64,
    uniform_coefficient: tl.float64,
    z_loss: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    scaling = load_scaling(logits, tile, scale, softcap, logits.x, CONFIG)
    targets = load_targets(
        labels, tile, ignore_index, soft_coefficient, uniform_coefficient, CONFIG
    )
    d_loss = _load_row_or_zero(grads.loss, tile, CONFIG)
    if stats.weight_sum is not None:
        weight_sum = load_row(stats.weight_sum, tile, CONFIG)
        d_loss /= weight_sum
        if CONFIG.includes_soft_loss or CONFIG.includes_z_loss:
            d_loss = tl.where(weight_sum == 0, 0, d_loss)
    saved = SavedValues(
        load_row(stats.max_logit, tile, CONFIG),
        load_row(stats.sum_exp_m1, tile, CONFIG),
        _load_row_or_zero(stats.target_prob_sum, tile, CONFIG),
        _load_row_or_zero(stats.entropy, tile, CONFIG),
    )
    row = compute_row_factors(labels, grads, scaling, targets, tile, saved, d_loss, z_loss, CONFIG)
    load_and_store_grads(
        logits, labels, grads, out, scaling, targets, row, tile, sizes, False, CONFIG
    )


class SavedValues(NamedTuple):
    max_logit: tl.tensor
    sum_exp_m1: tl.tensor
    target_prob_sum: tl.tensor
    entropy: tl.tensor


@triton.jit
def compute_row_factors(
    labels: Labels,
    grads: StatGrads,
    scaling: Scaling,
    targets: Targets,
    tile: Tile,
    saved: SavedValues,
    d_loss: tl.tensor,
    z_loss: tl.tensor,
    CONFIG: tl.constexpr,
) -> RowFactors:
    max_logit, sum_exp_m1, target_prob_sum, entropy = saved
    inverse_sum = compute_reciprocal(1 + sum_exp_m1)
    d_soft_loss = _load_row_or_zero(grads.soft_loss, tile, CONFIG)
    d_lse = _load_row_or_zero(grads.lse, tile, CONFIG)
    if CONFIG.includes_z_loss:
        z_factor = d_loss * (2 * make_constant(z_loss, CONFIG))
        d_lse += z_factor * (max_logit * scaling.scale + compute_log1p(sum_exp_m1))
    if CONFIG.includes_soft_loss:
        d_soft_loss += d_loss
        d_loss *= targets.soft_coefficient
    if labels.target is not None and labels.weight is not None:
        d_loss *= load_span(labels.weight, tile, targets.span, CONFIG)
    return RowFactors(
        max_logit,
        sum_exp_m1,
        target_prob_sum,
        compute_log1p(sum_exp_m1) - entropy,
        d_loss * inverse_sum,
        d_soft_loss * inverse_sum,
        d_lse * inverse_sum,
        _load_row_or_zero(grads.entropy, tile, CONFIG) * inverse_sum,
    )


@triton.jit
def load_and_store_grads(
    logits: Logits,
    labels: Labels,
    grads: StatGrads,
    out: "LogitGrads | LossAndGrads",
    scaling: Scaling,
    targets: Targets,
    row: RowFactors,
    tile: Tile,
    sizes: Sizes,
    IS_SECOND_PASS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A second pass runs backwards, since the row's end is the most likely to be still in L2."""
    if CONFIG.fits_in_registers:
        span = make_body_span(tile, tile.valid, 0, CONFIG)
        u = load_logits(logits, scaling, tile, mask_rows(span, targets.load_mask), CONFIG)
        temperature_grad_partial = store_grad(
            logits, labels, grads, out, scaling, targets, row, tile, span, u, CONFIG
        )
    else:
        temperature_grad_partial = make_accumulator(CONFIG)
        first, end = get_block_range(tile, sizes, CONFIG)
        policy: tl.constexpr = EVICT_FIRST if IS_SECOND_PASS else DEFAULT_EVICTION
        for i in range(first, end):
            span = make_body_span(tile, tile.valid, end - 1 - i if IS_SECOND_PASS else i, CONFIG)
            input_span = mask_rows(span, targets.load_mask)
            u = load_logits(logits, scaling, tile, input_span, CONFIG, policy)
            temperature_grad_partial += store_grad(
                logits, labels, grads, out, scaling, targets, row, tile, span, u, CONFIG
            )
    if CONFIG.has_peel:
        peel_span = make_peel_span(tile, tile.valid, CONFIG)
        peel_u = load_logits(logits, scaling, tile, mask_rows(peel_span, targets.load_mask), CONFIG)
        temperature_grad_partial += store_grad(
            logits, labels, grads, out, scaling, targets, row, tile, peel_span, peel_u, CONFIG
        )
    d_temperature = -reduce_row_sum((temperature_grad_partial,), CONFIG) * scaling.scale
    store_row(out.temperature, tile, d_temperature, CONFIG)
