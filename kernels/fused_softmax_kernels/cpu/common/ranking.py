"""Sorts the top-k candidates that remain after the threshold search."""

from math import inf, nan

from llvmlite import ir
from numba.core import cgutils

from ..plan import MAX_ROW_BUFFER_BYTES
from .candidates import get_listed_step, load_ranked
from .tiles import (
    Tile,
    broadcast_to_rows,
    fill_tile,
    get_class_indices,
    make_row_index,
    make_sentinel_indices,
    reduce_row_max,
    reduce_row_min,
    replace_overlap,
)
from .vector import (
    BOOL,
    I64,
    Vector,
    force_inline,
    inline,
    is_any_true,
    where,
)

_MAX_LINEAR_SEARCH_COUNT = 32  # with more ranked classes, insertion uses a binary search


@force_inline
def find_next_largest(
    tile: Tile, active_count: int, last: Vector, last_class: Vector, scale: Vector
) -> tuple[Vector, Vector]:
    """For a tile of several rows: returns the value and class that rank after `last`."""
    maxima, classes = fill_tile(tile, -inf), make_sentinel_indices(tile)
    for position in range(active_count):
        step = get_listed_step(tile, position)
        u, index = load_ranked(tile, step, scale), get_class_indices(tile, step)
        is_remaining = (u < last) | ((u == last) & (last_class < index))
        is_larger = is_remaining & ((maxima < u) | (classes == make_sentinel_indices(tile)))
        maxima, classes = where(is_larger, u, maxima), where(is_larger, index, classes)
    largest = reduce_row_max(tile, maxima)
    classes = where(maxima == largest, classes, make_sentinel_indices(tile))
    return largest, reduce_row_min(tile, classes)


@force_inline
def rank_candidates(tile: Tile, active_count: int, low: Vector, scale: Vector) -> int:
    """For a tile of one row: sorts this thread's largest candidates, and returns their count."""
    count, smallest = 0, broadcast_to_rows(tile, nan)  # NaN rejects nothing
    for position in range(active_count):
        step = get_listed_step(tile, position)
        u = load_ranked(tile, step, scale)
        lanes = _get_lane_bits(tile, step, (u >= low) & ~(u <= smallest))
        while lanes:
            lane, rank = _find_first_lane(tile, lanes), count
            lanes, value = lanes & (lanes - 1), _extract_lane(tile, u, lane)
            if count > _MAX_LINEAR_SEARCH_COUNT:
                first = 0
                while first < rank:
                    middle = (first + rank) >> 1
                    is_lower = is_any_true(get_ranked_value(tile, middle, count) < value)
                    first, rank = (first, middle) if is_lower else (middle + 1, rank)
                _shift_ranks(tile, rank, count)
            while rank > 0 and is_any_true(get_ranked_value(tile, rank - 1, rank) < value):
                moved_class = get_ranked_class(tile, rank - 1, rank)
                _set_rank(tile, rank, get_ranked_value(tile, rank - 1, rank), moved_class)
                rank -= 1
            _set_rank(tile, rank, value, _extract_lane(tile, get_class_indices(tile, step), lane))
            count = min(count + 1, get_top_k(tile))
        if count == get_top_k(tile):
            smallest = get_ranked_value(tile, count - 1, count)
    return count


@inline
def has_one_row(tile: Tile) -> ir.Value:
    return BOOL(tile.height == 1)


@inline
def get_top_k(tile: Tile) -> ir.Value:
    return tile["top_k"].value


@inline
def _get_lane_bits(tile: Tile, step: Vector, condition: Vector) -> ir.Value:
    """Returns `condition` as a bit mask, without the lanes that overlap the previous step."""
    condition = replace_overlap(tile, step, condition, lambda: tile.make_constant(0, BOOL))
    bits = tile.builder.bitcast(condition.value, ir.IntType(condition.lane_count))
    return Vector(tile.builder, bits).to(I64, signed=False).value


@inline
def _find_first_lane(tile: Tile, lanes: Vector) -> ir.Value:
    return tile.builder.cttz(lanes.value, BOOL(1))


@inline
def _extract_lane(tile: Tile, values: Vector, lane: Vector) -> Vector:
    if values.lane_count > 1:
        values = Vector(tile.builder, tile.builder.extract_element(values.value, lane.value))
    return values.broadcast_to((tile.height, 1))


def _get_rank_pointer(tile: Tile, rank: Vector, element_type: ir.Type) -> ir.Value:
    """The entries follow the list of steps. Each has 8 bytes for a logit and 8 for a class."""
    offset = MAX_ROW_BUFFER_BYTES + 8 * (element_type != tile.compute_type)
    return tile.make_pointer(tile["thread_scratch"], element_type, rank * 16 + offset)


@inline
def get_ranked_value(tile: Tile, rank: Vector, count: Vector) -> Vector:
    value = tile.builder.load(_get_rank_pointer(tile, rank, tile.compute_type))
    return broadcast_to_rows(tile, where(rank < count, Vector(tile.builder, value), -inf))


@inline
def get_ranked_class(tile: Tile, rank: Vector, count: Vector) -> Vector:
    value = Vector(tile.builder, tile.builder.load(_get_rank_pointer(tile, rank, tile.index_type)))
    return where(rank < count, value, make_row_index(tile, tile["class_count"]))


@inline
def _shift_ranks(tile: Tile, start: Vector, end: Vector) -> None:
    """Moves the entries from `start` to `end` down by one rank."""
    destination, source = (
        _get_rank_pointer(tile, r, tile.compute_type) for r in (start + 1, start)
    )
    cgutils.raw_memmove(tile.builder, destination, source, (end - start).value, 16)


@inline
def _set_rank(tile: Tile, rank: Vector, value: Vector, index: Vector) -> None:
    for field in value, index:
        pointer = _get_rank_pointer(tile, rank, field.element_type)
        tile.builder.store(field.select_lanes([0]).value, pointer)
