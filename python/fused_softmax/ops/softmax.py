"""Softmax and log-softmax. Backward reads the saved output, and not the logits."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.reference import softmax as reference
from fused_softmax_kernels.signatures import (
    Record,
    SoftmaxBackwardInputs,
    SoftmaxInputs,
    require_tensor,
)

from ..runtime.call_cache import Call, CallKey, cache_call, run_cached_backward
from ..runtime.dispatch import CUSTOM_OP, DECOMPOSITION, EAGER, needs_grad, select_dispatch_path
from ..runtime.operand_checks import check_storage, check_storages, get_extent
from ..runtime.softmax import (
    SoftmaxGradSpec,
    SoftmaxSpec,
    bind_softmax_backward,
    bind_softmax_forward,
    empty_softmax,
    empty_softmax_gradients,
)
from ..runtime.thresholds import should_decompose_in_compile
from ..runtime.torch_private import Function
from .decomposition_gradients import needs_decomposition
from .registration import register_operator

_TEMPERATURE_INDEX, _BIAS_INDEX = map(SoftmaxInputs._fields.index, ("temperature", "bias"))


def dispatch_softmax(
    logits: SoftmaxInputs, spec: SoftmaxSpec, key: CallKey | None = None, out: Tensor | None = None
) -> Tensor:
    """An eager call is cached under `key`. Returns `out` only if the kernel wrote it."""
    dispatch_path = select_dispatch_path(logits)
    if dispatch_path is DECOMPOSITION or (
        dispatch_path is CUSTOM_OP
        and should_decompose_in_compile(logits.x, logits.temperature, spec.backend)
    ):
        return reference.softmax_forward(logits, spec.dim, spec.get_scalars(), spec.log, spec.dtype)
    if dispatch_path is CUSTOM_OP:
        return _FORWARD_OPERATOR(*logits, *spec)
    call = bind_softmax_forward(logits, spec)
    cache_call(key, call, logits)
    return run_softmax(call, logits, out)


def run_softmax(call: Call, logits: Record, out: Tensor | None) -> Tensor:
    """The eager path. `logits` has the fields of `SoftmaxInputs`."""
    if needs_grad(logits):
        return SoftmaxFunction.apply(*call.broadcast(logits), call)
    if out is None or not _can_write_output(out, logits):
        return call.run(logits)[0]
    check_storage(out)
    call.run(logits, (out,))
    torch.autograd.graph.increment_version(out)
    return out


def _can_write_output(out: Tensor, logits: Record) -> bool:
    """Whether `out` is like a new result, and overlaps no input."""
    return (
        select_dispatch_path((out,)) is EAGER
        and not needs_grad((out,))
        and out.shape == require_tensor(logits[0]).shape
        and out.is_contiguous()
        and not any(t is not None and _has_overlap(t, out) for t in logits)
    )


def _has_overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + get_extent(b) and b.data_ptr() < a.data_ptr() + get_extent(
        a
    )


class SoftmaxFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        temperature: Tensor | None,
        bias: Tensor | None,
        call: Call,
    ) -> Tensor:
        logits = x, mask, temperature, bias
        (y,) = call.run(logits)
        save_context(ctx, y, logits, call.spec, call)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return *run_backward(ctx, grad), None


def save_context(
    ctx: Any, y: Tensor, logits: Any, spec: SoftmaxSpec, call: Call | None = None
) -> None:
    x, mask, temperature, bias = logits
    needs_x = spec.softcap or (temperature is not None and temperature.requires_grad)
    ctx.save_for_backward(y, x if needs_x else None, mask, temperature, bias)
    ctx.settings = spec, x.dtype, call
    ctx.set_materialize_grads(False)


def run_backward(
    ctx: Any, grad: Tensor | None, is_filtered: bool = False
) -> tuple[Tensor | None, ...]:
    """Returns gradients of the `SoftmaxInputs`. `is_filtered` masks classes of probability 0."""
    if grad is None:
        return None, None, None, None
    y, x, mask, temperature, bias = ctx.saved_tensors
    spec, x_dtype, call = ctx.settings
    if is_filtered:
        check_storages((y,))
        mask = y != (-inf if spec.log else 0)
    saved = y, grad, x, mask, temperature, bias
    needs_input_grad = ctx.needs_input_grad
    needed = needs_input_grad[_TEMPERATURE_INDEX], needs_input_grad[_BIAS_INDEX]
    grads, key = run_cached_backward(call, needed, saved)
    if grads is None:
        grad_spec = SoftmaxGradSpec(x_dtype, *needed)
        grads = _dispatch_backward(SoftmaxBackwardInputs(*saved), spec, grad_spec, key)
    d_x, d_temperature, d_bias = grads
    return d_x, None, d_temperature, d_bias


def _dispatch_backward(
    saved: SoftmaxBackwardInputs, spec: SoftmaxSpec, grad_spec: SoftmaxGradSpec, key: CallKey | None
) -> Sequence[Tensor | None]:
    dispatch_path = select_dispatch_path((saved.grad,))
    if needs_decomposition(dispatch_path):
        check_storages(saved)
        return reference.softmax_backward(saved, spec.dim, spec.get_scalars(), spec.log)
    if dispatch_path is CUSTOM_OP:
        return _BACKWARD_OPERATOR(*saved, *spec, *grad_spec)
    call = bind_softmax_backward(saved, spec, grad_spec)
    cache_call(key, call, saved)
    return call.run(saved)


_FORWARD_OPERATOR = register_operator(
    "softmax_forward", bind_softmax_forward, empty_softmax, save_context, run_backward
)
_BACKWARD_OPERATOR = register_operator(
    "softmax_backward", bind_softmax_backward, empty_softmax_gradients
)
