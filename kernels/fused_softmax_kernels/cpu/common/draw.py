"""Samples one of the classes that a threshold keeps, by inverting their CDF in class order."""

import operator

from llvmlite import ir

from ..plan import MAX_ROW_BUFFER_BYTES
from .candidates import get_listed_step, list_steps
from .filters import compute_weights, sum_listed_weights
from .tiles import (
    Tile,
    count_steps,
    get_class_indices,
    make_row_accumulator,
    make_row_index,
    reduce_row_max,
    reduce_row_total,
    sum_lanes,
)
from .vector import (
    F64,
    I32,
    Vector,
    force_inline,
    inline,
    is_any_true,
    make_vector_type,
    maximum,
    select_unlikely,
    where,
)

_MAX_CHUNK_COUNT = 64


@force_inline
def sample_index(
    tile: Tile, uniform: Vector, threshold: Vector, max_logit: Vector, scale: Vector
) -> tuple[Vector, Vector]:
    """Returns each row's class, and its kept mass in float64.

    The class is the last with a positive weight whose preceding mass is at most `uniform` times the
    kept mass. Such a class exists however the sums are rounded. One pass stores the mass that
    precedes each chunk of the listed steps, so that only one chunk per row is read again.
    """
    length = list_steps(tile, count_steps(tile), threshold, scale)
    chunk_size = length // _MAX_CHUNK_COUNT + 1
    chunk_count = (length + chunk_size - 1) // chunk_size
    local_mass = make_row_accumulator(tile)
    for chunk in range(chunk_count):
        _store_prefix(tile, chunk, local_mass)
        start, end = chunk * chunk_size, min((chunk + 1) * chunk_size, length)
        local_mass += sum_lanes(sum_listed_weights(tile, start, end, threshold, max_logit, scale))
    kept_mass = reduce_row_total(tile, local_mass)
    target_mass = uniform * kept_mass - _sum_preceding_threads(tile, local_mass)

    index, next_prefix = make_row_index(tile, -1), local_mass
    for chunk in range(chunk_count - 1, -1, -1):
        prefix = _load_prefix(tile, chunk)
        has_target = (index < 0) & (prefix <= target_mass) & (prefix < next_prefix)
        next_prefix = prefix
        if is_any_true(has_target):
            for position in range(chunk * chunk_size, min((chunk + 1) * chunk_size, length)):
                step = get_listed_step(tile, position)
                weights = compute_weights(tile, step, threshold, max_logit, scale)
                is_reached = (weights > 0) & (prefix + _scan_lanes(tile, weights) <= target_mass)
                index = maximum(index, _find_last_class(tile, step, is_reached))
                prefix += sum_lanes(weights)
    return reduce_row_max(tile, index), kept_mass


def _get_prefix_pointer(tile: Tile, chunk: Vector) -> ir.Value:
    offset = chunk * (8 * tile.height) + MAX_ROW_BUFFER_BYTES
    return tile.make_pointer(tile["thread_scratch"], make_vector_type(F64, tile.height), offset)


@inline
def _store_prefix(tile: Tile, chunk: Vector, mass: Vector) -> None:
    tile.builder.store(mass.value, _get_prefix_pointer(tile, chunk), align=1)


@inline
def _load_prefix(tile: Tile, chunk: Vector) -> Vector:
    value = tile.builder.load(_get_prefix_pointer(tile, chunk), align=1)
    return Vector(tile.builder, value, (tile.height, 1))


@inline
def _scan_lanes(tile: Tile, lanes: Vector) -> Vector:
    """Returns the exclusive prefix sums along each row of a step."""
    column = tile.make_range((1, tile.width), I32)

    def shift_right(values: Vector, distance: int) -> Vector:
        sources = (max(lane - distance, 0) for lane in range(values.lane_count))
        return where(column < distance, 0, values.select_lanes(sources, values.shape))

    sums, distance = shift_right(lanes, 1), 1
    while distance < tile.width - 1:
        sums, distance = sums + shift_right(sums, distance), 2 * distance
    return sums


@inline
def _find_last_class(tile: Tile, step: Vector, condition: Vector) -> Vector:
    """Returns each row's last class in `step` where `condition` is true, or -1."""
    return where(condition, get_class_indices(tile, step), -1).fold_classes(maximum)


@inline
def _sum_preceding_threads(tile: Tile, local_value: Vector) -> Vector:
    """Returns the sum of `local_value` over the row's threads that have lower classes."""
    first_thread = tile["first_row_thread"]
    preceding_count = tile["thread_index"] - first_thread
    total = select_unlikely(
        local_value,
        tile["is_split"] != 0,
        lambda: tile.all_reduce(local_value, operator.add, first_thread, preceding_count),
    )
    return where(preceding_count > 0, total, 0)
