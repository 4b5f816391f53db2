"""Applies softcap, mask, temperature and bias to `x`, and backpropagates through them.

`signatures` defines `u` and `d`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...signatures import Logits, SoftmaxBackwardInputs, SoftmaxInputs
from .elementary import apply_softcap, compute_reciprocal, compute_softcap_derivative
from .memory import DEFAULT_EVICTION, load_raw, load_row, load_span
from .tiles import INF, Operand, Span, Tile, to_compute_dtype

type LogitsWithBias = SoftmaxInputs | SoftmaxBackwardInputs
type AnyLogits = Logits | LogitsWithBias


class Scaling(NamedTuple):
    scale: tl.tensor  # the reciprocal of the temperature: a scalar, or one value per row
    softcap: tl.tensor
    cast: tl.tensor  # a zero of the dtype that `x` is first cast to


@triton.jit
def make_constant(value: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Converts a float64 argument or a literal to the compute dtype, with a single rounding."""
    return tl.full((), value, tl.float64 if CONFIG.use_float64 else tl.float32)


@triton.jit
def check_temperatures(temperature: "Operand | None", tile: Tile, CONFIG: tl.constexpr) -> None:
    """Asserts that each temperature is finite, and at least the smallest normal number."""
    if temperature is not None:
        value = load_row(temperature, tile, CONFIG)
        min_normal = make_constant(2.0**-1022 if CONFIG.use_float64 else 2.0**-126, CONFIG)
        is_valid = (value >= min_normal) & (value < INF)
        tl.device_assert(is_valid, "temperature must be positive and finite")


@triton.jit
def load_scale(
    temperature: "Operand | None", tile: Tile, scale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns `1 / temperature`, or `scale` if `temperature` is None."""
    if temperature is not None:
        return 1 / (load_row(temperature, tile, CONFIG) + 0.0)  # -0.0 becomes 0.0
    else:
        return make_constant(scale, CONFIG)


@triton.jit
def load_scaling(
    logits: "AnyLogits",
    tile: Tile,
    scale: tl.tensor,
    softcap: tl.tensor,
    cast_like: Operand,
    CONFIG: tl.constexpr,
) -> Scaling:
    """`x` is first cast to the dtype of `cast_like`."""
    return Scaling(
        load_scale(logits.temperature, tile, scale, CONFIG),
        make_constant(softcap, CONFIG),
        tl.zeros((), cast_like.pointer.dtype.element_ty),
    )


@triton.jit
def load_class_mask(logits: "AnyLogits", tile: Tile, span: Span, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns True for each class that is in bounds and not masked."""
    if logits.mask is None:
        return span.in_bounds
    else:
        return load_raw(logits.mask, tile, span, 0, CONFIG) != 0


@triton.jit
def apply_mask(
    logits: "AnyLogits",
    tile: Tile,
    span: Span,
    value: tl.tensor,
    fill: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    if logits.mask is None:
        return value
    else:
        return tl.where(load_class_mask(logits, tile, span, CONFIG), value, fill)


@triton.jit
def apply_mask_and_bias_mask(
    logits: "LogitsWithBias",
    tile: Tile,
    span: Span,
    value: tl.tensor,
    fill: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Replaces `value` with `fill` where the mask is False or the bias is -inf."""
    if logits.bias is not None:
        value = tl.where(load_span(logits.bias, tile, span, CONFIG) == -INF, fill, value)
    return apply_mask(logits, tile, span, value, fill, CONFIG)


@triton.jit
def load_logits(
    logits: "AnyLogits",
    scaling: Scaling,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = DEFAULT_EVICTION,
) -> tl.tensor:
    """Returns `u`, with -inf for each class that is masked or out of bounds."""
    x = load_raw(logits.x, tile, span, -INF, CONFIG, EVICTION_POLICY)
    if scaling.cast.dtype != x.dtype:
        x = to_compute_dtype(x, CONFIG).to(scaling.cast.dtype)
    x = to_compute_dtype(x, CONFIG)
    if CONFIG.capped:
        x = apply_softcap(x, scaling.softcap, span.in_bounds)
    return apply_mask(logits, tile, span, x, -INF, CONFIG)


@triton.jit
def load_biased_logits(
    logits: SoftmaxInputs,
    scaling: Scaling,
    tile: Tile,
    span: Span,
    CONFIG: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = DEFAULT_EVICTION,
) -> tl.tensor:
    """Returns `u * scale + bias`, or `u` if there is no bias. See `get_remaining_scale`."""
    u = load_logits(logits, scaling, tile, span, CONFIG, EVICTION_POLICY)
    if logits.bias is not None:
        u = tl.fma(u, scaling.scale, load_span(logits.bias, tile, span, CONFIG))
        u = apply_mask_and_bias_mask(logits, tile, span, u, -INF, CONFIG)
    return u


@triton.jit
def get_remaining_scale(logits: SoftmaxInputs, scaling: Scaling) -> tl.tensor:
    """Returns the factor that `load_biased_logits` leaves until the maximum is subtracted."""
    return scaling.scale if logits.bias is None else tl.full((), 1, scaling.scale.dtype)


@triton.jit
def normalize_exp(
    logits: SoftmaxInputs,
    tile: Tile,
    span: Span,
    d: tl.tensor,
    exp_d: tl.tensor,
    sum_exp: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns `exp_d / sum_exp`, or its logarithm. A masked class gets 0 even in a row of NaN."""
    if CONFIG.log:
        return apply_mask_and_bias_mask(logits, tile, span, d - tl.log(sum_exp), -INF, CONFIG)
    else:
        y = exp_d * compute_reciprocal(sum_exp)
        return apply_mask_and_bias_mask(logits, tile, span, y, 0, CONFIG)


@triton.jit
def compute_x_grad(
    logits: "AnyLogits",
    scaling: Scaling,
    tile: Tile,
    span: Span,
    d_d: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """`d_d` is the gradient of `d`."""
    if CONFIG.capped:
        u = load_logits(logits, scaling, tile, span, CONFIG)
        d_d *= compute_softcap_derivative(u, scaling.softcap)
    return apply_mask(logits, tile, span, d_d * scaling.scale, 0, CONFIG)
