"""Checks arguments, with PyTorch's exception types, and converts them to operands and specs."""

import math
import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Labels

from ..runtime.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, get_compute_dtype

_NUMBER_TYPES = int, float, torch.SymInt, torch.SymFloat


def check_tensor(name: str, value: Any, same_device_as: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, got a sparse or nested one")
    if same_device_as is None or (value.is_cpu and same_device_as.is_cpu):
        return
    if value.device != same_device_as.device:
        raise RuntimeError(
            f"{name} must be on input's device, {same_device_as.device}, got {value.device}"
        )


def check_float_dtype(name: str, dtype: Any) -> None:
    if dtype not in FLOAT_DTYPES:
        error = NotImplementedError if isinstance(dtype, torch.dtype) else TypeError
        raise error(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def check_number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if not 0 < check_number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def check_dim(dim: Any, ndim: int) -> int:
    if type(dim) is int and -ndim <= dim < ndim:
        return dim % ndim
    if dim is None:
        if ndim > 2:
            raise ValueError(f"dim must be given for an input of {ndim} dimensions, got None")
        dim = -1
    dim, ndim = check_integer("dim", dim), ndim or 1
    if not -ndim <= dim < ndim:
        raise IndexError(f"dim must be in [{-ndim}, {ndim - 1}], got {dim}")
    return dim % ndim


def check_class_dim(input: Tensor, dim: int) -> int:
    check_tensor("input", input)
    check_float_dtype("input", input.dtype)
    ndim = input.ndim
    if type(dim) is int and -ndim <= dim < ndim:
        return dim % ndim
    if ndim == 0:
        raise RuntimeError("input must have a dimension of classes, got a 0-dim tensor")
    dim = check_integer("dim", dim)
    return check_dim(0 if dim == ndim == 1 else dim, ndim)  # one row needs no batch dimension


def _is_broadcastable(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == full for size, full in pairs)


def check_mask(mask: Any, x: Tensor) -> Tensor:
    check_tensor("mask", mask, x)
    if mask.dtype != torch.bool:
        raise RuntimeError(f"mask must be boolean, with True to keep, got {mask.dtype}")
    return _expand_to("mask", mask, x.shape)


def check_bias(bias: Any, x: Tensor) -> Tensor:
    check_tensor("bias", bias, x)
    if bias.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"bias must be floating point, got {bias.dtype}: see `mask` for booleans"
        )
    return _expand_to("bias", bias, x.shape)


def check_where(where: Any, x: Tensor, dim: int) -> Tensor:
    check_tensor("where", where, x)
    row_shape = (*x.shape[:dim], *x.shape[dim + 1 :])
    if where.dtype != torch.bool or where.shape != row_shape:
        raise RuntimeError(
            f"where must have one boolean per row, {row_shape}, got {where.dtype} of shape "
            f"{tuple(where.shape)}"
        )
    return where


def check_unit_interval(name: str, value: Any) -> float:
    if not 0 <= check_number(name, value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def _expand_to(name: str, t: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not _is_broadcastable(t.shape, shape):
        raise RuntimeError(f"{name} must broadcast to {tuple(shape)}, got {tuple(t.shape)}")
    return t.expand(shape)


def check_out(out: Any, x: Tensor, dtype: torch.dtype) -> None:
    check_tensor("out", out, x)
    if out.dtype != dtype:
        raise RuntimeError(f"out must have the result's dtype, {dtype}, got {out.dtype}")


def _clamp_to_normal_range(value: float, dtype: torch.dtype) -> float:
    """Clamps so that `value` and its reciprocal are normal numbers. This changes no result."""
    limit = 1e307 if dtype == torch.float64 else 1e37
    return min(max(value, 1 / limit), limit)


def is_symbolic(value: Any) -> bool:
    """Whether torch.compile is treating a number as a variable."""
    if not torch.compiler.is_compiling() or not isinstance(value, _NUMBER_TYPES):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def check_temperature(
    temperature: Any, primary_operand: Tensor, dim: int, dtype: torch.dtype
) -> tuple[float, Tensor | None]:
    """Returns `(1 / temperature, None)` for a number and `(1, per-row values)` for a tensor."""
    if type(temperature) is float and temperature == 1.0:
        return 1.0, None
    if is_symbolic(temperature):  # or each new value would compile again
        temperature = primary_operand.new_ones((), dtype=get_compute_dtype(dtype)) * temperature
    if not isinstance(temperature, Tensor):
        return _clamp_to_normal_range(1 / check_positive("temperature", temperature), dtype), None
    return 1.0, check_per_row(
        "temperature", temperature, primary_operand, dim, get_compute_dtype(dtype)
    )


def check_per_row(
    name: str, t: Tensor, primary_operand: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    check_tensor(name, t, None if t.ndim == 0 else primary_operand)
    if t.is_complex() or t.dtype == torch.bool:
        raise RuntimeError(f"{name} must be real, got {t.dtype}")
    before, after = tuple(primary_operand.shape[:dim]), tuple(primary_operand.shape[dim + 1 :])
    t = t.to(primary_operand.device, dtype, non_blocking=t.is_cpu)
    if _is_broadcastable(t.shape, (*before, 1, *after)):
        return t.expand(*before, 1, *after).squeeze(dim)
    if t.shape != before + after:
        raise RuntimeError(
            f"{name} must broadcast to one value per row, {(*before, 1, *after)}, "
            f"got {tuple(t.shape)}"
        )
    return t


def check_per_row_integers(name: str, t: Any, x: Tensor) -> Tensor:
    """Returns one int64 per row of `x`, whose classes are last."""
    check_tensor(name, t)
    if t.dtype not in INTEGER_DTYPES:
        raise RuntimeError(f"{name} must have an integer dtype, got {t.dtype}")
    return check_per_row(name, t, x, x.ndim - 1, torch.int64)


def check_softcap(value: Any, dtype: torch.dtype, name: str = "softcap") -> float:
    return 0.0 if value is None else _clamp_to_normal_range(check_positive(name, value), dtype)


def check_ignore_index(value: Any) -> int:
    value = value if type(value) is int else check_integer("ignore_index", value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, got {value}")
    return value


def check_loss_options(reduction: Any, label_smoothing: Any, z_loss: Any) -> tuple[float, float]:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    smoothing = label_smoothing
    if type(smoothing) is not float or type(z_loss) is not float:
        smoothing = check_number("label_smoothing", smoothing)
        z_loss = check_number("z_loss", z_loss)
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    return smoothing, z_loss


def check_class_indices(target: Tensor, shape: tuple[int, ...], dim: int) -> Tensor:
    """`shape` is that of the logits."""
    row_shape = shape[:dim] + shape[dim + 1 :]
    if not row_shape and target.shape == (1,):
        target = target[0]
    if target.shape != row_shape:
        has_wrong_batch_size = target.ndim > 0 and (
            not row_shape or target.shape[0] != row_shape[0]
        )
        error = (
            ValueError if has_wrong_batch_size or (row_shape and target.ndim == 0) else RuntimeError
        )
        raise error(
            f"target must have shape {row_shape} for logits {shape} with classes in dimension "
            f"{dim}, got {tuple(target.shape)}"
        )
    if target.dtype not in INTEGER_DTYPES:
        raise RuntimeError(f"target must contain integer class indices, got {target.dtype}")
    return target


def check_token_targets(
    target: Any, input: Tensor, class_count: int, has_other_results: bool
) -> Labels:
    """`target` is None, or has one class per token, or `K` per token."""
    if target is None:
        if not has_other_results:
            raise ValueError("target must be given unless entropy or argmax is requested")
        return Labels()
    check_tensor("target", target, input)
    # A single row's one target may come in a tensor of shape (1,), as in `F.cross_entropy`.
    has_multiple_targets = target.ndim == input.ndim and target.shape != (1,)
    shape = (*input.shape[:-1], *(target.shape[-1:] if has_multiple_targets else ()), class_count)
    return Labels(check_class_indices(target, shape, len(shape) - 1))


def check_labels(
    target: Any,
    weight: Any,
    primary_operand: Tensor,
    shape: tuple[int, ...],
    dim: int,
    ignore_index: int,
) -> tuple[Labels, torch.dtype]:
    """Returns the index or soft targets with their class weights, and the loss's dtype."""
    check_tensor("target", target, primary_operand)
    dtype = get_compute_dtype(primary_operand.dtype)
    is_soft = target.ndim == len(shape) and target.shape == shape
    if not is_soft:
        labels = Labels(check_class_indices(target, shape, dim), None, weight)
    elif target.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"target of the logits' shape must be floating point, got {target.dtype}"
        )
    elif ignore_index >= 0:
        raise RuntimeError(f"ignore_index does not apply to soft targets, got {ignore_index}")
    else:
        labels, dtype = Labels(None, target, weight), torch.promote_types(dtype, target.dtype)
    if weight is None:
        return labels, dtype

    check_tensor("weight", weight, primary_operand)
    if weight.shape != (shape[dim],):
        raise RuntimeError(f"weight must have shape ({shape[dim]},), got {tuple(weight.shape)}")
    if weight.dtype not in FLOAT_DTYPES or (
        not is_soft and get_compute_dtype(weight.dtype) != dtype
    ):
        raise RuntimeError(f"weight must be {dtype}, or input's dtype, got {weight.dtype}")
    if not is_soft and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("weight must not require grad when the targets are class indices")
    return labels, torch.promote_types(dtype, weight.dtype)


def has_dtensor(*tensors: Tensor | None) -> bool:
    """Compares the class's name, since importing DTensor is slow."""
    for t in tensors:
        if t is not None and type(t) is not Tensor and type(t).__name__ == "DTensor":
            return True
    return False
