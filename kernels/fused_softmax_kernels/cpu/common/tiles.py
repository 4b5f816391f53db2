"""Iterates over one thread's part of a job, and reduces over classes and threads.

A kernel calls `begin_tiles`, then `advance_tile` for each tile of rows, and covers a tile's classes
in `count_steps` steps. The last step, and the last tile of an axis, are shifted back to end at the
boundary, and so overlap their predecessor. No load needs a mask, and sums exclude the repeated
lanes with `zero_overlap`.

With too few tiles to occupy the threads, several threads split a tile's classes. The `reduce_`
functions then combine their results, so a kernel's code is the same in both cases.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import register_model

from ...signatures import Scalars
from ..plan import CACHE_LINE_BYTES, MIN_SPLIT_ELEMENTS, SCRATCH_BYTES, KernelConfig
from .vector import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Combine,
    ValueModel,
    Vector,
    inline,
    is_any_true,
    make_vector_type,
    maximum,
    minimum,
    select_unlikely,
    where,
)

POINTER = ir.IntType(8).as_pointer()
MAX_PIPELINE_STAGES = 3
_CURSOR_FIELDS = (
    *("job", "thread_index", "thread_count", "slot_offset", "thread_scratch"),
    *("remaining_tiles", "outer_index", "next_tile", "inner_tile_count"),
    *("first_row_thread", "threads_per_row", "class_start", "class_end", "skew"),
)


class TileType(types.Type):
    """A pointer to a job record, in a kernel compiled for `config`. For `lag`, see `pipeline`."""

    llvm = POINTER

    def __init__(self, config: KernelConfig, lag: int = 0) -> None:
        self.config, self.lag = config, lag
        super().__init__("Tile_" + hashlib.sha256(repr((config, lag)).encode()).hexdigest()[:20])

    def wrap_value(self, builder: ir.IRBuilder, value: ir.Value) -> Tile:
        return Tile(builder, value, self)


register_model(TileType)(ValueModel)


class Tile:
    """Accesses a job record's fields by name, and after `begin_tiles` a thread's cursor too."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, numba_type: TileType) -> None:
        self.builder, self.value, self.numba_type = builder, value, numba_type
        self.config = config = numba_type.config
        self.operands = {access.name: access for access in config.operands}
        self.job_fields = config.list_job_fields()
        self.position_fields = ["is_active", "row", *(f"{name}.base" for name in self.operands)]
        lags = range(1, MAX_PIPELINE_STAGES)
        stage_fields = (f"{name}-{lag}" for lag in lags for name in self.position_fields)
        self.fields = [*self.job_fields, *_CURSOR_FIELDS, *self.position_fields, *stage_fields]
        self.shape = self.height, self.width = config.tile_shape
        self.compute_type, self.itemsize = (F64, 8) if config.use_float64 else (F32, 4)
        self.index_type = I64 if config.use_int64_indices else I32
        self.is_skewed = bool(config.nontemporal_output) and self.height == 1  # see `align_steps`

    def has_operand(self, name: str) -> bool:
        """Whether an operand is present. Raises if the kernel does not declare it."""
        if name not in self.config.kernel.operands:
            raise KeyError(f"{self.config.kernel.name} has no operand {name!r}")
        return name in self.operands

    def _get_field_pointer(self, name: str, element_type: ir.Type = I64) -> ir.Value:
        if self.numba_type.lag and name in self.position_fields:
            name = f"{name}-{self.numba_type.lag}"
        pointer = self.builder.gep(self.value, [I64(8 * self.fields.index(name))])
        return self.builder.bitcast(pointer, element_type.as_pointer())

    def __getitem__(self, name: str) -> Vector:
        is_float = Scalars.__annotations__.get(name) is float
        pointer = self._get_field_pointer(name, F64 if is_float else I64)
        field = Vector(self.builder, self.builder.load(pointer))
        return field.to(self.compute_type) if is_float else field

    def __setitem__(self, name: str, value: Vector | int) -> None:
        raw = value.value if isinstance(value, Vector) else I64(value)
        self.builder.store(raw, self._get_field_pointer(name))

    def make_constant(self, value: float, element_type: ir.Type = I64) -> Vector:
        return Vector(self.builder, element_type(value))

    def make_range(self, shape: tuple[int, int], element_type: ir.Type) -> Vector:
        """Returns 0, 1, 2, ... as a row or a column."""
        lane_count = shape[0] * shape[1]
        values = list(range(lane_count)) if lane_count > 1 else 0
        return Vector(self.builder, make_vector_type(element_type, lane_count)(values), shape)

    def make_pointer(self, address: Vector, pointee: ir.Type, offset: Vector | int = 0) -> ir.Value:
        base = self.builder.inttoptr(address.value, POINTER)
        pointer = self.builder.gep(base, [(self.make_constant(0) + offset).value])
        return self.builder.bitcast(pointer, pointee.as_pointer())

    def call_openmp(self, function: str, result_type: ir.Type) -> ir.Value:
        """Calls the function whose address is in the job field `function`."""
        pointer = self.make_pointer(self[function], ir.FunctionType(result_type, []))
        return self.builder.call(pointer, [])

    def get_first_class(self, step: Vector) -> Vector:
        if self.config.is_single_step:
            return self.make_constant(0)
        first_class = self["class_start"] + step * self.width
        if self.is_skewed:
            first_class = maximum(first_class - self["skew"], self["class_start"])
        return minimum(first_class, self["class_end"] - self.width)

    def count_overlap(self, step: Vector) -> Vector:
        """Returns the number of classes that `step` shares with the previous step."""
        if self.is_skewed:
            previous_end = self.get_first_class(step - 1) + self.width
            return where(step == 0, 0, previous_end - self.get_first_class(step))
        return self["class_start"] + step * self.width - self.get_first_class(step)

    def all_reduce(
        self, local_value: Vector, combine: Combine, first_thread: Vector, thread_count: Vector
    ) -> Vector:
        """Combines `local_value` over consecutive threads, in order. All threads must call it."""
        builder, buffer_bytes = self.builder, self.config.reduction_buffer_bytes
        # Successive calls alternate between two slots, so that one barrier per call is enough.
        self["slot_offset"] = buffer_bytes // 2 - self["slot_offset"]
        slots = self["job"] + 8 * len(self.job_fields) + self["slot_offset"]

        def get_slot(thread_index: Vector) -> ir.Value:
            return self.make_pointer(slots, local_value.value.type, thread_index * buffer_bytes)

        builder.store(local_value.value, get_slot(self["thread_index"]), align=1)
        self.call_openmp("omp_barrier", ir.VoidType())
        result = cgutils.alloca_once_value(builder, builder.load(get_slot(first_thread), align=1))
        with cgutils.for_range(builder, thread_count.value, start=I64(1)) as loop:
            other = builder.load(get_slot(first_thread + Vector(builder, loop.index)), align=1)
            operands = map(local_value.with_value, (builder.load(result), other))
            builder.store(combine(*operands).value, result)
        return local_value.with_value(builder.load(result))

    def reduce_rows(self, lanes: Vector, combine: Combine) -> Vector:
        """Returns one value per row, combined over lanes and over the row's threads."""
        local_value = lanes.fold_classes(combine)
        if self.config.is_single_step:
            return local_value
        first_thread, thread_count = self["first_row_thread"], self["threads_per_row"]
        return select_unlikely(
            local_value,
            self["is_split"] != 0,
            lambda: self.all_reduce(local_value, combine, first_thread, thread_count),
        )

    def reduce_team(self, local_value: Vector, combine: Combine, condition: Vector) -> Vector:
        """Combines `local_value` over all threads if `condition` is true, and else returns it."""
        first_thread, thread_count = self.make_constant(0), self["thread_count"]
        return select_unlikely(
            local_value,
            condition,
            lambda: self.all_reduce(local_value, combine, first_thread, thread_count),
        )


@inline
def begin_tiles(job: Tile) -> Tile:
    """Returns this thread's cursor. It is on the stack, so LLVM keeps its fields in registers."""
    builder = job.builder
    stack = cgutils.alloca_once(builder, ir.ArrayType(I64, len(job.fields)))
    tile = Tile(builder, builder.bitcast(stack, POINTER), job.numba_type)
    for name in job.job_fields:
        builder.store(builder.load(job._get_field_pointer(name)), tile._get_field_pointer(name))
    tile["job"], tile["slot_offset"] = Vector(builder, builder.ptrtoint(job.value, I64)), 0

    def query_openmp(function: str, serial_result: int) -> Vector:
        return select_unlikely(
            tile.make_constant(serial_result),
            tile["omp_barrier"] != 0,
            lambda: Vector(builder, tile.call_openmp(function, I32)).to(I64),
        )

    tile["thread_index"] = query_openmp("omp_get_thread_num", 0)
    tile["thread_count"] = query_openmp("omp_get_num_threads", 1)
    _partition_job(tile)

    if tile.config.has_row_buffer and tile.config.is_single_step:
        length = tile.config.kernel.reused_exp_count * tile.height * tile.width
        buffer = cgutils.alloca_once(builder, ir.ArrayType(tile.compute_type, length))
        tile["thread_scratch"] = Vector(builder, builder.ptrtoint(buffer, I64))
    elif tile.config.needs_scratch:
        tile["thread_scratch"] = tile["scratch"] + tile["thread_index"] * SCRATCH_BYTES
    return tile


def _partition_job(tile: Tile) -> None:
    """Sets this thread's range of tiles and range of classes."""
    thread, thread_count = tile["thread_index"], tile["thread_count"]
    class_count = tile["class_count"]
    inner_tile_count = (tile["inner_size"] + (tile.height - 1)) // tile.height
    tile_count = inner_tile_count * tile["outer_size"]
    can_split = class_count >= thread_count * tile.width
    # With fewer tiles than threads, a group of threads splits each tile.
    is_group_split = (tile_count < thread_count) & (tile["is_split"] != 0) & can_split
    # All threads split every tile if whole tiles would be unbalanced or would share cache lines.
    is_team_split = (
        (tile_count >= thread_count)
        & (tile_count < 4 * thread_count)
        & ((tile_count % thread_count != 0) | (tile.width == 1))
        & (class_count * (2 * tile.height) >= thread_count * MIN_SPLIT_ELEMENTS)
        & (thread_count > 1)
        & can_split
    )
    is_split = is_group_split | is_team_split
    start = where(is_team_split, 0, thread * tile_count // thread_count)
    owned_count = where(is_group_split, 1, (thread + 1) * tile_count // thread_count - start)
    tile["is_split"], tile["inner_tile_count"], tile["row"] = is_split.to(I64), inner_tile_count, -1
    tile["remaining_tiles"] = where(is_team_split, tile_count, owned_count)
    tile["outer_index"], tile["next_tile"] = start // inner_tile_count, start % inner_tile_count

    group_count = where(is_group_split, tile_count, 1)
    first_thread = where(is_split, (start * thread_count + group_count - 1) // group_count, thread)
    end_thread = ((start + 1) * thread_count + group_count - 1) // group_count
    threads_per_row = where(is_split, end_thread - first_thread, 1)
    split_index, full_step_count = thread - first_thread, class_count // tile.width
    tile["first_row_thread"], tile["threads_per_row"] = first_thread, threads_per_row
    tile["class_start"] = split_index * full_step_count // threads_per_row * tile.width
    class_end = (split_index + 1) * full_step_count // threads_per_row * tile.width
    tile["class_end"] = where(split_index + 1 == threads_per_row, class_count, class_end)


@inline
def advance_tile(tile: Tile) -> ir.Value:
    """Moves to the next tile of rows, and returns whether there is one."""
    wraps = tile["next_tile"] == tile["inner_tile_count"]
    with tile.builder.if_then((wraps | (tile["row"] < 0)).value, likely=False):
        tile["outer_index"] = outer = tile["outer_index"] + wraps
        tile["next_tile"] = where(wraps, 0, tile["next_tile"])
        indices = {}
        for axis in range(tile.config.outer_axis_count - 1, 0, -1):
            outer, indices[axis] = outer // tile[f"size{axis}"], outer % tile[f"size{axis}"]
        indices[0] = outer
        for name, access in tile.operands.items():
            offset = sum(index * tile[f"{name}.{axis}"] for axis, index in indices.items())
            tile[f"{name}.base"] = tile[name] + offset * access.dtype.itemsize
    tile["row"] = minimum(tile["next_tile"] * tile.height, tile["inner_size"] - tile.height)
    tile["next_tile"] += 1
    tile["remaining_tiles"] -= 1
    if tile.config.nontemporal_output:
        tile["skew"] = 0
        with tile.builder.if_then((tile["remaining_tiles"] < 0).value, likely=False):
            tile.builder.fence("seq_cst")  # makes nontemporal stores visible to other threads
    return (tile["remaining_tiles"] >= 0).value


@inline
def align_steps(tile: Tile) -> None:
    """Shifts the steps after the first back, to align them to a nontemporal output's cache lines.

    No sum may follow: its order, and so its rounding, would depend on the row's address.
    """
    if tile.is_skewed:
        name = tile.config.nontemporal_output
        itemsize = tile.operands[name].dtype.itemsize
        row_start = tile[f"{name}.base"] // itemsize + tile["row"] * tile[f"{name}.row"]
        tile["skew"] = (row_start + tile["class_start"]) % (CACHE_LINE_BYTES // itemsize)


@inline
def count_steps(tile: Tile) -> ir.Value:
    if tile.config.is_single_step:
        return I64(1)
    length = tile["class_end"] - tile["class_start"] + (tile["skew"] if tile.is_skewed else 0)
    return ((length + (tile.width - 1)) // tile.width).value


@inline
def count_steps_if(tile: Tile, condition: Vector) -> ir.Value:
    """Returns 0 if `condition` is false for all rows of the tile."""
    return tile.builder.select(is_any_true(condition), count_steps(tile), I64(0))


@inline
def get_tile_width(tile: Tile) -> ir.Value:
    return I64(tile.width)


@inline
def has_operand(tile: Tile, name: str) -> ir.Value:
    """Returns a constant, so LLVM eliminates the branch that is not taken."""
    return BOOL(tile.has_operand(name))


@inline
def has_flag(tile: Tile, name: str) -> ir.Value:
    """Returns the field `name` of the `CompileFlags`, as a constant."""
    return BOOL(getattr(tile.config.flags, name))


@inline
def get_job_field(tile: Tile, name: str) -> Vector:
    return tile[name]


@inline
def fill_tile(tile: Tile, value: Vector) -> Vector:
    return value.to(tile.compute_type).broadcast_to(tile.shape)


@inline
def broadcast_to_rows(tile: Tile, value: Vector) -> Vector:
    return value.to(tile.compute_type).broadcast_to((tile.height, 1))


@inline
def make_accumulator(tile: Tile) -> Vector:
    element_type = F64 if tile.config.use_float64_sums else tile.compute_type
    return tile.make_constant(0, element_type).broadcast_to(tile.shape)


@inline
def get_class_indices(tile: Tile, step: Vector) -> Vector:
    first_class = tile.get_first_class(step).to(tile.index_type)
    return first_class + tile.make_range((1, tile.width), tile.index_type)


@inline
def to_index_dtype(tile: Tile, value: Vector) -> Vector:
    return value.to(tile.index_type)


@inline
def to_compute_dtype(tile: Tile, value: Vector) -> Vector:
    return value.to(tile.compute_type)


@inline
def make_row_index(tile: Tile, value: Vector) -> Vector:
    return value.to(tile.index_type).broadcast_to((tile.height, 1))


@inline
def make_sentinel_indices(tile: Tile) -> Vector:
    """Returns `class_count` in every lane: an index that is greater than any class's."""
    return tile["class_count"].to(tile.index_type).broadcast_to(tile.shape)


def replace_overlap(
    tile: Tile, step: Vector, value: Vector, make_replacement: Callable[[], Any]
) -> Vector:
    """Returns `value`, with `make_replacement()` in the lanes that overlap the previous step."""
    value = value.broadcast_to(tile.shape)
    if tile.config.is_single_step or tile.width == 1:
        return value
    overlap = tile.count_overlap(step)

    def blend_lanes() -> Vector:
        is_repeated = tile.make_range((1, tile.width), I32) < overlap.to(I32)
        return where(is_repeated, make_replacement(), value)

    return select_unlikely(value, overlap > 0, blend_lanes)


@inline
def zero_overlap(tile: Tile, step: Vector, value: Vector) -> Vector:
    return replace_overlap(tile, step, value, lambda: 0)


def fold_registers(lanes: Vector, combine: Combine) -> Vector:
    """Combines the four registers of a one-row tile, so that an accumulator needs only one."""
    return lanes.fold_to_width(lanes.lane_count // 4, combine) if lanes.shape[0] == 1 else lanes


@inline
def fold_register_max(lanes: Vector) -> Vector:
    return fold_registers(lanes, maximum)


@inline
def fold_register_min(lanes: Vector) -> Vector:
    return fold_registers(lanes, minimum)


@inline
def fold_register_sum(lanes: Vector) -> Vector:
    return fold_registers(lanes, operator.add)


@inline
def sum_lanes(lanes: Vector) -> Vector:
    """Returns one sum per row, over this thread's lanes only."""
    return lanes.fold_classes(operator.add)


@inline
def is_row_split(tile: Tile) -> ir.Value:
    """If so, all threads must make the same sequence of calls of the `reduce_` functions."""
    return (tile["is_split"] != 0).value


@inline
def reduce_any(tile: Tile, condition: Vector) -> ir.Value:
    """Whether `condition` is true for any row. If rows are split, all threads get one result."""
    local_value = Vector(tile.builder, is_any_true(condition)).to(I64)
    return (tile.reduce_team(local_value, operator.or_, tile["is_split"] != 0) != 0).value


@inline
def reduce_row_max(tile: Tile, lanes: Vector) -> Vector:
    return tile.reduce_rows(lanes, maximum)


@inline
def reduce_row_min(tile: Tile, lanes: Vector) -> Vector:
    return tile.reduce_rows(lanes, minimum)


@inline
def reduce_row_total(tile: Tile, lanes: Vector) -> Vector:
    """Returns each row's sum in the element type of `lanes`."""
    return tile.reduce_rows(lanes, operator.add)


@inline
def reduce_row_sum(tile: Tile, lanes: Vector) -> Vector:
    return reduce_row_total(tile, lanes).to(tile.compute_type)


@inline
def reduce_sum_exp_m1(tile: Tile, sum_exp: Vector, sum_below_max: Vector) -> Vector:
    """Returns `sum_exp - 1`, given each lane's sum of the terms below the row's maximum.

    If `sum_exp < 2`, the maximum is unique. Sum the other terms directly: subtraction would cancel.
    """
    return where(sum_exp < 2, reduce_row_sum(tile, sum_below_max), sum_exp - 1)


@inline
def make_row_accumulator(tile: Tile) -> Vector:
    """Returns one float64 zero per row."""
    return tile.make_constant(0, F64).broadcast_to((tile.height, 1))


@inline
def zero_duplicate_rows(tile: Tile, value: Vector) -> Vector:
    """Returns the per-row `value`, with 0 for the rows that another tile or thread adds."""
    overlap = ((tile["next_tile"] - 1) * tile.height - tile["row"]).to(I32)
    is_owned = (tile.make_range((tile.height, 1), I32) >= overlap) & (tile["class_start"] == 0)
    return where(is_owned, value, 0)


@inline
def sum_across_threads(tile: Tile, row_sums: Vector) -> Vector:
    local_value = row_sums.fold_rows(operator.add)
    return tile.reduce_team(local_value, operator.add, tile["thread_count"] > 1)


@inline
def report_fault_if(tile: Tile, condition: Vector) -> None:
    """Sets the field "fault" of the shared job record, which the launcher reads."""
    with tile.builder.if_then(is_any_true(condition), likely=False):
        tile.builder.store(I64(1), tile.make_pointer(tile["job"], I64))
