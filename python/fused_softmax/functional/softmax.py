"""softmax and log_softmax."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import SoftmaxInputs

from ..ops.filtered_softmax import dispatch_filtered_softmax, run_filtered_softmax
from ..ops.softmax import dispatch_softmax, run_softmax
from ..runtime.backends import state
from ..runtime.call_cache import CallKey, lookup_call, split_number_or_tensor
from ..runtime.dtypes import FLOAT_DTYPES, get_softmax_dtype
from ..runtime.select import SelectSpec
from ..runtime.softmax import SoftmaxSpec
from ..runtime.thresholds import should_use_native_softmax
from . import checks
from .filters import check_filters, split_filters
from .tensor_like import dispatch_tensor_like, has_tensor_like


def softmax(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `torch.softmax(input / temperature + bias, dim, dtype)` where `mask` is True.

    Args:
        input: Logits, of any shape.
        dim: The dimension of the classes. Default: the last, if `input` has at most two.
        dtype: The result's dtype. `input` is cast to it first.
        temperature: A positive number, or a tensor with one value per row.
        mask: Boolean, broadcasts to `input`. An entry that is False has value 0 and gradient 0.
        bias: Floating point, broadcasts to `input`. An entry whose bias is -inf is masked.
        softcap: Applies `softcap * tanh(input / softcap)` before the temperature.
        top_k: As in `sample`. The three filters need the classes last. They mask the classes that
            they remove, and the gradient treats the kept set as constant.
        top_p: As in `sample`.
        min_p: As in `sample`.
        out: The tensor to write the result to.

    Returns:
        Probabilities in the shape of `input`.

    Example::

        >>> fs.softmax(torch.tensor([1.0, 2.0, 3.0]))
        tensor([0.0900, 0.2447, 0.6652])
        >>> fs.softmax(torch.tensor([1.0, 2.0, 3.0]), top_k=2)
        tensor([0.0000, 0.2689, 0.7311])
    """
    if (
        None is dtype is mask is bias is softcap is top_k is top_p is min_p is out
        and should_use_native_softmax(input, dim, temperature, False)
    ):
        return input.softmax(-1 if dim is None else dim)
    if has_tensor_like(input, temperature, mask, bias, top_k, top_p, min_p, out):
        return dispatch_tensor_like(softmax, locals())
    filters = None if None is top_k is top_p is min_p else (top_k, top_p, min_p)
    return fused_softmax(input, dim, dtype, temperature, mask, bias, out, False, softcap, filters)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes the logarithm of `softmax` directly, so that small probabilities do not underflow.

    Args:
        input: Logits, of any shape.
        dim: The dimension of the classes. Default: the last, if `input` has at most two.
        dtype: The result's dtype. `input` is cast to it first.
        temperature: A positive number, or a tensor with one value per row.
        mask: Boolean, broadcasts to `input`. An entry that is False has value -inf and gradient 0.
        bias: Floating point, broadcasts to `input`. An entry whose bias is -inf is masked.
        softcap: Applies `softcap * tanh(input / softcap)` before the temperature.
        top_k: As in `sample`. The three filters need the classes last. They mask the classes that
            they remove, and the gradient treats the kept set as constant.
        top_p: As in `sample`.
        min_p: As in `sample`.
        out: The tensor to write the result to.

    Returns:
        Log-probabilities in the shape of `input`.

    Example::

        >>> fs.log_softmax(torch.tensor([0.0, 200.0]))
        tensor([-200.,    0.])
    """
    if (
        None is dtype is mask is bias is softcap is top_k is top_p is min_p is out
        and should_use_native_softmax(input, dim, temperature, True)
    ):
        return input.log_softmax(-1 if dim is None else dim)
    if has_tensor_like(input, temperature, mask, bias, top_k, top_p, min_p, out):
        return dispatch_tensor_like(log_softmax, locals())
    filters = None if None is top_k is top_p is min_p else (top_k, top_p, min_p)
    return fused_softmax(input, dim, dtype, temperature, mask, bias, out, True, softcap, filters)


def fused_softmax(
    input: Tensor,
    dim: int | None,
    dtype: torch.dtype | None,
    temperature: float | Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    log: bool,
    softcap: float | None = None,
    filters: tuple[Any, Any, Any] | None = None,
) -> Tensor:
    """Runs softmax or log-softmax on the kernels at any size. `filters` is top-k, top-p, min-p."""
    if out is not None:
        checks.check_tensor("input", input)
        dtype = input.dtype if dtype is None else dtype
        checks.check_float_dtype("input" if dtype is input.dtype else "dtype", dtype)
        checks.check_out(out, input, dtype)
    temperature_number, temperatures = split_number_or_tensor(temperature)
    options = fused_softmax, dim, type(dim), dtype, temperature_number, log, softcap
    arguments = input, mask, temperatures, bias
    key: CallKey = options, arguments
    if filters is not None:
        filter_options, filter_tensors = split_filters(*filters)
        key = options + filter_options, arguments + filter_tensors
    if (call := lookup_call(key)) is None:
        logits, spec = _check_arguments(input, dim, dtype, temperature, mask, bias, log, softcap)
        if input.ndim == 0:
            x = logits.x
            y = fused_softmax(x, 0, dtype, temperature, mask, bias, None, log, softcap, filters)[0]
        elif filters is not None:
            y = _dispatch_filtered(logits, spec, filters, key)
        elif checks.has_dtensor(*logits):
            from ..dtensor import operations as dtensor

            y = dtensor.compute_softmax(logits, spec)
        else:
            y = dispatch_softmax(logits, spec, key, out)
    elif filters is None:
        y = run_softmax(call, arguments, out)
    else:
        y = run_filtered_softmax(call, arguments, filter_tensors)
    # Unlike `copy_`, this follows PyTorch's rules for `out`: it resizes, and rejects autograd.
    return y if out is None or y is out else torch.add(y, 0, out=out)


def _check_arguments(
    x: Tensor,
    dim: int | None,
    dtype: torch.dtype | None,
    temperature: float | Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    log: bool,
    softcap: float | None,
) -> tuple[SoftmaxInputs, SoftmaxSpec]:
    """A 0-dim `x` becomes a row of one class."""
    checks.check_tensor("input", x)
    dim = checks.check_dim(dim, x.ndim)
    if dtype is not None:
        checks.check_float_dtype("dtype", dtype)
        x = x if x.dtype in FLOAT_DTYPES else x.to(dtype)
    checks.check_float_dtype("input", x.dtype)
    x, dtype = x if x.ndim else x[None], dtype or get_softmax_dtype(x)
    mask = None if mask is None else checks.check_mask(mask, x)
    scale, temperatures = checks.check_temperature(temperature, x, dim, dtype)
    bias = None if bias is None else checks.check_bias(bias, x)
    spec = SoftmaxSpec(
        dim, state.forced_backend, dtype, log, scale, checks.check_softcap(softcap, dtype)
    )
    return SoftmaxInputs(x, mask, temperatures, bias), spec


def _dispatch_filtered(
    logits: SoftmaxInputs, spec: SoftmaxSpec, settings: tuple[Any, Any, Any], key: CallKey | None
) -> Tensor:
    x, mask, temperature, bias = logits
    if spec.dim != x.ndim - 1:
        raise ValueError(
            f"top_k, top_p and min_p need the classes last, got dim={spec.dim} for an input of "
            f"{x.ndim} dimensions"
        )
    if torch.promote_types(x.dtype, spec.dtype) != spec.dtype:  # the kernel does not round `x`
        logits = SoftmaxInputs(x.to(spec.dtype), mask, temperature, bias)
    filters, values = check_filters(*settings, x)
    select_spec = SelectSpec(spec.backend, spec.dtype, spec.scale, *values, spec.softcap, spec.log)
    if not checks.has_dtensor(*logits, *filters):
        return dispatch_filtered_softmax(logits, filters, select_spec, key)
    from ..dtensor.shards import Shards

    shards = Shards((*logits, *filters), spec.dim, gather_classes=True)
    y = dispatch_filtered_softmax(shards.to_local(logits), shards.to_local(filters), select_spec)
    return shards.wrap_elements(y)
