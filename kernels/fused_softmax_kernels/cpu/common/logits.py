"""Softcap, mask, temperature and bias: from `x` to `d`, and their gradients. See `signatures`.

`logits` is the name of the kernel's record that has the fields `x`, `mask` and `temperature`.
"""

import math

import torch

from .elementary import tanh
from .memory import load_row, load_tile, round_to_dtype, store_row
from .tiles import Tile, reduce_row_sum
from .vector import Operand, Vector, fma, inline, where


def apply_softcap(x: Vector, cap: Vector) -> Vector:
    return tanh(x * (1 / cap)) * cap


def compute_softcap_derivative(u: Vector, cap: Vector) -> Vector:
    """Returns `1 - tanh^2`, given the result `u` of `apply_softcap`."""
    return (cap - u) * (1 / cap) * ((cap + u) * (1 / cap))


@inline
def apply_mask(tile: Tile, logits: str, index: Vector, value: Vector, fill: Operand) -> Vector:
    mask = f"{logits}.mask"
    return where(load_tile(tile, mask, index), value, fill) if tile.has_operand(mask) else value


@inline
def apply_masks(tile: Tile, logits: str, index: Vector, value: Vector, fill: Operand) -> Vector:
    """For a record with a `bias`: returns `fill` where the mask is False or the bias is -inf."""
    if tile.has_operand(bias := f"{logits}.bias"):
        value = where(load_tile(tile, bias, index) == -math.inf, fill, value)
    return apply_mask(tile, logits, index, value, fill)


@inline
def load_logits(tile: Tile, logits: str, index: Vector, cast_like: str = "") -> Vector:
    """Returns `u`. First casts `x` to the dtype of the operand `cast_like`, if that is given."""
    x = load_tile(tile, f"{logits}.x", index)
    if cast_like:
        input_dtype, cast_dtype = tile.operands[f"{logits}.x"].dtype, tile.operands[cast_like].dtype
        if torch.promote_types(input_dtype, cast_dtype) != cast_dtype:
            x = round_to_dtype(tile, x, cast_dtype)
    if tile.config.flags.capped:
        x = apply_softcap(x, tile["softcap"])
    x = apply_mask(tile, logits, index, x, -math.inf)
    return x.broadcast_to(tile.shape) if index.is_weak else x


@inline
def load_biased_logits(tile: Tile, index: Vector, scale: Vector) -> Vector:
    """For `SoftmaxInputs`: returns `u * scale + bias`, or `u` if there is no bias.

    A class has the same bits in every pass and under every launch plan.
    """
    u = load_logits(tile, "logits", index, "out.y" if "out.y" in tile.operands else "")
    if not tile.has_operand("logits.bias"):
        return u
    biased = fma(u, scale, load_tile(tile, "logits.bias", index))
    return apply_masks(tile, "logits", index, biased, -math.inf)


@inline
def get_shift_scale(tile: Tile, scale: Vector) -> Vector:
    """Returns the factor that `load_biased_logits` has not applied."""
    return tile.make_constant(1, tile.compute_type) if tile.has_operand("logits.bias") else scale


@inline
def shift_logits(tile: Tile, u: Vector, max_logit: Vector, scale: Vector) -> Vector:
    """Returns `d`, given a result `u` of `load_biased_logits` and the row's maximum of those."""
    return (u - max_logit) * get_shift_scale(tile, scale)


@inline
def load_scale(tile: Tile, logits: str) -> Vector:
    """Returns the reciprocal of the temperature."""
    if tile.has_operand(f"{logits}.temperature"):
        return 1 / (load_row(tile, f"{logits}.temperature") + 0.0)  # -0.0 becomes 0.0
    return tile["scale"] if tile.config.flags.scaled else tile.make_constant(1, tile.compute_type)


@inline
def load_shifted_logits(
    tile: Tile, logits: str, index: Vector, max_logit: Vector, scale: Vector
) -> Vector:
    """Returns `d`. Subtracts before it scales, so that a tiny temperature cannot overflow."""
    d = (load_logits(tile, logits, index) - max_logit) * scale
    return apply_mask(tile, logits, index, d, -math.inf)


@inline
def compute_input_grad(tile: Tile, logits: str, step: Vector, d_d: Vector, scale: Vector) -> Vector:
    """Returns the gradient of `x`, given the gradient `d_d` of `d`."""
    if tile.config.flags.capped:
        u = apply_softcap(load_tile(tile, f"{logits}.x", step), tile["softcap"])
        d_d *= compute_softcap_derivative(u, tile["softcap"])
    return apply_mask(tile, logits, step, d_d * scale, 0)


@inline
def multiply_or_zero(weight: Vector, value: Vector) -> Vector:
    """Returns `weight * value`, or 0 where `weight` is 0, even if `value` is infinite."""
    return where(weight == 0, 0, weight * value)


@inline
def compute_temperature_terms(d_d: Vector, d: Vector) -> Vector:
    """Returns `d_d * d`, or 0 where `d` is -inf and so does not depend on the temperature."""
    return where(d == -math.inf, 0, d_d * d)


@inline
def store_temperature_grad(tile: Tile, terms: Vector, scale: Vector) -> None:
    """`terms` has each lane's sum of `compute_temperature_terms`."""
    if tile.has_operand("out.temperature"):
        store_row(tile, "out.temperature", -reduce_row_sum(tile, terms) * scale)
