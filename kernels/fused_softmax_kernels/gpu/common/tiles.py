"""A program's tile: its rows, spans of their classes, and reductions over those spans.

Values have four axes: `[vectors_per_thread, rows_per_program, threads_per_row, vector]`. Each
thread of a row loads `vectors_per_thread` vectors of adjacent classes. A tensor with one value per
row has size 1 on the other axes.

In a column-major layout, rows are adjacent in memory. The two middle axes are then swapped, and a
vector holds rows: `[vectors_per_thread, threads_per_row, rows_per_program / vector, vector]`.

A kernel receives the records of `signatures` with an `Operand` in place of each tensor. Triton
evaluates a parameter's annotation as kernel code, so unions and tuples are quoted there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


class Strides(NamedTuple):
    rows: tuple[tl.tensor, ...]  # one per row axis, innermost first
    classes: tl.tensor
    # How the body of a row is accessed. If both are False, one element at a time.
    aligned: tl.constexpr  # one vector at a time
    packed: tl.constexpr  # the whole tile as one contiguous range


class Operand(NamedTuple):
    pointer: tl.tensor
    strides: Strides


class Sizes(NamedTuple):
    row_count: tl.tensor
    axis_sizes: tuple[tl.tensor, ...]  # of the row axes, innermost first, without the outermost
    class_count: tl.tensor
    split_count: tl.tensor  # programs per row


class Tile(NamedTuple):
    coordinates: tuple[tl.tensor, ...]  # each row's index on each row axis
    valid: tl.tensor  # False for the rows that pad the last tile
    remaining_row_count: tl.tensor  # in this tile and all later ones
    row_count: tl.tensor
    class_count: tl.tensor
    prologue_size: tl.tensor  # classes before the aligned body
    body_size: tl.tensor


class Span(NamedTuple):
    """A subset of each row's classes.

    A row's aligned body is accessed in vectors. If rows are not aligned, a small second span, the
    peel, holds the classes before and after the body.
    """

    start: tuple[tl.tensor, ...]  # (prologue_size,) for vectors, else (): 3.6 cannot return None
    index: tl.tensor  # of each vector's first class, relative to `start`
    in_bounds: tl.tensor


@triton.jit
def expand_to_axis(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Reshapes 1-D `values` to four axes, of which all but `AXIS` have size 1."""
    if AXIS == 0:
        return values[:, None, None, None]
    elif AXIS == 1:
        return values[None, :, None, None]
    elif AXIS == 2:
        return values[None, None, :, None]
    else:
        return values[None, None, None, :]


@triton.jit
def get_row_in_tile(CONFIG: tl.constexpr) -> tl.tensor:
    """If a vector holds rows, returns the index of its first row."""
    vectors = tl.arange(0, CONFIG.rows_per_program // CONFIG.rows_per_vector)
    return expand_to_axis(vectors, 3 - CONFIG.thread_axis) * CONFIG.rows_per_vector


@triton.jit
def get_thread_in_row(CONFIG: tl.constexpr) -> tl.tensor:
    return expand_to_axis(tl.arange(0, CONFIG.threads_per_row), CONFIG.thread_axis)


@triton.jit
def compute_row_offset(strides: Strides, coordinates: "tuple[tl.tensor, ...]") -> tl.tensor:
    offset = coordinates[0].to(tl.int64) * strides.rows[0]
    for axis in tl.static_range(1, len(coordinates)):
        offset += coordinates[axis].to(tl.int64) * strides.rows[axis]
    return offset


@triton.jit
def _unravel_row(row: tl.tensor, axis_sizes: "tuple[tl.tensor, ...]") -> tuple[tl.tensor, ...]:
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(axis_sizes)):
        size = tl.cast(axis_sizes[axis], row.dtype)
        coordinates += (row % size,)
        row //= size
    return coordinates + (row,)  # noqa: RUF005 (Triton has no unpacking)


@triton.jit
def make_tile(primary_operand: Operand, sizes: Sizes, CONFIG: tl.constexpr) -> Tile:
    """Returns this program's rows. Their bodies start where `primary_operand` is aligned.

    If rows are divided into groups, a program has one row, and its per-row values are scalars.
    """
    dtype: tl.constexpr = tl.int64 if CONFIG.use_int64_indices else tl.int32
    row_count, class_count = tl.cast(sizes.row_count, dtype), tl.cast(sizes.class_count, dtype)
    first_row = tl.program_id(0).to(dtype) * CONFIG.rows_per_program
    row = first_row if CONFIG.group_size > 0 else first_row + get_row_in_tile(CONFIG)
    unsigned_row = row.to(tl.uint64 if CONFIG.use_int64_indices else tl.uint32)
    coordinates = _unravel_row(unsigned_row, sizes.axis_sizes)
    if CONFIG.has_peel:
        offset = compute_row_offset(primary_operand.strides, coordinates)
        prologue_size = (-offset & (CONFIG.classes_per_vector - 1)).to(dtype)
        body_size = (class_count - prologue_size) & -CONFIG.classes_per_vector
    else:
        prologue_size, body_size = class_count * 0, class_count
    valid = tl.full((), True, tl.int1) if CONFIG.group_size > 0 else row < row_count
    remaining_count = row_count - first_row
    return Tile(
        coordinates, valid, remaining_count, row_count, class_count, prologue_size, body_size
    )


@triton.jit
def make_body_span(tile: Tile, row_mask: tl.tensor, block: tl.tensor, CONFIG: tl.constexpr) -> Span:
    """Returns one block of the body, in the rows where `row_mask` is True."""
    step = expand_to_axis(tl.arange(0, CONFIG.padded_vector_count), 0)
    vector = step * CONFIG.threads_per_row + get_thread_in_row(CONFIG)
    index = block * CONFIG.block_size + vector * CONFIG.classes_per_vector
    # The compiler evaluates both comparisons of `step` for each register.
    in_body = (step < CONFIG.in_bounds_vector_count) | (index < tile.body_size)
    in_bounds = in_body & (step < CONFIG.vectors_per_thread)
    return Span((tile.prologue_size,), index, row_mask & in_bounds)


@triton.jit
def make_peel_span(tile: Tile, row_mask: tl.tensor, CONFIG: tl.constexpr) -> Span:
    """If a row is split, the span is empty in all of its programs but the first."""
    thread = get_thread_in_row(CONFIG)
    index = tl.where(thread < tile.prologue_size, thread, thread + tile.body_size)
    end = tl.where(tl.program_id(1) == 0, tile.class_count, 0)
    return Span((), index, row_mask & (index < end))


@triton.jit
def mask_rows(span: Span, row_mask: tl.tensor) -> Span:
    return Span(span.start, span.index, span.in_bounds & row_mask)


@triton.jit
def make_row_spans(tile: Tile, row_mask: tl.tensor, CONFIG: tl.constexpr) -> tuple[Span, ...]:
    """Returns spans that cover a row that fits in registers."""
    if CONFIG.has_peel:
        return make_body_span(tile, row_mask, 0, CONFIG), make_peel_span(tile, row_mask, CONFIG)
    else:
        return (make_body_span(tile, row_mask, 0, CONFIG),)


@triton.jit
def get_block_range(tile: Tile, sizes: Sizes, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the half-open range of the blocks that this program processes."""
    block_count = tl.cdiv(tile.class_count, CONFIG.block_size)
    blocks_per_program = tl.cdiv(block_count, tl.cast(sizes.split_count, block_count.dtype))
    first = tl.program_id(1) * blocks_per_program
    return first, tl.minimum(first + blocks_per_program, block_count)


@triton.jit
def get_class_index(span: Span, CONFIG: tl.constexpr) -> tl.tensor:
    if len(span.start) == 0:
        return span.index
    else:
        lane = expand_to_axis(tl.arange(0, CONFIG.classes_per_vector), 3)
        return span.start[0] + span.index + lane


@triton.jit
def to_compute_dtype(value: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.cast(value, tl.float64 if CONFIG.use_float64 else tl.float32)


@triton.jit
def make_thread_zeros(CONFIG: tl.constexpr) -> tl.tensor:
    """Returns an int32 zero for each thread of each row."""
    lane = expand_to_axis(tl.arange(0, CONFIG.rows_per_vector), 3)
    return (get_row_in_tile(CONFIG) + get_thread_in_row(CONFIG) + lane) * 0


@triton.jit
def make_accumulator(CONFIG: tl.constexpr) -> tl.tensor:
    """Returns a zero in the compute dtype for each thread of each row."""
    return to_compute_dtype(make_thread_zeros(CONFIG), CONFIG)


@triton.jit
def _reduce_span_sum(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    # Adding -0.0 is a no-op, so the compiler drops all the work on the padding vectors.
    if values.shape[0] > CONFIG.vectors_per_thread:
        step = expand_to_axis(tl.arange(0, values.shape[0]), 0)
        minus_zero = tl.full((), -2147483648, tl.int32).to(tl.float32, bitcast=True)
        values = tl.where(step < CONFIG.vectors_per_thread, values, minus_zero.to(values.dtype))
    values = tl.sum(values, 0, keep_dims=True)
    return tl.sum(values, 3, keep_dims=True) if CONFIG.classes_per_vector > 1 else values


@triton.jit
def _reduce_span_max(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    values = tl.max(values, 0, keep_dims=True)
    return tl.max(values, 3, keep_dims=True) if CONFIG.classes_per_vector > 1 else values


@triton.jit
def reduce_thread_sum(values: "tuple[tl.tensor, ...]", CONFIG: tl.constexpr) -> tl.tensor:
    """Sums each thread's elements of a row. `values` has one tensor per span."""
    result = _reduce_span_sum(values[0], CONFIG)
    for i in tl.static_range(1, len(values)):
        result += _reduce_span_sum(values[i], CONFIG)
    return result


@triton.jit
def reduce_thread_max(values: "tuple[tl.tensor, ...]", CONFIG: tl.constexpr) -> tl.tensor:
    """Ignores NaN."""
    result = _reduce_span_max(values[0], CONFIG)
    for i in tl.static_range(1, len(values)):
        result = tl.maximum(result, _reduce_span_max(values[i], CONFIG))
    return result


@triton.jit
def reduce_row_sum(values: "tuple[tl.tensor, ...]", CONFIG: tl.constexpr) -> tl.tensor:
    return tl.sum(reduce_thread_sum(values, CONFIG), CONFIG.thread_axis, keep_dims=True)


@triton.jit
def reduce_row_max(values: "tuple[tl.tensor, ...]", CONFIG: tl.constexpr) -> tl.tensor:
    return tl.max(reduce_thread_max(values, CONFIG), CONFIG.thread_axis, keep_dims=True)
