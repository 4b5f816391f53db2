"""Softmax over the classes that top-k, top-p and min-p keep.

Its backward is that of a softmax whose mask is the kept set, which it reads from the saved output.
"""

from typing import Any

from torch import Tensor

from fused_softmax_kernels.reference import select as reference
from fused_softmax_kernels.signatures import Filters, Record, SoftmaxInputs

from ..runtime.call_cache import Call, CallKey, cache_call
from ..runtime.dispatch import CUSTOM_OP, DECOMPOSITION, needs_grad, select_dispatch_path
from ..runtime.select import SelectSpec, bind_filtered_softmax, empty_filtered_softmax
from ..runtime.softmax import SoftmaxSpec
from ..runtime.torch_private import Function
from . import softmax
from .registration import register_operator


def dispatch_filtered_softmax(
    logits: SoftmaxInputs, filters: Filters, spec: SelectSpec, key: CallKey | None = None
) -> Tensor:
    """An eager call is cached under `key`."""
    operands = *logits, *filters
    dispatch_path = select_dispatch_path(operands)
    if dispatch_path is DECOMPOSITION:
        return reference.filtered_softmax(logits, filters, spec.get_scalars(), spec.log, spec.dtype)
    if dispatch_path is CUSTOM_OP:
        return _OPERATOR(*operands, *spec)
    call = bind_filtered_softmax(logits, filters, spec)
    cache_call(key, call, operands)
    return run_filtered_softmax(call, logits, filters)


def run_filtered_softmax(call: Call, logits: Record, filters: Record) -> Tensor:
    """The eager path, given the fields of `SoftmaxInputs` and `Filters`."""
    if needs_grad(logits):
        return FilteredSoftmaxFunction.apply(*call.broadcast(logits), filters, call)
    return call.run(logits + filters)[0]


class FilteredSoftmaxFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        temperature: Tensor | None,
        bias: Tensor | None,
        filters: Record,
        call: Call,
    ) -> Tensor:
        logits = SoftmaxInputs(x, mask, temperature, bias)
        (y,) = call.run(logits + filters)
        _save_context(ctx, y, logits, filters, call.spec)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_run_backward(ctx, grad), None, None


def _save_context(
    ctx: Any, y: Tensor, logits: SoftmaxInputs, filters: Record, spec: SelectSpec
) -> None:
    softmax_spec = SoftmaxSpec(
        y.ndim - 1, spec.backend, y.dtype, spec.log, spec.scale, spec.softcap
    )
    softmax.save_context(ctx, y, logits._replace(mask=None), softmax_spec)


def _run_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return softmax.run_backward(ctx, grad, is_filtered=True)


_OPERATOR = register_operator(
    "filtered_softmax", bind_filtered_softmax, empty_filtered_softmax, _save_context, _run_backward
)
