"""exp, log and tanh on vectors, for the argument ranges that occur in a softmax."""

import math
from collections.abc import Sequence

import torch

from .memory import to_bfloat16_bits
from .vector import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Operand,
    Vector,
    fma,
    inline,
    make_opaque_constant,
    maximum,
    where,
)

# The integer type of the same width, the number of fraction bits, and the exponent bias.
_FLOAT_FORMAT = {F32: (I32, 23, 127), F64: (I64, 52, 1023)}
# exp on [-ln 2 / 2, ln 2 / 2]. For float32, a minimax fit with a relative error of 9e-8.
_EXP_COEFFICIENTS = {
    F32: (1.0, 0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290314),
    F64: tuple(1 / math.factorial(k) for k in range(13)),
}
# Multiplied by 2 to this power, every term of a softmax and every sum of them is a normal number.
_SCALE_EXPONENT = {F32: 64, F64: 128}
_LN2 = math.log(2)
_LN2_REMAINDER = 2.3190468138462996e-17  # ln 2 minus its float64 value


def evaluate_polynomial(x: Vector, coefficients: Sequence[Operand]) -> Vector:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _reduce_argument(x: Vector, scale_exponent: int) -> tuple[Vector, Vector]:
    """Returns `r` and `2^(n + scale_exponent)`, where `x = n * ln 2 + r` and `|r| <= ln 2 / 2`."""
    integer_type, fraction_bits, bias = _FLOAT_FORMAT[x.element_type]
    # Adding `shifter` rounds to an integer, and leaves the biased exponent in the low bits.
    shifter = make_opaque_constant(1.5 * 2.0**fraction_bits + bias + scale_exponent, x)
    shifted = fma(x, make_opaque_constant(1 / _LN2, x), shifter)
    power = shifted - shifter
    x = fma(power, make_opaque_constant(-_LN2, x), x)
    if x.element_type == F64:
        x = fma(power, -_LN2_REMAINDER, x)
    return x, (shifted.bitcast(integer_type) << fraction_bits).bitcast(x.element_type)


def _compute_exp(x: Vector, scale_exponent: int) -> Vector:
    """Returns `exp(x) * 2^scale_exponent`, which must be a normal number."""
    r, two_to_power = _reduce_argument(x, scale_exponent)
    coefficients = [make_opaque_constant(c, x) for c in _EXP_COEFFICIENTS[x.element_type]]
    return evaluate_polynomial(r, coefficients) * two_to_power


def compute_exp_and_expm1(x: Vector) -> tuple[Vector, Vector]:
    """Returns both from one polynomial, for `x <= 0`. Treats NaN as -inf."""
    _, _, bias = _FLOAT_FORMAT[x.element_type]
    r, two_to_power = _reduce_argument(where(x > -bias * _LN2, x, -bias * _LN2), 0)
    degree = 7 if x.element_type == F32 else 13
    series = evaluate_polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    r_expm1 = fma(r * r, series, r)
    return fma(r_expm1, two_to_power, two_to_power), fma(r_expm1, two_to_power, two_to_power - 1)


@inline
def exp(x: Vector) -> Vector:
    """For `x <= 0` or NaN. Returns exactly 1 at 0, and flushes nearly all subnormals to 0."""
    _, _, bias = _FLOAT_FORMAT[x.element_type]
    return _compute_exp(maximum(x, -bias * _LN2), 0)


@inline
def compute_scaled_exp(x: Vector) -> Vector:
    """Returns `exp(x) * 2^_SCALE_EXPONENT` for `x <= 0` or NaN. Clamps `x` where exp underflows."""
    _, fraction_bits, bias = _FLOAT_FORMAT[x.element_type]
    min_argument = -(bias + fraction_bits + 1) * _LN2
    return _compute_exp(maximum(x, min_argument), _SCALE_EXPONENT[x.element_type])


@inline
def apply_exp_scale(x: Vector) -> Vector:
    """Multiplies `x` by the factor between `exp` and `compute_scaled_exp`."""
    return x * 2.0 ** _SCALE_EXPONENT[x.element_type]


def normalize_scaled_exp(numerator: Vector, reciprocal: Vector, dtype: torch.dtype) -> Vector:
    """Returns `numerator * reciprocal`, subnormals included, for a store as `dtype`.

    `numerator` is from `compute_scaled_exp`, and `reciprocal` is that of a sum of such values.
    Some CPUs take a hundred cycles for a subnormal product, and flush it to 0 in the conversion to
    bfloat16. So the product stays scaled, and an integer subtraction reduces its exponent. Before
    that, a product below the scaled minimum normal number has that number added, which rounds it
    as a subnormal. A larger product is doubled.
    """
    float_type = numerator.element_type
    integer_type, fraction_bits, _ = _FLOAT_FORMAT[float_type]
    min_normal_bits = (_SCALE_EXPONENT[float_type] + 1) << fraction_bits
    scaled = numerator * apply_exp_scale(reciprocal)
    # An integer maximum does not occupy the floating-point multipliers.
    rounded = scaled + maximum(scaled.bitcast(integer_type), min_normal_bits).bitcast(float_type)
    exponent_offset = (reciprocal == reciprocal).to(integer_type) * min_normal_bits  # 0 for NaN
    if dtype == torch.bfloat16 and float_type == F32:
        return to_bfloat16_bits(rounded) - (exponent_offset >> 16).to(I16)
    return (rounded.bitcast(integer_type) - exponent_offset).bitcast(float_type)


@inline
def log(x: Vector) -> Vector:
    """For positive normal `x` or NaN. At 0 it is finite, so that `0 * log(0)` is 0."""
    integer_type, fraction_bits, bias = _FLOAT_FORMAT[x.element_type]
    exponent = ((x * math.sqrt(2)).bitcast(integer_type) >> fraction_bits) - bias
    mantissa = (x.bitcast(integer_type) - (exponent << fraction_bits)).bitcast(x.element_type)
    s = (mantissa - 1) / (mantissa + 1)  # log(m) = 2 atanh((m - 1) / (m + 1))
    term_count = 5 if x.element_type == F32 else 11
    series = evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(term_count)])
    return fma(exponent.to(I32).to(x.element_type), _LN2, fma(s, series, x - x))


@inline
def log1p(x: Vector) -> Vector:
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def tanh(x: Vector) -> Vector:
    """Lambert's continued fraction near 0, where the form with exp would cancel."""
    magnitude, square = x.abs(), x * x
    term_count = 4 if x.element_type == F32 else 8
    numerator = square + (4 * term_count * term_count - 1)
    denominator: Operand = 2.0 * term_count + 1
    for odd in range(2 * term_count - 3, 0, -2):
        numerator, denominator = fma(numerator, odd, square * denominator), numerator
    decay, is_small = exp(magnitude * -2), magnitude < 0.5
    dividend = where(is_small, magnitude * denominator, 1 - decay)
    return (dividend / where(is_small, numerator, 1 + decay)).call_intrinsic("llvm.copysign", x)
