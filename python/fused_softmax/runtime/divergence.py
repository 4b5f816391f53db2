"""Launches the kernels for a divergence and its gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import (
    DIVERGENCE_AND_GRADS,
    DIVERGENCE_BACKWARD,
    DIVERGENCE_FORWARD,
    CompileFlags,
    DivergenceAndGrads,
    DivergenceGrad,
    DivergenceInputGrads,
    DivergenceInputs,
    DivergenceNormalizers,
    DivergenceStats,
    Scalars,
    require_tensor,
)

from .allocate import META, empty_temperature_gradient
from .call_cache import Call, bind_call
from .launch_cache import get_entry, get_output_key

NO_NORMALIZERS = DivergenceNormalizers()


class DivergenceSpec(NamedTuple):
    dim: int
    backend: str  # "" selects the device's default
    dtype: torch.dtype  # of the result
    scale: float  # the reciprocal of a temperature that is a number
    softcap: float  # 0 for none
    teacher_softcap: float
    beta: float  # less than 1: the public functions compute the reverse KL by swapping the sides

    def get_scalars(self) -> Scalars:
        return Scalars(
            self.scale,
            self.softcap,
            teacher_softcap=self.teacher_softcap,
            student_coefficient=1 - self.beta if self.beta else 0.0,
            teacher_coefficient=self.beta or 1.0,
        )

    def get_flags(self) -> CompileFlags:
        return CompileFlags(
            scaled=self.scale != 1,
            capped=self.softcap != 0,
            teacher_capped=self.teacher_softcap != 0,
            use_mixture=self.beta != 0,
        )


class DivergenceGradMask(NamedTuple):
    """Which of the `DivergenceInputGrads` to compute."""

    x: bool
    teacher: bool
    temperature: bool


def bind_divergence_forward(
    pair: DivergenceInputs, spec: DivergenceSpec, normalizers: DivergenceNormalizers
) -> Call:
    entry = get_entry(
        DIVERGENCE_FORWARD,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (pair, normalizers),
        spec.dtype,
        lambda: empty_divergence_stats(pair, spec, META),
    )
    return bind_call(entry, spec.get_scalars(), spec)


def compute_divergence_stats(
    pair: DivergenceInputs, spec: DivergenceSpec, normalizers: DivergenceNormalizers
) -> DivergenceStats:
    return DivergenceStats._make(
        bind_divergence_forward(pair, spec, normalizers).run(pair + normalizers)
    )


def empty_divergence_stats(
    pair: DivergenceInputs, spec: DivergenceSpec, device: torch.device | None = None
) -> DivergenceStats:
    row_shape = *pair.x.shape[: spec.dim], *pair.x.shape[spec.dim + 1 :]
    return DivergenceStats._make(
        pair.x.new_empty(row_shape, dtype=spec.dtype, device=device)
        for _ in DivergenceStats._fields
    )


def bind_divergence_backward(
    pair: DivergenceInputs,
    stats: DivergenceStats,
    grad: Tensor,
    spec: DivergenceSpec,
    grad_mask: DivergenceGradMask,
    into: tuple[Tensor | None, Tensor | None] | None = None,
) -> Call:
    """`into` has the output for each side in `grad_mask`, which may be that side's logits."""
    into_key = into and (get_output_key(into[0], pair.x), get_output_key(into[1], pair.teacher))

    def describe_outputs() -> DivergenceInputGrads:
        grads = empty_divergence_gradients(pair, grad_mask, META)
        return DivergenceInputGrads(*into, grads.temperature) if into else grads

    entry = get_entry(
        DIVERGENCE_BACKWARD,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (pair, stats, DivergenceGrad(grad)),
        (grad_mask, into_key),
        describe_outputs,
    )
    return bind_call(entry, spec.get_scalars(), spec)


def compute_divergence_grads(
    pair: DivergenceInputs,
    stats: DivergenceStats,
    grad: Tensor,
    spec: DivergenceSpec,
    grad_mask: DivergenceGradMask,
    into: tuple[Tensor | None, Tensor | None],
) -> DivergenceInputGrads:
    call = bind_divergence_backward(pair, stats, grad, spec, grad_mask, into)
    return DivergenceInputGrads._make(call.run((*pair, *stats, grad), into))


def compute_divergence_and_grads(
    pair: DivergenceInputs,
    grad: Tensor,
    spec: DivergenceSpec,
    grad_mask: DivergenceGradMask,
    into: tuple[Tensor | None, Tensor | None],
) -> DivergenceAndGrads:
    """Runs forward and backward as one kernel. `into` is as in `bind_divergence_backward`."""

    def describe_outputs() -> DivergenceAndGrads:
        d_temperature = empty_temperature_gradient(pair.temperature, grad_mask.temperature, META)
        divergence = empty_divergence_stats(pair, spec, META).divergence
        return DivergenceAndGrads(*into, d_temperature, require_tensor(divergence))

    into_key = get_output_key(into[0], pair.x), get_output_key(into[1], pair.teacher)
    entry = get_entry(
        DIVERGENCE_AND_GRADS,
        spec.dim,
        spec.backend,
        spec.get_flags(),
        (pair, DivergenceGrad(grad)),
        (spec.dtype, grad_mask, into_key),
        describe_outputs,
    )
    return DivergenceAndGrads._make(entry.run(spec.get_scalars(), (*pair, grad), into))


def empty_divergence_gradients(
    pair: DivergenceInputs, grad_mask: DivergenceGradMask, device: torch.device | None = None
) -> DivergenceInputGrads:
    return DivergenceInputGrads(
        torch.empty_like(pair.x, device=device) if grad_mask.x else None,
        torch.empty_like(pair.teacher, device=device) if grad_mask.teacher else None,
        empty_temperature_gradient(pair.temperature, grad_mask.temperature, device),
    )
