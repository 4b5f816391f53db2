"""Loads and stores of spans, of per-row values, and of the partial results of split rows.

Triton chooses a register layout for each access, and converts between different layouts through
shared memory. So every access here is first flattened to a shape that has only one possible layout:
entry `n` belongs to thread `n % threads_per_program`.
"""

import triton
import triton.language as tl

from .tiles import (
    Operand,
    Span,
    Tile,
    compute_row_offset,
    expand_to_axis,
    get_row_in_tile,
    get_thread_in_row,
    make_thread_zeros,
    to_compute_dtype,
)

DEFAULT_EVICTION, EVICT_FIRST = tl.constexpr(""), tl.constexpr("evict_first")  # L2 policies
PARTIAL_FIELD_COUNT = tl.constexpr(8)


@triton.jit
def _flatten_elements(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The vector axis becomes the outermost, so that a vector stays in one thread."""
    return tl.broadcast_to(value, like.shape).permute(3, 0, 1, 2).reshape(like.numel)


@triton.jit
def load_elements(
    pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    like = tl.broadcast(pointers, mask)[1] + make_thread_zeros(CONFIG)
    flat = tl.load(_flatten_elements(pointers, like), _flatten_elements(mask, like), other)
    permuted = flat.reshape(like.shape[3], like.shape[0], like.shape[1], like.shape[2])
    return permuted.permute(1, 2, 3, 0)


@triton.jit
def store_elements(
    pointers: tl.tensor, value: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr
) -> None:
    like = tl.broadcast(pointers, mask)[1] + make_thread_zeros(CONFIG)
    tl.store(
        _flatten_elements(pointers, like),
        _flatten_elements(value + tl.zeros_like(like), like),
        _flatten_elements(mask, like),
    )


@triton.jit
def get_row_offsets(operand: Operand, tile: Tile) -> tl.tensor:
    return compute_row_offset(operand.strides, tile.coordinates)


@triton.jit
def _get_row_pointers(operand: Operand, tile: Tile, CONFIG: tl.constexpr) -> tl.tensor:
    lane = expand_to_axis(tl.arange(0, CONFIG.rows_per_vector), 3)
    lane_offset = lane.to(tl.int64) * operand.strides.rows[0]
    return operand.pointer + get_row_offsets(operand, tile) + lane_offset


@triton.jit
def _get_element_pointers(
    operand: Operand, tile: Tile, span: Span, CONFIG: tl.constexpr
) -> tl.tensor:
    start, stride = _get_row_pointers(operand, tile, CONFIG), operand.strides.classes
    if len(span.start) > 0:
        start += span.start[0].to(tl.int64) * stride
        lane = expand_to_axis(tl.arange(0, CONFIG.classes_per_vector), 3)
        return start + span.index.to(tl.int64) * stride + lane.to(tl.int64) * stride
    else:
        return start + span.index.to(tl.int64) * stride


@triton.jit
def _flatten_vectors(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Returns a column with one entry per vector."""
    return tl.broadcast_to(value, like.shape).reshape(like.numel, 1)


@triton.jit
def _prove_multiple(offset: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Returns `offset` unchanged. Triton vectorizes an access only if it can prove alignment."""
    return (offset.to(tl.uint64) // DIVISOR * DIVISOR).to(tl.int64)


@triton.jit
def _get_vector_pointers(
    operand: Operand, tile: Tile, span: Span, CONFIG: tl.constexpr
) -> tl.tensor:
    width: tl.constexpr = CONFIG.classes_per_vector * CONFIG.rows_per_vector
    start = get_row_offsets(operand, tile) + span.start[0]
    stride = _prove_multiple(operand.strides.classes, width) if CONFIG.rows_per_vector > 1 else 1
    like = span.index + get_row_in_tile(CONFIG)
    start, index = _flatten_vectors(start, like), _flatten_vectors(span.index.to(tl.int64), like)
    index = index * stride if CONFIG.rows_per_vector > 1 else _prove_multiple(index, width)
    return operand.pointer + _prove_multiple(start, width) + index + tl.arange(0, width)[None, :]


@triton.jit
def _load_packed(operand: Operand, tile: Tile, span: Span, CONFIG: tl.constexpr) -> tl.tensor:
    """Loads the tile as one aligned range, and distributes its rows through shared memory."""
    rows: tl.constexpr = CONFIG.rows_per_program
    size: tl.constexpr = rows * CONFIG.padded_vector_count * CONFIG.threads_per_row
    bit_width: tl.constexpr = operand.pointer.dtype.element_ty.primitive_bitwidth
    width: tl.constexpr = min(16, 128 // max(8, bit_width))
    start = operand.pointer + tl.program_id(0).to(tl.int64) * (tile.class_count * rows)
    numel = tl.minimum(tile.remaining_row_count, rows) * tile.class_count
    vector, lane = tl.arange(0, size // width)[:, None], tl.arange(0, width)[None, :]
    is_full_vector = vector < numel // width
    values = tl.load(start + vector * width + lane, is_full_vector)
    tail = numel // width * width + lane  # the tensor may end inside a vector
    values = tl.where(is_full_vector, values, tl.load(start + tail, tail < numel, other=0))
    index = get_row_in_tile(CONFIG) * tile.class_count + span.index
    return tl.gather(values.reshape(size), index.reshape(size), 0).reshape(index.shape)


@triton.jit
def _store_packed(operand: Operand, tile: Tile, value: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Removes the padding between rows, so that adjacent threads write adjacent elements."""
    rows: tl.constexpr = CONFIG.rows_per_program
    padded_width: tl.constexpr = CONFIG.padded_vector_count * CONFIG.threads_per_row
    padded = value.to(operand.pointer.dtype.element_ty).permute(1, 0, 2, 3)
    offset = tl.arange(0, rows * padded_width)
    inverse = tl.full((), 0xFFFFFFFF, tl.uint32) // tile.class_count.to(tl.uint32) + 1
    row = tl.umulhi(offset.to(tl.uint32), inverse).to(tl.int32)  # offset // class_count
    index = tl.minimum(offset + row * (padded_width - tile.class_count), rows * padded_width - 1)
    values = tl.gather(padded.reshape(rows * padded_width), index, 0)
    # Triton cannot infer an alignment from this expression, so it does not vectorize the store.
    first_row = (tile.row_count - tile.remaining_row_count).to(tl.int64)
    start = operand.pointer + first_row * tile.class_count
    in_bounds = offset < tl.minimum(tile.remaining_row_count, rows) * tile.class_count
    # The compiler evaluates the second comparison, and drops the stores of the padding.
    tl.store(start + offset, values, in_bounds & (offset < rows * CONFIG.block_size))


@triton.jit
def load_raw(
    operand: Operand,
    tile: Tile,
    span: Span,
    other: tl.constexpr,
    CONFIG: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = DEFAULT_EVICTION,
) -> tl.tensor:
    """Loads a span in the operand's dtype, with `other` where it is out of bounds."""
    if operand.strides.packed and len(span.start) > 0:
        return tl.where(span.in_bounds, _load_packed(operand, tile, span, CONFIG), other)
    elif operand.strides.aligned and len(span.start) > 0:
        like = span.index + get_row_in_tile(CONFIG)
        pointers = _get_vector_pointers(operand, tile, span, CONFIG)
        mask = _flatten_vectors(span.in_bounds, like)
        vectors = tl.load(pointers, mask, other, eviction_policy=EVICTION_POLICY)
        return vectors.reshape(like.shape[0], like.shape[1], like.shape[2], vectors.shape[1])
    else:
        pointers = _get_element_pointers(operand, tile, span, CONFIG)
        return load_elements(pointers, span.in_bounds, other, CONFIG)


@triton.jit
def load_span(
    operand: Operand,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = DEFAULT_EVICTION,
) -> tl.tensor:
    """Loads a span in the compute dtype, with 0 where it is out of bounds."""
    return to_compute_dtype(load_raw(operand, tile, span, 0, CONFIG, EVICTION_POLICY), CONFIG)


@triton.jit
def store_span(
    operand: Operand, tile: Tile, span: Span, value: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if operand.strides.packed:
        _store_packed(operand, tile, value, CONFIG)
    elif operand.strides.aligned and len(span.start) > 0:
        pointers = _get_vector_pointers(operand, tile, span, CONFIG)
        mask = _flatten_vectors(span.in_bounds, span.index + get_row_in_tile(CONFIG))
        tl.store(pointers, value.reshape(pointers.shape), mask)
    else:
        pointers = _get_element_pointers(operand, tile, span, CONFIG)
        store_elements(pointers, value, span.in_bounds, CONFIG)


@triton.jit
def load_row(operand: Operand, tile: Tile, CONFIG: tl.constexpr) -> tl.tensor:
    """Loads one value per row. Each thread of the row gets a copy."""
    if len(operand.strides.rows) == 0:  # all rows share the value
        return tl.load(operand.pointer)
    elif CONFIG.group_size > 0:
        return tl.load(operand.pointer + get_row_offsets(operand, tile))
    else:
        return load_elements(_get_row_pointers(operand, tile, CONFIG), tile.valid, 1, CONFIG)


@triton.jit
def store_row(
    operand: "Operand | None", tile: Tile, value: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if operand is not None:
        is_writer = tile.valid & (get_thread_in_row(CONFIG) == 0)
        store_elements(_get_row_pointers(operand, tile, CONFIG), value, is_writer, CONFIG)


@triton.jit
def store_scalar(operand: "Operand | None", value: tl.tensor) -> None:
    if operand is not None:
        tl.store(operand.pointer, value)


@triton.jit
def _get_partial_pointers(
    partials: tl.tensor, field: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """`partials` is `[rows, PARTIAL_FIELD_COUNT, threads_per_row]`."""
    row = get_row_in_tile(CONFIG) + expand_to_axis(tl.arange(0, CONFIG.rows_per_vector), 3)
    tile_size: tl.constexpr = CONFIG.rows_per_program * PARTIAL_FIELD_COUNT * CONFIG.threads_per_row
    partials += tl.program_id(0).to(tl.int64) * tile_size
    return partials + (row * PARTIAL_FIELD_COUNT + field) * CONFIG.threads_per_row


@triton.jit
def store_partial(
    partials: tl.tensor, field: tl.constexpr, value: tl.tensor, CONFIG: tl.constexpr
) -> None:
    pointers = _get_partial_pointers(partials, field, CONFIG) + tl.program_id(1)
    store_elements(pointers, value, get_thread_in_row(CONFIG) == 0, CONFIG)


@triton.jit
def load_partials(
    partials: tl.tensor,
    field: tl.constexpr,
    split_count: tl.tensor,
    other: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Thread `i` of a row loads the value that the row's program `i` stored."""
    pointers = _get_partial_pointers(partials, field, CONFIG) + get_thread_in_row(CONFIG)
    return load_elements(pointers, get_thread_in_row(CONFIG) < split_count, other, CONFIG)
