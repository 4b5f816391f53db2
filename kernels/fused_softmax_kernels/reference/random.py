"""Philox4x32-10, the counter-based random number generator of Salmon et al. (2011)."""

from torch import Tensor

from ..signatures import PHILOX_KEY_INCREMENTS, PHILOX_MULTIPLIERS, PHILOX_ROUND_COUNT, RANDOM_BITS

_WORD = 1 << 32


def compute_random_bits(seed: Tensor, offset: Tensor) -> Tensor:
    """Returns the leading `RANDOM_BITS` bits of the output for key `seed` and counter `offset`."""
    key0, key1 = _split_words(seed)
    c0, c1 = _split_words(offset)
    c2 = c3 = offset.new_zeros(())
    for _ in range(PHILOX_ROUND_COUNT):
        low0, high0 = _multiply_words(c0, PHILOX_MULTIPLIERS[0])
        low2, high2 = _multiply_words(c2, PHILOX_MULTIPLIERS[1])
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0 = (key0 + PHILOX_KEY_INCREMENTS[0]) % _WORD
        key1 = (key1 + PHILOX_KEY_INCREMENTS[1]) % _WORD
    return c0 * (1 << RANDOM_BITS - 32) + c1 // (1 << 64 - RANDOM_BITS)


def _split_words(value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the low and the high 32 bits of an int64, as unsigned numbers."""
    return value % _WORD, value // _WORD % _WORD


def _multiply_words(word: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """Returns the two words of the product. Subtracting 2^32 from `multiplier` avoids overflow."""
    low, high = _split_words(word * (multiplier - _WORD))
    return low, (high + word) % _WORD
