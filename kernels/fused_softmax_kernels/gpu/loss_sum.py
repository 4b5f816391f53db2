"""Sums the rows' losses and weights over tiles, in a fixed order that atomics would not keep.

Each program stores its tile's sums in `tile_sums`, which is `[HEADER_SIZE + 2 * tile_count]`. In a
small grid the last program to finish adds them. A larger grid is followed by `sum_losses`.
"""

import triton
import triton.language as tl

from ..signatures import RowStats
from .common.memory import store_scalar
from .common.tiles import get_thread_in_row

MAX_FUSED_TILES = tl.constexpr(1024)  # beyond this, the atomics cost more than a second launch
HEADER_SIZE = tl.constexpr(4)  # elements, which hold the 64-bit counter of finished programs
# The counter's upper 53 bits while a kernel runs. Every part of it is a NaN with an unusual payload
# in each floating-point dtype, so that no computed tensor leaves this value in memory.
COUNTER_TAG = tl.constexpr(0x7FFB_FFD3_7FA5_F800)


@triton.jit
def add_tile_losses(
    out: RowStats, tile_sums: tl.tensor, loss: tl.tensor, weight: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """`loss` and `weight` have one value per row, of which each of the row's threads has a copy."""
    is_first, tile_count = get_thread_in_row(CONFIG) == 0, tl.num_programs(0)
    pointer = tile_sums + HEADER_SIZE + tl.program_id(0)
    tl.store(pointer, tl.sum(tl.where(is_first, loss, 0)))
    tl.store(pointer + tile_count, tl.sum(tl.where(is_first, weight, 0)))
    if tile_count <= MAX_FUSED_TILES:
        counter = tile_sums.to(tl.pointer_type(tl.int64))
        if _count_finished_programs(counter) == tile_count:
            tl.atomic_xchg(counter, 0, sem="relaxed")
            _store_totals(out, tile_sums, tile_count, MAX_FUSED_TILES)


@triton.jit
def _count_finished_programs(counter: tl.tensor) -> tl.tensor:
    """Returns the count including this program, whose earlier stores it makes visible.

    `counter` is uninitialized: zeroing it would take a launch, and one that is kept between calls
    would be shared by streams and CUDA graphs. So a value without `COUNTER_TAG` counts as 0, and
    the caller erases the tag at the end. Random bits hold the tag with probability 2^-53.
    """
    tl.debug_barrier()
    value = tl.load(counter, volatile=True)
    has_tag = value >> 11 == COUNTER_TAG >> 11
    tl.atomic_cas(counter, value, tl.where(has_tag, value, COUNTER_TAG), sem="relaxed")
    return tl.atomic_add(counter, 1, sem="acq_rel") + 1 - COUNTER_TAG


@triton.jit(do_not_specialize=["tile_count"])
def sum_losses(out: RowStats, tile_sums: tl.tensor, tile_count: tl.int32) -> None:
    _store_totals(out, tile_sums, tile_count, 8192)


@triton.jit
def _store_totals(
    out: RowStats, tile_sums: tl.tensor, tile_count: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    losses = tl.zeros((BLOCK_SIZE,), tile_sums.dtype.element_ty)
    weights = tl.zeros_like(losses)
    for start in range(0, tile_count, BLOCK_SIZE):
        tile = start + tl.arange(0, BLOCK_SIZE)
        pointers, in_bounds = tile_sums + HEADER_SIZE + tile, tile < tile_count
        losses += tl.load(pointers, in_bounds, 0, volatile=True)
        weights += tl.load(pointers + tile_count, in_bounds, 0, volatile=True)
    loss, weight = tl.sum(losses), tl.sum(weights)
    store_scalar(out.weight_sum, weight)
    store_scalar(out.loss_sum, loss)
    store_scalar(out.loss_mean, loss / weight)
