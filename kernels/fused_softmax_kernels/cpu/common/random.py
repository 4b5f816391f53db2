"""Each row's uniform random number. See `signatures.RandomSource`."""

from ...signatures import PHILOX_KEY_INCREMENTS, PHILOX_MULTIPLIERS, PHILOX_ROUND_COUNT, RANDOM_BITS
from .memory import load_row, load_setting
from .tiles import Tile
from .vector import F64, Vector, inline

_WORD_MASK = 0xFFFFFFFF


@inline
def load_uniform(tile: Tile) -> Vector:
    """Returns one float64 in [0, 1) per row."""
    if tile.has_operand("random.bits"):
        bits = load_row(tile, "random.bits")
    else:
        bits = _compute_philox(load_row(tile, "random.seed"), load_setting(tile, "random.offset"))
    return bits.to(F64) * 2.0**-RANDOM_BITS


def _compute_philox(key: Vector, counter: Vector) -> Vector:
    """Returns the leading `RANDOM_BITS` bits of Philox4x32-10. Each word is in a 64-bit lane."""
    key0, key1 = _split_words(key)
    c0, c1 = _split_words(counter)
    c2 = c3 = counter & 0
    for _ in range(PHILOX_ROUND_COUNT):
        low0, high0 = _split_words(c0 * PHILOX_MULTIPLIERS[0])
        low2, high2 = _split_words(c2 * PHILOX_MULTIPLIERS[1])
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0 = (key0 + PHILOX_KEY_INCREMENTS[0]) & _WORD_MASK
        key1 = (key1 + PHILOX_KEY_INCREMENTS[1]) & _WORD_MASK
    return ((c0 << 32) | c1) >> (64 - RANDOM_BITS)


def _split_words(value: Vector) -> tuple[Vector, Vector]:
    return value & _WORD_MASK, value >> 32
