"""Generates each row's random number, as `signatures.RandomSource` specifies."""

import triton
import triton.language as tl

from ... import signatures
from ...signatures import RandomSource
from ..common.memory import load_row
from ..common.tiles import Tile

RANDOM_BITS = tl.constexpr(signatures.RANDOM_BITS)


@triton.jit
def _compute_philox_bits(key: tl.tensor, offset: tl.tensor, subsequence: tl.tensor) -> tl.tensor:
    """`offset` and `subsequence` are the low and the high 64 bits of the counter."""
    zero = tl.zeros_like(key + offset + subsequence)
    offset, subsequence = offset + zero, subsequence + zero
    high_word, low_word, _, _ = tl.philox(
        key,
        offset.to(tl.uint32),
        (offset >> 32).to(tl.uint32),
        subsequence.to(tl.uint32),
        (subsequence >> 32).to(tl.uint32),
    )
    return (high_word.to(tl.int64) << (RANDOM_BITS - 32)) | (low_word >> (64 - RANDOM_BITS))


@triton.jit
def generate_uniform(
    random: RandomSource,
    tile: Tile,
    row_index: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns a float64 in [0, 1) for each row."""
    if random.bits is not None:
        bits = load_row(random.bits, tile, CONFIG)
    elif random.seed is not None:
        key = load_row(random.seed, tile, CONFIG).to(tl.int64)
        position = offset if random.offset is None else load_row(random.offset, tile, CONFIG)
        bits = _compute_philox_bits(key, tl.cast(position, tl.int64), tl.zeros_like(key))
    else:
        bits = _compute_philox_bits(tl.cast(seed, tl.int64), tl.cast(offset, tl.int64), row_index)
    return bits.to(tl.float64) * 2.0**-RANDOM_BITS
