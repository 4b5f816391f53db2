"""Row statistics and their gradient. The probabilities are never materialized."""

from math import inf

from .common.elementary import exp, log1p
from .common.logits import (
    apply_mask,
    compute_input_grad,
    compute_temperature_terms,
    load_logits,
    load_scale,
    load_shifted_logits,
    multiply_or_zero,
    store_temperature_grad,
)
from .common.memory import (
    load_row,
    load_row_buffer,
    load_tile,
    overwrite_tile,
    prefetch_tile,
    store_row,
    store_row_buffer,
    store_scalar,
    store_tile,
)
from .common.tiles import (
    Tile,
    advance_tile,
    align_steps,
    begin_tiles,
    broadcast_to_rows,
    count_steps,
    count_steps_if,
    fill_tile,
    get_class_indices,
    get_job_field,
    has_flag,
    has_operand,
    is_row_split,
    make_accumulator,
    make_row_accumulator,
    make_sentinel_indices,
    reduce_row_max,
    reduce_row_min,
    reduce_row_sum,
    reduce_sum_exp_m1,
    report_fault_if,
    sum_across_threads,
    to_index_dtype,
    zero_duplicate_rows,
    zero_overlap,
)
from .common.vector import (
    BOOL,
    Vector,
    fma,
    force_inline,
    inline,
    is_any_true,
    is_finite,
    maximum,
    minimum,
    select_unlikely,
    where,
)


@inline
def _load_non_ignored(tile: Tile) -> Vector:
    if tile.has_operand("labels.target"):
        return load_row(tile, "labels.target") != tile["ignore_index"]
    return tile.make_constant(1, BOOL)


@inline
def _load_safe_target(tile: Tile, non_ignored: Vector) -> Vector:
    """Returns each row's target, or class 0 if the target is out of range."""
    target = load_row(tile, "labels.target")
    out_of_range = (target < 0) | (target >= tile["class_count"])
    report_fault_if(tile, out_of_range & non_ignored)
    return where(out_of_range, 0, target)


@inline
def _load_class_weight(tile: Tile, index: Vector) -> Vector:
    if tile.has_operand("labels.weight"):
        return load_tile(tile, "labels.weight", index)
    return tile.make_constant(1, tile.compute_type)


@inline
def _compute_target_probs(tile: Tile, step: Vector) -> Vector:
    soft = load_tile(tile, "labels.soft", step)
    smoothed = fma(soft, tile["soft_coefficient"], tile["uniform_coefficient"])
    return smoothed * _load_class_weight(tile, step)


@inline
def _subtract_sum_at_target(
    tile: Tile, step: Vector, target: Vector, e: Vector, sum_exp_m1: Vector
) -> Vector:
    def subtract_sum() -> Vector:
        is_target = get_class_indices(tile, step) == to_index_dtype(tile, target)
        return where(is_target, e - 1 - sum_exp_m1, e)

    if tile.height > 1:
        return subtract_sum()
    lane = target - tile.get_first_class(step)  # only one step of a wide row has the target
    return select_unlikely(e, (lane >= 0) & (lane < tile.width), subtract_sum)


@inline
def _load_or_compute_exp(tile: Tile, step: Vector, d: Vector) -> Vector:
    return load_row_buffer(tile, step) if tile.config.has_row_buffer else exp(d)


def row_stats_forward(job: Tile) -> None:
    tile = begin_tiles(job)
    losses, weights = make_row_accumulator(tile), make_row_accumulator(tile)
    while advance_tile(tile):
        loss, weight, _, _, _ = _store_stats(tile)
        losses, weights = losses + loss, weights + weight
    _store_totals(tile, losses, weights)


def row_stats_backward(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        d_loss = load_row(tile, "grads.loss")
        if has_operand(tile, "stats.weight_sum"):
            weight_sum = load_row(tile, "stats.weight_sum")
            d_loss = d_loss / weight_sum
            if has_flag(tile, "includes_soft_loss") or has_flag(tile, "includes_z_loss"):
                d_loss = where(weight_sum == 0, 0, d_loss)
        _store_grads(
            tile,
            d_loss,
            load_row(tile, "stats.max_logit"),
            load_row(tile, "stats.sum_exp_m1"),
            load_row(tile, "stats.target_prob_sum"),
            load_row(tile, "stats.entropy"),
        )


def loss_and_grads(job: Tile) -> None:
    """Writes each tile's gradient while its logits are in cache."""
    tile = begin_tiles(job)
    losses, weights = make_row_accumulator(tile), make_row_accumulator(tile)
    while advance_tile(tile):
        loss, weight, max_logit, sum_exp_m1, target_prob_sum = _store_stats(tile)
        losses, weights = losses + loss, weights + weight
        d_loss, entropy = load_row(tile, "grads.loss"), broadcast_to_rows(tile, 0.0)
        _store_grads(tile, d_loss, max_logit, sum_exp_m1, target_prob_sum, entropy)
    _store_totals(tile, losses, weights)


@force_inline
def _store_stats(tile: Tile) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """Returns the terms of `loss_sum` and `weight_sum`, and the statistics for the gradient."""
    scale, non_ignored = load_scale(tile, "logits"), _load_non_ignored(tile)
    target = _load_safe_target(tile, non_ignored)

    # Loaded before the reductions, after which another thread may overwrite it.
    target_logit = load_logits(tile, "logits", target)
    maxima = fill_tile(tile, -inf)
    for step in range(count_steps_if(tile, non_ignored)):
        maxima = maximum(maxima, load_logits(tile, "logits", step))
    max_logit = reduce_row_max(tile, maxima)

    partial_sums = sum_below_max = sum_q = sum_q_d = sum_exp_d = make_accumulator(tile)
    lane_argmax = make_sentinel_indices(tile)
    for step in range(count_steps_if(tile, non_ignored)):
        prefetch_tile(tile, "logits.x", step, 1)
        d = load_shifted_logits(tile, "logits", step, max_logit, scale)
        e = exp(d)
        store_row_buffer(tile, step, e)
        e = zero_overlap(tile, step, e)
        partial_sums = partial_sums + e
        sum_below_max = where(d == 0, sum_below_max, sum_below_max + e)
        if has_operand(tile, "out.target_prob_sum"):
            q = zero_overlap(tile, step, _compute_target_probs(tile, step))
            sum_q, sum_q_d = sum_q + q, sum_q_d + multiply_or_zero(q, d)
        if has_operand(tile, "out.entropy"):
            sum_exp_d = sum_exp_d + multiply_or_zero(e, d)
        if has_operand(tile, "out.argmax"):
            candidates = minimum(lane_argmax, get_class_indices(tile, step))
            is_max = load_logits(tile, "logits", step) == max_logit
            lane_argmax = where(is_max, candidates, lane_argmax)

    sum_exp = reduce_row_sum(tile, partial_sums)
    sum_exp_m1 = reduce_sum_exp_m1(tile, sum_exp, sum_below_max)
    log_sum_exp = log1p(sum_exp_m1)
    argmax = to_index_dtype(tile, target)
    if has_operand(tile, "out.argmax"):
        argmax = reduce_row_min(tile, lane_argmax)

    # `maximum` skips NaN, so search for the first NaN if a row's sum is NaN.
    if is_any_true(sum_exp != sum_exp) or is_row_split(tile):
        nan_indices = make_sentinel_indices(tile)
        for step in range(count_steps_if(tile, sum_exp != sum_exp)):
            u = load_logits(tile, "logits", step)
            candidates = minimum(nan_indices, get_class_indices(tile, step))
            nan_indices = where(u != u, candidates, nan_indices)
        first_nan = reduce_row_min(tile, nan_indices)
        has_nan = first_nan < to_index_dtype(tile, get_job_field(tile, "class_count"))
        max_logit = where(has_nan, sum_exp, max_logit)
        argmax = where(has_nan, first_nan, argmax)

    store_row(tile, "out.max_logit", max_logit)
    store_row(tile, "out.sum_exp_m1", sum_exp_m1)
    lse = where(is_finite(max_logit), max_logit * scale + log_sum_exp, max_logit)
    store_row(tile, "out.lse", where(non_ignored, lse, 0))
    soft_loss = target_prob_sum = log_sum_exp  # placeholders
    if has_operand(tile, "out.target_prob_sum"):
        target_prob_sum = reduce_row_sum(tile, sum_q)
        soft_loss = target_prob_sum * log_sum_exp - reduce_row_sum(tile, sum_q_d)
        store_row(tile, "out.target_prob_sum", target_prob_sum)
        store_row(tile, "out.soft_loss", where(non_ignored, soft_loss, 0))
    if has_operand(tile, "out.entropy"):
        entropy = log_sum_exp - reduce_row_sum(tile, sum_exp_d) / (1 + sum_exp_m1)
        store_row(tile, "out.entropy", where(non_ignored, entropy, 0))
    ignore_index = get_job_field(tile, "ignore_index")
    store_row(tile, "out.argmax", where(non_ignored, argmax, ignore_index))

    weight = broadcast_to_rows(tile, 1.0)
    if has_operand(tile, "labels.target"):
        weight = broadcast_to_rows(tile, _load_class_weight(tile, target))
        target_d = apply_mask(tile, "logits", target, (target_logit - max_logit) * scale, -inf)
        loss = weight * (log_sum_exp - target_d)
        if has_flag(tile, "includes_soft_loss"):
            loss = soft_loss + get_job_field(tile, "soft_coefficient") * loss
    elif has_flag(tile, "includes_soft_loss"):
        loss = soft_loss
    else:
        loss = where(sum_exp == 0, inf, log_sum_exp)
    if has_flag(tile, "includes_z_loss"):
        loss = loss + get_job_field(tile, "z_loss") * lse * lse
    loss = where(non_ignored, loss, 0)
    store_row(tile, "out.loss", loss)
    weight = zero_duplicate_rows(tile, where(non_ignored, weight, 0))
    return zero_duplicate_rows(tile, loss), weight, max_logit, sum_exp_m1, target_prob_sum


@force_inline
def _store_totals(tile: Tile, losses: Vector, weights: Vector) -> None:
    if has_operand(tile, "out.weight_sum"):
        loss_sum, weight_sum = sum_across_threads(tile, losses), sum_across_threads(tile, weights)
        store_scalar(tile, "out.loss_sum", loss_sum)
        store_scalar(tile, "out.loss_mean", loss_sum / weight_sum)
        store_scalar(tile, "out.weight_sum", weight_sum)


@force_inline
def _store_grads(
    tile: Tile,
    d_loss: Vector,
    max_logit: Vector,
    sum_exp_m1: Vector,
    target_prob_sum: Vector,
    entropy: Vector,
) -> None:
    scale, non_ignored = load_scale(tile, "logits"), _load_non_ignored(tile)
    target = _load_safe_target(tile, non_ignored)
    reciprocal = 1.0 / (1.0 + sum_exp_m1)

    # Each factor is a statistic's gradient divided by sum_exp.
    loss_factor = d_loss * reciprocal
    soft_loss_factor = load_row(tile, "grads.soft_loss") * reciprocal
    lse_factor = load_row(tile, "grads.lse") * reciprocal
    if has_flag(tile, "includes_z_loss"):
        lse = max_logit * scale + log1p(sum_exp_m1)
        lse_factor = lse_factor + loss_factor * get_job_field(tile, "z_loss") * (lse + lse)
    if has_flag(tile, "includes_soft_loss"):
        soft_loss_factor = soft_loss_factor + loss_factor
        loss_factor = loss_factor * get_job_field(tile, "soft_coefficient")
    loss_factor = loss_factor * _load_class_weight(tile, target)
    entropy_factor = load_row(tile, "grads.entropy") * reciprocal
    mean_d = log1p(sum_exp_m1) - entropy

    align_steps(tile)
    temperature_grad_partial = make_accumulator(tile)
    for step in range(count_steps_if(tile, non_ignored)):
        d = load_shifted_logits(tile, "logits", step, max_logit, scale)
        e = _load_or_compute_exp(tile, step, d)
        # p - q = (e - q - q * sum_exp_m1) / sum_exp. At the maximum, e - q is exactly 0 for
        # a one-hot q, so a small sum_exp_m1 keeps its relative accuracy.
        d_d = fill_tile(tile, -0.0)
        if has_operand(tile, "grads.loss") and has_operand(tile, "labels.target"):
            d_d += loss_factor * _subtract_sum_at_target(tile, step, target, e, sum_exp_m1)
        if has_operand(tile, "grads.soft_loss") or has_flag(tile, "includes_soft_loss"):
            q = _compute_target_probs(tile, step)
            d_d += soft_loss_factor * (e * target_prob_sum - q - q * sum_exp_m1)
        if has_operand(tile, "grads.lse") or has_flag(tile, "includes_z_loss"):
            d_d += lse_factor * e
        if has_operand(tile, "grads.entropy"):
            d_d += entropy_factor * multiply_or_zero(e, mean_d - d)
        d_x = compute_input_grad(tile, "logits", step, d_d, scale)
        overwrite_tile(tile, "out.x", step, where(non_ignored, d_x, 0))
        if has_operand(tile, "out.temperature"):
            terms = where(non_ignored, compute_temperature_terms(d_d, d), 0)
            temperature_grad_partial += zero_overlap(tile, step, terms)
    store_temperature_grad(tile, temperature_grad_partial, scale)

    if not is_any_true(non_ignored):
        for step in range(count_steps(tile)):
            store_tile(tile, "out.x", step, fill_tile(tile, 0))
