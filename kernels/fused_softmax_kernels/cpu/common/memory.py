"""Loads and stores tiles, with the widest accesses that each operand's strides allow.

An absent operand loads as zeros and ignores stores. LLVM then eliminates the arithmetic that only
that operand needed, so a disabled option has no run-time cost.
"""

import itertools
from collections.abc import Iterator

import torch
from llvmlite import ir
from numba.core import cgutils

from ..plan import CACHE_LINE_BYTES
from .system import HAS_BFLOAT16_CONVERSION, HAS_FLOAT16_CONVERSION
from .tiles import POINTER, Tile, replace_overlap
from .vector import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Shape,
    Vector,
    concatenate,
    inline,
    make_vector_type,
    where,
)


class _BFloat(ir.Type):
    """LLVM's `bfloat` type, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"


_HALF = ir.HalfType() if HAS_FLOAT16_CONVERSION else I16
_STORAGE_TYPES = {torch.float16: _HALF, torch.float32: F32, torch.float64: F64}


def _get_storage_type(dtype: torch.dtype) -> ir.Type:
    return _STORAGE_TYPES.get(dtype) or ir.IntType(8 * dtype.itemsize)


def _from_float16_bits(raw: Vector) -> Vector:
    """For CPUs without this conversion, where LLVM would call a library that may not be loaded."""
    bits = raw.to(I32, signed=False)
    shifted = (bits & 0x7FFF) << 13
    magnitude = (shifted.bitcast(F32) * 2.0**112).bitcast(I32)
    magnitude = where((bits & 0x7C00) == 0x7C00, shifted | 0x7F800000, magnitude)
    return (magnitude | ((bits >> 15) << 31)).bitcast(F32)


def _to_float16_bits(value: Vector) -> Vector:
    magnitude = value.abs()
    bits = magnitude.bitcast(I32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (magnitude + 0.5).bitcast(I32) - (126 << 23)  # the addition does the rounding
    half = where(magnitude < 2.0**-14, subnormal, where(magnitude < 2.0**16, normal, 0x7C00))
    sign = (value.bitcast(I32) >> 31) << 15
    return (where(magnitude != magnitude, 0x7E00, half) | sign).to(I16)


def _upcast_value(tile: Tile, raw: Vector, dtype: torch.dtype) -> Vector:
    if dtype == torch.bfloat16:
        raw = (raw.to(I32, signed=False) << 16).bitcast(F32)
    if dtype == torch.float16 and not HAS_FLOAT16_CONVERSION:
        raw = _from_float16_bits(raw)
    if dtype == torch.bool:
        return raw.to(I32, signed=False) != 0
    return raw.to(tile.compute_type) if raw.is_float else raw.to(I64, signed=dtype.is_signed)


def to_bfloat16_bits(value: Vector) -> Vector:
    """With `HAS_BFLOAT16_CONVERSION`, this flushes a subnormal float32 to 0."""
    if HAS_BFLOAT16_CONVERSION and value.element_type == F32:
        result_type = make_vector_type(_BFloat(), value.lane_count)
        return value.with_value(value.builder.fptrunc(value.value, result_type)).bitcast(I16)
    bits = value.to(F32).bitcast(I32)
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return (where(value != value, bits, nearest_even) >> 16).to(I16)


def _downcast_value(value: Vector, dtype: torch.dtype) -> Vector:
    if dtype == torch.bfloat16:
        return value if value.element_type == I16 else to_bfloat16_bits(value)
    if dtype == torch.float16:
        value = value.to(F32)
        return value.to(_HALF) if HAS_FLOAT16_CONVERSION else _to_float16_bits(value)
    return value.to(_get_storage_type(dtype))


def _get_stride(tile: Tile, field: str, static_stride: int | None) -> Vector:
    return tile[field] if static_stride is None else tile.make_constant(static_stride)


def _get_pointer(
    tile: Tile, name: str, row: Vector | int, column: Vector, lane_count: int = 1
) -> ir.Value:
    access = tile.operands[name]
    # For tiles of one row the config omits the row stride, so that one kernel handles all.
    row_stride = _get_stride(tile, f"{name}.row", access.row_stride if tile.height > 1 else None)
    class_stride = _get_stride(tile, f"{name}.class", access.class_stride)
    offset = ((tile["row"] + row) * row_stride + column * class_stride) * access.dtype.itemsize
    pointee = make_vector_type(_get_storage_type(access.dtype), lane_count)
    return tile.make_pointer(tile[f"{name}.base"], pointee, offset)


def _get_extent(tile: Tile, name: str) -> Shape:
    """Returns the tile's shape, with size 1 on each axis along which the operand is broadcast."""
    access = tile.operands[name]
    return (
        1 if access.row_stride == 0 else tile.height,
        1 if access.class_stride == 0 else tile.width,
    )


def _is_column_major(tile: Tile, name: str) -> bool:
    """Whether a tile's rows, not its classes, are adjacent in the operand's memory."""
    access, (_, class_count) = tile.operands[name], _get_extent(tile, name)
    is_row_major = access.is_packed or (access.class_stride == 1 and class_count > 1)
    return access.row_stride == 1 and not is_row_major


def _iterate_runs(tile: Tile, name: str, step: Vector) -> Iterator[tuple[ir.Value, int]]:
    """Yields the pointer and lane count of each contiguous run in the operand's extent."""
    access, (row_count, class_count) = tile.operands[name], _get_extent(tile, name)
    if access.is_packed:
        height, width = row_count, class_count
    elif _is_column_major(tile, name):
        height, width = row_count, 1
    else:
        height, width = 1, class_count if access.class_stride == 1 else 1
    for row, column in itertools.product(range(0, row_count, height), range(0, class_count, width)):
        first_class = tile.get_first_class(step) + column
        yield _get_pointer(tile, name, row, first_class, height * width), height * width


def _load_lanes(tile: Tile, pointer: ir.Value, lane_count: int = 1) -> Vector:
    return Vector(tile.builder, tile.builder.load(pointer, align=1), (1, lane_count))


@inline
def load_tile(tile: Tile, name: str, index: Vector) -> Vector:
    """Loads step `index` if that is a Numba integer, or one class per row if it is a vector."""
    if not tile.has_operand(name):
        return tile.make_constant(0, I64 if name == "labels.target" else tile.compute_type)
    if index.is_weak:
        height, width = _get_extent(tile, name)
        runs = [_load_lanes(tile, pointer, n) for pointer, n in _iterate_runs(tile, name, index)]
        if _is_column_major(tile, name):
            raw = concatenate(runs, (width, height)).transpose()
        else:
            raw = concatenate(runs, (height, width))
    else:
        index = index.broadcast_to((tile.height, 1))
        classes = (index.select_lanes([row]) for row in range(tile.height))
        pointers = (_get_pointer(tile, name, row, column) for row, column in enumerate(classes))
        raw = concatenate([_load_lanes(tile, pointer) for pointer in pointers], index.shape)
    return _upcast_value(tile, raw, tile.operands[name].dtype)


@inline
def store_tile(tile: Tile, name: str, step: Vector, value: Vector) -> None:
    if tile.has_operand(name):
        raw = _downcast_value(value, tile.operands[name].dtype)
        raw = raw.broadcast_to(_get_extent(tile, name))
        raw = raw.transpose() if _is_column_major(tile, name) else raw
        for i, (pointer, length) in enumerate(_iterate_runs(tile, name, step)):
            run = raw.select_lanes(range(i * length, (i + 1) * length), (1, length))
            if name == tile.config.nontemporal_output:
                _store_nontemporal(run, pointer)
            else:
                tile.builder.store(run.value, pointer, align=1)


def _store_nontemporal(run: Vector, pointer: ir.Value) -> None:
    """Falls back to an ordinary store unless `pointer` is aligned to a cache line."""
    builder = run.builder
    is_aligned = Vector(builder, builder.ptrtoint(pointer, I64)) % CACHE_LINE_BYTES == 0
    with builder.if_else(is_aligned.value, likely=True) as (aligned, otherwise):
        with aligned:
            stored = builder.store(run.value, pointer, align=CACHE_LINE_BYTES)
            stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        with otherwise:
            builder.store(run.value, pointer, align=1)


@inline
def overwrite_tile(tile: Tile, name: str, step: Vector, value: Vector) -> None:
    """`store_tile` for an output that may also be read: preserves the overlapping lanes."""
    if tile.config.reads_output:
        value = replace_overlap(tile, step, value, lambda: load_tile(tile, name, step))
    store_tile(tile, name, step, value)


def _make_zero_step(tile: Tile) -> Vector:
    return Vector(tile.builder, I64(0), is_weak=True)


@inline
def load_row(tile: Tile, name: str) -> Vector:
    return load_tile(tile, name, _make_zero_step(tile)).broadcast_to((tile.height, 1))


@inline
def load_setting(tile: Tile, name: str) -> Vector:
    """Returns the per-row operand `name`, or else the field of `Scalars` with the same name."""
    if tile.has_operand(name):
        return load_row(tile, name)
    return tile[name.partition(".")[2]].broadcast_to((tile.height, 1))


@inline
def store_row(tile: Tile, name: str, value: Vector) -> None:
    store_tile(tile, name, _make_zero_step(tile), value)


@inline
def store_top_k(tile: Tile, name: str, k_index: Vector, value: Vector) -> None:
    """Stores one value per row at `k_index`. Of the threads that split a row, the first writes."""
    raw = _downcast_value(value, tile.operands[name].dtype).broadcast_to((tile.height, 1))
    with tile.builder.if_then((tile["class_start"] == 0).value):
        for row in range(tile.height):
            pointer = _get_pointer(tile, name, row, k_index)
            tile.builder.store(raw.select_lanes([row]).value, pointer, align=1)


@inline
def store_scalar(tile: Tile, name: str, value: Vector) -> None:
    if tile.has_operand(name):
        raw = _downcast_value(value, tile.operands[name].dtype)
        tile.builder.store(raw.value, tile.make_pointer(tile[name], raw.element_type))


def round_to_dtype(tile: Tile, value: Vector, dtype: torch.dtype) -> Vector:
    return _upcast_value(tile, _downcast_value(value, dtype), dtype)


def _get_row_buffer_pointer(tile: Tile, step: Vector) -> ir.Value:
    lane_count = tile.height * tile.width
    offset = step * lane_count
    if tile.is_skewed:
        offset = tile.get_first_class(step) - tile["class_start"]
    pointee = make_vector_type(tile.compute_type, lane_count)
    return tile.make_pointer(tile["thread_scratch"], pointee, offset * tile.itemsize)


@inline
def store_row_buffer(tile: Tile, step: Vector, value: Vector) -> None:
    """Saves a step's values for a later pass, if the config has a row buffer."""
    if tile.config.has_row_buffer and tile.config.is_buffer_in_output:
        store_tile(tile, "out.y", step, value)
    elif tile.config.has_row_buffer:
        pointer = _get_row_buffer_pointer(tile, step)
        tile.builder.store(value.broadcast_to(tile.shape).value, pointer, align=1)


@inline
def load_row_buffer(tile: Tile, step: Vector) -> Vector:
    if tile.config.is_buffer_in_output:
        return load_tile(tile, "out.y", step)
    pointer = _get_row_buffer_pointer(tile, step)
    return Vector(tile.builder, tile.builder.load(pointer, align=1), tile.shape)


@inline
def prefetch_tile(tile: Tile, name: str, step: Vector, tiles_ahead: Vector) -> None:
    """Prefetches a step of a later tile, to overlap memory traffic with a compute-bound pass."""
    is_enabled = tile.config.use_prefetch and name != tile.config.nontemporal_output
    access = tile.operands[name] if tile.has_operand(name) and is_enabled else None
    if access is None or not (access.row_stride == 1 if tile.width == 1 else tile.width >= 8):
        return
    builder, function_type = tile.builder, ir.FunctionType(ir.VoidType(), [POINTER, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    row_count, lane_count = (1, tile.height) if tile.width == 1 else (tile.height, tile.width)
    for row in range(row_count):
        row_offset = tiles_ahead * tile.height + row
        start = _get_pointer(tile, name, row_offset, tile.get_first_class(step))
        for offset in range(0, lane_count * access.dtype.itemsize, CACHE_LINE_BYTES):
            pointer = builder.gep(builder.bitcast(start, POINTER), [I64(offset)])
            builder.call(function, [pointer, I32(0), I32(3), I32(1)])
