"""`scipy.special.softmax`, `log_softmax` and `logsumexp`: NumPy in, NumPy out."""

import contextlib
import math
import multiprocessing
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fused_softmax_kernels import openmp
from fused_softmax_kernels.signatures import (
    Labels,
    Logits,
    RequestedStats,
    WeightedTerms,
    require_tensor,
)

from .functional.softmax import log_softmax as _log_softmax
from .functional.softmax import softmax as _softmax
from .runtime.backends import state
from .runtime.dtypes import get_compute_dtype
from .runtime.row_stats import StatsSpec, compute_row_stats
from .runtime.weighted_sum import compute_weighted_sum

Axis = int | tuple[int, ...] | None
Array = NDArray[Any]


def softmax(x: ArrayLike, axis: Axis = None) -> Any:
    """Computes `exp(x) / sum(exp(x))`, like `scipy.special.softmax`.

    Args:
        x: Real values of up to 64 bits.
        axis: The axis or axes to normalize over. `None` selects all of them.

    Returns:
        Probabilities in the shape of `x`, with SciPy's result dtype.

    Example::

        >>> import numpy as np
        >>> fs.special.softmax(np.float32([[1, 2, 3]]), axis=1).round(4)
        array([[0.09  , 0.2447, 0.6652]], dtype=float32)
    """
    return _compute_softmax(x, axis, False)


def log_softmax(x: ArrayLike, axis: Axis = None) -> Any:
    """Computes `x - logsumexp(x)`, like `scipy.special.log_softmax`.

    Args:
        x: Real values of up to 64 bits.
        axis: The axis or axes to normalize over. `None` selects all of them.

    Returns:
        Log-probabilities in the shape of `x`, with SciPy's result dtype.

    Example::

        >>> import numpy as np
        >>> fs.special.log_softmax(np.float32([[1, 2, 3]]), axis=1).round(4)
        array([[-2.4076, -1.4076, -0.4076]], dtype=float32)
    """
    return _compute_softmax(x, axis, True)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """Computes `log(sum(b * exp(a)))` without overflow, like `scipy.special.logsumexp`.

    Args:
        a: Real values of up to 64 bits.
        axis: The axis or axes to sum over. `None` selects all of them.
        b: Weights, which broadcast against `a` and can be negative. `None` means 1.
        keepdims: Whether the reduced axes remain, with size 1.
        return_sign: Whether to return the sign of the sum separately.

    Returns:
        `log(sum)`, which is NaN for a negative sum. With `return_sign`, the tuple
        `(log(abs(sum)), sign(sum))`.

    Example::

        >>> import numpy as np
        >>> a = np.float32([[1, 2, 3], [0, 0, 0]])
        >>> fs.special.logsumexp(a, axis=1).round(4)
        array([3.4076, 1.0986], dtype=float32)
        >>> _, sign = fs.special.logsumexp(a, axis=1, b=np.float32([2, 1, -2]), return_sign=True)
        >>> sign
        array([-1.,  1.], dtype=float32)
    """
    x, weights = _to_real_array("a", a), None if b is None else _to_real_array("b", b)
    # A Python scalar does not widen the other operand's dtype.
    operands = [v if isinstance(v, (int, float)) else t for v, t in ((a, x), (b, weights))]
    dtype = np.result_type(*[v for v in operands if v is not None], 1.0)
    shape = (x.shape if weights is None else np.broadcast_shapes(x.shape, weights.shape)) or (1,)
    axes = _AxisMerger(shape, axis)
    if 0 in shape:
        result, sign = np.full(axes.other_sizes, -np.inf), np.full(axes.other_sizes, -1.0)
    elif weights is None:
        result = _compute_logsumexp(axes.merge_axes(x.astype(dtype, copy=False)), axes.dim)
        sign = np.where(np.isnan(result), result, result > -np.inf) if return_sign else result
    else:
        compute_dtype = np.promote_types(dtype, np.float32)
        x, weights = (axes.merge_axes(t.astype(compute_dtype, copy=False)) for t in (x, weights))
        result, sign = _compute_weighted_logsumexp(x, weights, axes.dim)
        if not return_sign:
            result = np.where(sign < 0, np.nan, result)

    def format_result(t: Array) -> Any:
        t = t.astype(dtype, copy=False)
        return (np.expand_dims(t, tuple(axes.reduced)) if keepdims else t)[()]

    return (format_result(result), format_result(sign)) if return_sign else format_result(result)


class _AxisMerger:
    """Merges the reduced axes of an array into one axis, `dim`."""

    def __init__(self, shape: tuple[int, ...], axis: Axis) -> None:
        if axis is None or (not shape and axis in (0, -1)):
            self.reduced = list(range(len(shape)))
        else:
            self.reduced = sorted(normalize_axis_tuple(axis, len(shape), "axis"))
        self.shape, self.dim = shape, self.reduced[0] if self.reduced else 0
        self.adjacent = list(range(self.dim, self.dim + len(self.reduced)))
        self.sizes = [shape[i] for i in self.reduced]
        self.other_sizes = [size for i, size in enumerate(shape) if i not in self.reduced]

    def merge_axes(self, array: Array) -> Array:
        """Broadcasts `array` to `shape` and merges the axes. Copies if no view can merge them."""
        if array.shape != self.shape:
            array = np.broadcast_to(array, self.shape)
        if self.reduced != self.adjacent:
            array = np.moveaxis(array, self.reduced, self.adjacent)
        if len(self.sizes) != 1:
            array = self._reshape_reduced(array, [math.prod(self.sizes)])
        return array

    def split_axes(self, array: Array) -> Array:
        """Inverts `merge_axes`."""
        if len(self.sizes) != 1:
            array = self._reshape_reduced(array, self.sizes)
        if self.reduced != self.adjacent:
            array = np.moveaxis(array, self.adjacent, self.reduced)
        return array

    def _reshape_reduced(self, array: Array, sizes: list[int]) -> Array:
        return array.reshape([*self.other_sizes[: self.dim], *sizes, *self.other_sizes[self.dim :]])


def _to_real_array(name: str, value: ArrayLike) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        raise TypeError(
            f"{name} must contain integers or floats of up to 64 bits, got {array.dtype}"
        )
    return array


def _limit_threads() -> contextlib.AbstractContextManager[None]:
    """Limits a `multiprocessing` worker to one thread, so that workers do not oversubscribe."""
    is_worker = multiprocessing.parent_process() is not None
    return (
        openmp.use_single_thread()
        if is_worker and openmp.IS_AVAILABLE
        else contextlib.nullcontext()
    )


def _to_tensor(array: Array) -> Tensor:
    if not array.flags.aligned or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()  # tensors support neither negative strides nor misalignment
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)


def _compute_softmax(x: ArrayLike, axis: Axis, log: bool) -> Any:
    array = _to_real_array("x", x)
    axes = _AxisMerger(array.shape, axis)
    if 0 in axes.sizes:
        raise ValueError(f"x has no entries along axis {axis}: its shape is {array.shape}")
    rows = axes.merge_axes(array.astype(np.promote_types(array.dtype, np.float16), copy=False))
    with _limit_threads():
        result = (_log_softmax if log else _softmax)(_to_tensor(rows), axes.dim).numpy()
    if log and np.isnan(result.take(0, axes.dim)).any():  # in a row with +inf, SciPy returns -inf
        result[(rows.max(axes.dim, keepdims=True) == np.inf) & (rows < np.inf)] = -np.inf
    return axes.split_axes(result)[()]


def _compute_logsumexp(rows: Array, dim: int) -> Array:
    x = _to_tensor(rows)
    spec = StatsSpec(dim, state.forced_backend, get_compute_dtype(x.dtype))
    with _limit_threads():
        return require_tensor(
            compute_row_stats(Logits(x), Labels(), spec, RequestedStats(lse=True)).lse
        ).numpy()


@np.errstate(all="ignore")
def _compute_weighted_logsumexp(a: Array, b: Array, dim: int) -> tuple[Array, Array]:
    """Returns `(log(abs(total)), sign(total))`, where `total = sum(b * exp(a))` over `dim`."""
    with _limit_threads():
        sums = compute_weighted_sum(
            WeightedTerms(_to_tensor(a), _to_tensor(b)), dim, state.forced_backend
        )
    max_logit, sum_at_max, sum_below_max = (t.numpy() for t in sums)
    total = sum_at_max + sum_below_max
    # If `max_logit` is 0 and unique, the rounding error of `total` can be the entire result.
    correction = np.where(total == 0, 0, (sum_below_max - (total - sum_at_max)) / total)
    result = np.asarray(max_logit + (np.log(np.abs(total)) + correction))
    sign = np.asarray(np.sign(total))
    is_non_finite = ~np.isfinite(max_logit + total)
    if is_non_finite.any():  # the direct formula propagates infinities and NaN correctly
        a, b = (np.moveaxis(t, dim, -1)[is_non_finite] for t in (a, b))
        total = np.where(b == 0, 0, b * np.exp(a)).sum(-1)
        result[is_non_finite], sign[is_non_finite] = np.log(np.abs(total)), np.sign(total)
    return result, sign
