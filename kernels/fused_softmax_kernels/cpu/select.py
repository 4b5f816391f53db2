"""Top-k and sampling, without sorting a row."""

from math import inf

from .common.candidates import append_step_if, list_steps, load_ranked
from .common.draw import sample_index
from .common.elementary import exp, log1p
from .common.filters import find_max_and_threshold, has_valid_filters
from .common.logits import apply_masks, load_biased_logits, load_scale, shift_logits
from .common.memory import prefetch_tile, store_row, store_top_k
from .common.random import load_uniform
from .common.ranking import (
    find_next_largest,
    get_ranked_class,
    get_ranked_value,
    get_top_k,
    has_one_row,
    rank_candidates,
)
from .common.search import bisect_threshold, find_max_and_lower_bound
from .common.tiles import (
    Tile,
    advance_tile,
    begin_tiles,
    broadcast_to_rows,
    count_steps,
    get_job_field,
    get_tile_width,
    make_accumulator,
    make_row_index,
    reduce_row_max,
    reduce_row_min,
    reduce_row_sum,
    reduce_sum_exp_m1,
    to_compute_dtype,
    zero_overlap,
)
from .common.vector import is_any_true, is_finite, where


def topk(job: Tile) -> None:
    tile = begin_tiles(job)
    k = get_job_field(tile, "top_k")
    sentinel = make_row_index(tile, get_job_field(tile, "class_count"))
    while advance_tile(tile):
        scale = load_scale(tile, "logits")
        max_logit, low = find_max_and_lower_bound(tile, k, scale)

        partial_sums = sum_below_max = make_accumulator(tile)
        active_count = 0
        for step in range(count_steps(tile)):
            prefetch_tile(tile, "logits.x", step, 1)
            d = shift_logits(tile, load_biased_logits(tile, step, scale), max_logit, scale)
            e = zero_overlap(tile, step, exp(apply_masks(tile, "logits", step, d, -inf)))
            partial_sums += e
            sum_below_max = where(d == 0, sum_below_max, sum_below_max + e)
            is_candidate = load_ranked(tile, step, scale) >= low
            active_count = append_step_if(tile, active_count, step, is_candidate)
        sum_exp_m1 = reduce_sum_exp_m1(tile, reduce_row_sum(tile, partial_sums), sum_below_max)
        store_row(tile, "out.max_logit", max_logit)
        store_row(tile, "out.sum_exp_m1", sum_exp_m1)

        ranked_count = consumed_count = 0
        if has_one_row(tile):
            if get_top_k(tile) > get_tile_width(tile):  # `low` leaves too many candidates to sort
                low = bisect_threshold(tile, "count", k, low, max_logit, max_logit, scale)
                active_count = list_steps(tile, count_steps(tile), low, scale)
            ranked_count = rank_candidates(tile, active_count, low, scale)

        value, index = broadcast_to_rows(tile, inf), make_row_index(tile, -1)
        for k_index in range(get_top_k(tile)):
            if has_one_row(tile):  # merge the threads' sorted lists
                local_value = get_ranked_value(tile, consumed_count, ranked_count)
                local_index = get_ranked_class(tile, consumed_count, ranked_count)
                value = reduce_row_max(tile, local_value)
                index = reduce_row_min(tile, where(local_value == value, local_index, sentinel))
                consumed_count += is_any_true(local_index == index)
            else:
                value, index = find_next_largest(tile, active_count, value, index, scale)
            log_prob = shift_logits(tile, value, max_logit, scale) - log1p(sum_exp_m1)
            log_prob = apply_masks(tile, "logits", index, log_prob, -inf)
            store_top_k(tile, "out.indices", k_index, index)
            store_top_k(tile, "out.log_probs", k_index, log_prob)


def sample(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        scale = load_scale(tile, "logits")
        is_valid = (scale > 0) & has_valid_filters(tile)
        is_greedy = (scale == inf) | ~is_valid
        scale = where(is_greedy, 1, scale)
        max_logit, threshold = find_max_and_threshold(tile, scale, is_greedy)

        # A greedy row keeps only its maxima, and 0 selects the first of them.
        uniform = where(is_greedy, 0, load_uniform(tile))
        index, kept_mass = sample_index(tile, uniform, threshold, max_logit, scale)

        is_valid = is_valid & is_finite(max_logit)
        u = load_biased_logits(tile, where(is_valid, index, 0), scale)
        log_kept_mass = log1p(to_compute_dtype(tile, kept_mass - 1))
        log_prob = shift_logits(tile, u, max_logit, scale) - log_kept_mass
        store_row(tile, "out.indices", where(is_valid, index, -1))
        store_row(tile, "out.log_probs", where(is_greedy, 0, log_prob))
