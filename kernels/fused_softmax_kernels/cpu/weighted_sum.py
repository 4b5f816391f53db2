"""Computes `sum(weight * exp(x))` as a `WeightedSum`, for `special.logsumexp` with `b`."""

from math import inf

from .common.elementary import exp
from .common.logits import multiply_or_zero
from .common.memory import load_tile, prefetch_tile, store_row
from .common.tiles import (
    Tile,
    advance_tile,
    begin_tiles,
    count_steps,
    fill_tile,
    make_accumulator,
    reduce_row_max,
    reduce_row_sum,
    zero_overlap,
)
from .common.vector import maximum, where


def weighted_sum(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        maxima = fill_tile(tile, -inf)
        for step in range(count_steps(tile)):
            x, weight = load_tile(tile, "terms.x", step), load_tile(tile, "terms.weight", step)
            maxima = maximum(maxima, where(weight == 0, -inf, x))
        max_logit = reduce_row_max(tile, maxima)

        sum_at_max = sum_below_max = make_accumulator(tile)
        for step in range(count_steps(tile)):
            prefetch_tile(tile, "terms.x", step, 1)
            prefetch_tile(tile, "terms.weight", step, 1)
            d = load_tile(tile, "terms.x", step) - max_logit
            term = zero_overlap(
                tile, step, multiply_or_zero(load_tile(tile, "terms.weight", step), exp(d))
            )
            sum_at_max = where(d == 0, sum_at_max + term, sum_at_max)
            sum_below_max = where(d == 0, sum_below_max, sum_below_max + term)

        store_row(tile, "out.max_logit", max_logit)
        store_row(tile, "out.sum_at_max", reduce_row_sum(tile, sum_at_max))
        store_row(tile, "out.sum_below_max", reduce_row_sum(tile, sum_below_max))
