"""A thread's list of the steps that contain a candidate class, so that passes can skip the others.

The list is at the start of the thread's scratch memory. With `has_step_maxima`, the maximum of each
step follows it, and the list is built without reading the logits again.
"""

from math import inf

from llvmlite import ir

from ..plan import STEP_MAXIMA_OFFSET
from .logits import load_biased_logits
from .tiles import Tile, replace_overlap
from .vector import BOOL, I32, I64, Vector, force_inline, inline, is_any_true, maximum, where


@inline
def load_ranked(tile: Tile, step: Vector, scale: Vector) -> Vector:
    """Returns the values that rank a step's classes: the biased logits, with +inf for NaN."""
    u = load_biased_logits(tile, step, scale)
    return where(u < inf, u, inf)


@inline
def load_unique_ranked(tile: Tile, step: Vector, scale: Vector) -> Vector:
    """`load_ranked`, with -inf in the lanes that overlap the previous step."""
    return replace_overlap(tile, step, load_ranked(tile, step, scale), lambda: -inf)


@force_inline
def list_steps(tile: Tile, step_count: int, low: Vector, scale: Vector) -> int:
    """Lists the steps below `step_count` that may have a value `>= low`, and returns how many."""
    length = 0
    for step in range(step_count):
        length = append_step_if(tile, length, step, _may_have_candidate(tile, step, low, scale))
    return length


def _get_list_pointer(tile: Tile, position: Vector) -> ir.Value:
    return tile.make_pointer(tile["thread_scratch"], I32, position * 4)


@inline
def get_listed_step(tile: Tile, position: Vector) -> ir.Value:
    return tile.builder.zext(tile.builder.load(_get_list_pointer(tile, position)), I64)


@inline
def append_step_if(tile: Tile, length: Vector, step: Vector, is_candidate: Vector) -> ir.Value:
    """Returns the list's new length. Branchless, since `is_candidate` is unpredictable."""
    tile.builder.store(step.to(I32).value, _get_list_pointer(tile, length))
    return (length + Vector(tile.builder, is_any_true(is_candidate)).to(I64)).value


@inline
def has_step_maxima(tile: Tile) -> ir.Value:
    return BOOL(tile.config.has_step_maxima)


def _get_step_max_pointer(tile: Tile, step: Vector) -> ir.Value:
    offset = step * tile.itemsize + STEP_MAXIMA_OFFSET
    return tile.make_pointer(tile["thread_scratch"], tile.compute_type, offset)


@inline
def store_step_max(tile: Tile, step: Vector, values: Vector) -> None:
    if tile.config.has_step_maxima:
        tile.builder.store(values.fold_classes(maximum).value, _get_step_max_pointer(tile, step))


@inline
def load_step_max(tile: Tile, step: Vector) -> Vector:
    """Requires `has_step_maxima`."""
    return Vector(tile.builder, tile.builder.load(_get_step_max_pointer(tile, step)))


@inline
def has_narrow_rows(tile: Tile) -> ir.Value:
    """If so, nearly every step has a candidate in one of its rows, and a test is not worthwhile."""
    return BOOL(min(tile.shape) > 1)


@inline
def _may_have_candidate(tile: Tile, step: Vector, low: Vector, scale: Vector) -> Vector:
    if tile.config.has_step_maxima:
        return load_step_max(tile, step) >= low
    return Vector(tile.builder, has_narrow_rows(tile)) | ~(load_ranked(tile, step, scale) < low)
