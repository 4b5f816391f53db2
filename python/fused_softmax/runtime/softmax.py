"""Launches the softmax kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import (
    SOFTMAX_BACKWARD,
    SOFTMAX_FORWARD,
    CompileFlags,
    Scalars,
    SoftmaxBackwardInputs,
    SoftmaxGrads,
    SoftmaxInputs,
    SoftmaxOutput,
    require_tensor,
)

from .allocate import META, empty_temperature_gradient
from .call_cache import Call, bind_call
from .launch_cache import get_entry


class SoftmaxSpec(NamedTuple):
    dim: int
    backend: str  # "" selects the device's default
    dtype: torch.dtype  # of the result
    log: bool
    scale: float  # the reciprocal of a temperature that is a number
    softcap: float  # 0 for none

    def get_scalars(self) -> Scalars:
        return Scalars(self.scale, self.softcap)

    def get_flags(self) -> CompileFlags:
        return CompileFlags(self.log, self.scale != 1, self.softcap != 0)


class SoftmaxGradSpec(NamedTuple):
    x_dtype: torch.dtype
    needs_temperature_grad: bool
    needs_bias_grad: bool


def bind_softmax_forward(logits: SoftmaxInputs, spec: SoftmaxSpec) -> Call:
    entry = get_entry(
        SOFTMAX_FORWARD,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (logits,),
        spec.dtype,
        lambda: SoftmaxOutput(empty_softmax(logits, spec, META)),
    )
    return bind_call(entry, spec.get_scalars(), spec)


def empty_softmax(
    logits: SoftmaxInputs, spec: SoftmaxSpec, device: torch.device | None = None
) -> Tensor:
    return logits.x.new_empty(logits.x.shape, dtype=spec.dtype, device=device)


def bind_softmax_backward(
    saved: SoftmaxBackwardInputs, spec: SoftmaxSpec, grad_spec: SoftmaxGradSpec
) -> Call:
    entry = get_entry(
        SOFTMAX_BACKWARD,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (saved,),
        grad_spec,
        lambda: empty_softmax_gradients(saved, spec, grad_spec, META),
    )
    return bind_call(entry, spec.get_scalars(), spec)


def empty_softmax_gradients(
    saved: SoftmaxBackwardInputs,
    spec: SoftmaxSpec,
    grad_spec: SoftmaxGradSpec,
    device: torch.device | None = None,
) -> SoftmaxGrads:
    x_dtype, needs_temperature_grad, needs_bias_grad = grad_spec
    d_x, d_bias = torch.empty_like(saved.y, dtype=x_dtype, device=device), None
    if needs_bias_grad:
        d_bias = torch.empty_like(saved.y, dtype=require_tensor(saved.bias).dtype, device=device)
    d_temperature = empty_temperature_gradient(saved.temperature, needs_temperature_grad, device)
    return SoftmaxGrads(d_x, d_temperature, d_bias)
