"""exp, log and tanh, for the ranges of arguments that occur in a softmax."""

import triton
import triton.language as tl

from .tiles import INF

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def compute_fast_exp(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns `exp(x * scale)`. In float32: two instructions, and subnormals flush to 0."""
    if x.dtype == tl.float64:
        return tl.exp(x * scale)
    else:
        return tl.exp2(x * (scale * LOG2_E))


@triton.jit
def compute_log1p(x: tl.tensor) -> tl.tensor:
    rounded = x + 1
    return tl.log(rounded) + (x - (rounded - 1)) * compute_reciprocal(rounded)


@triton.jit
def compute_reciprocal(x: tl.tensor) -> tl.tensor:
    """Requires `x` in [1, 2^126], and so omits the range checks of a division."""
    if INTERPRETED or x.dtype == tl.float64:
        return 1 / x
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )


@triton.jit
def apply_softcap(x: tl.tensor, softcap: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """Returns `softcap * tanh(x / softcap)`. Where `in_bounds` is False, `x` is and stays -inf.

    Near 0 the formula with exp would cancel, so a rational or polynomial approximation is used. The
    last operation is a select: a multiplication would be contracted with the subtraction of
    `max_logit` into an FMA, whose result at the maximum is the rounding error rather than 0.
    """
    t = x * (1 / softcap)
    if x.dtype == tl.float64:  # Lambert's continued fraction
        numerator = tl.full(x.shape, 17, x.dtype)
        denominator = numerator * 15 + t * t
        for odd in tl.static_range(13, 0, -2):
            denominator, numerator = denominator * odd + t * t * numerator, denominator
        decay = tl.exp(-2 * tl.abs(t))
        large = tl.where(in_bounds, softcap * (1 - decay) / (1 + decay), INF)
        small = x * (numerator / denominator)
        return tl.where(tl.abs(t) < 0.5, small, tl.where(x < 0, -large, large))
    else:  # a minimax polynomial, with a relative error of 4e-9 for abs(t) <= 0.625
        square = t * t
        series = 0.0206390848 - 0.00570498412 * square
        series = ((series * square - 0.0537397144) * square + 0.133314422) * square - 0.333332819
        limit = tl.where(in_bounds, softcap, INF)
        large = limit - 2 * softcap * compute_reciprocal(1 + compute_fast_exp(tl.abs(t), 2))
        sign = x.to(tl.uint32, bitcast=True) & 0x80000000
        large = (large.to(tl.uint32, bitcast=True) | sign).to(x.dtype, bitcast=True)
        return tl.where(tl.abs(t) < 0.625, x + x * (square * series), large)


@triton.jit
def compute_softcap_derivative(u: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Returns `1 - tanh^2`, given the result `u` of `apply_softcap`."""
    return (softcap - u) * (1 / softcap) * ((softcap + u) * (1 / softcap))


@triton.jit
def multiply_or_zero(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Returns 0 where `weight` is 0, even if `value` is infinite."""
    return tl.where(weight == 0, 0, weight * value)
