"""Launches the kernels for top-k, the filters and sampling. The classes are last."""

import functools
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.reference.softmax import apply_bias
from fused_softmax_kernels.signatures import (
    FILTERED_SOFTMAX,
    MAX_SELECTION_CLASSES,
    SAMPLE,
    TOPK,
    CompileFlags,
    Filters,
    Labels,
    RandomSource,
    RequestedStats,
    SampleOutput,
    Scalars,
    SoftmaxInputs,
    SoftmaxOutput,
    TopkOutput,
)

from .allocate import META
from .call_cache import Call, bind_call
from .launch_cache import get_entry
from .ranking import rank_classes
from .row_stats import StatsSpec, compute_row_stats

MAX_SMALL_K = 12  # up to this, a CPU finds each result by another pass over several narrow rows
# The kernels' work grows as the square of k, so beyond these PyTorch's operators rank.
MAX_CPU_K, MAX_GPU_K = 2048, 256


class SelectSpec(NamedTuple):
    backend: str  # "" selects the device's default
    dtype: torch.dtype  # of the floating-point result
    scale: float  # the reciprocal of a temperature that is a number; inf for 0
    top_k: int
    top_p: float = 1.0
    min_p: float = 0.0
    softcap: float = 0.0  # 0 for none
    log: bool = False  # for the filtered softmax

    def get_scalars(self) -> Scalars:
        return Scalars(
            self.scale, self.softcap, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p
        )

    def get_flags(self, filters: Filters) -> CompileFlags:
        return CompileFlags(
            log=self.log,
            scaled=self.scale != 1,
            capped=self.softcap != 0,
            has_top_k=filters.top_k is not None or self.top_k != 0,
            has_top_p=filters.top_p is not None or self.top_p != 1,
            has_min_p=filters.min_p is not None or self.min_p != 0,
        )


def select_backend(x: Tensor, spec: SelectSpec) -> str:
    return spec.backend if x.shape[-1] <= MAX_SELECTION_CLASSES else "torch"


def bind_topk(logits: SoftmaxInputs, spec: SelectSpec) -> Call:
    max_k = MAX_CPU_K if logits.x.is_cpu and spec.backend != "triton" else MAX_GPU_K
    if spec.top_k > max_k or logits.x.shape[-1] > MAX_SELECTION_CLASSES:
        return Call(functools.partial(_compute_large_topk, spec), spec)
    entry = get_entry(
        TOPK,
        logits.x.ndim - 1,
        select_backend(logits.x, spec),
        CompileFlags(scaled=spec.scale != 1, has_large_k=spec.top_k > MAX_SMALL_K),
        (logits,),
        spec.top_k,
        lambda: empty_topk_output(logits, spec, META),
    )
    return bind_call(entry, spec.get_scalars(), spec)


def _compute_large_topk(spec: SelectSpec, operands: Any) -> TopkOutput:
    """A kernel computes each row's max and sum, and PyTorch's operators rank the classes."""
    inputs = SoftmaxInputs._make(operands)
    dim = inputs.x.ndim - 1
    logits, scalars = apply_bias(inputs, dim, spec.get_scalars(), inputs.x.dtype)
    x, mask, temperature = logits
    stats_spec = StatsSpec(dim, spec.backend, spec.dtype, scalars.scale)
    stats = compute_row_stats(logits, Labels(), stats_spec, RequestedStats())
    indices = rank_classes(x if mask is None else x.where(mask, -inf), spec.top_k)
    scale = scalars.scale if temperature is None else 1 / temperature[..., None]
    shifted_logits = x.gather(-1, indices) - stats.max_logit[..., None]
    log_probs = shifted_logits * scale - stats.sum_exp_m1.log1p()[..., None]
    if mask is not None:
        log_probs = log_probs.where(mask.gather(-1, indices), -inf)
    log_probs = log_probs.to(spec.dtype).contiguous()
    return TopkOutput(log_probs, indices, stats.max_logit, stats.sum_exp_m1)


def empty_topk_output(
    logits: SoftmaxInputs, spec: SelectSpec, device: torch.device | None = None
) -> TopkOutput:
    row_shape = logits.x.shape[:-1]
    log_probs = logits.x.new_empty((*row_shape, spec.top_k), dtype=spec.dtype, device=device)
    indices = log_probs.new_empty(log_probs.shape, dtype=torch.int64)
    return TopkOutput(
        log_probs, indices, log_probs.new_empty(row_shape), log_probs.new_empty(row_shape)
    )


def bind_filtered_softmax(logits: SoftmaxInputs, filters: Filters, spec: SelectSpec) -> Call:
    entry = get_entry(
        FILTERED_SOFTMAX,
        logits.x.ndim - 1,
        select_backend(logits.x, spec),
        spec.get_flags(filters),
        (logits, filters),
        spec.dtype,
        lambda: SoftmaxOutput(empty_filtered_softmax(logits, filters, spec, META)),
    )
    return bind_call(entry, spec.get_scalars(), spec)


def empty_filtered_softmax(
    logits: SoftmaxInputs, filters: Filters, spec: SelectSpec, device: torch.device | None = None
) -> Tensor:
    return logits.x.new_empty(logits.x.shape, dtype=spec.dtype, device=device)


def bind_sample(
    logits: SoftmaxInputs, filters: Filters, random: RandomSource, spec: SelectSpec
) -> Call:
    """The call's `spec` is whether it takes `RandomSource.bits`."""
    entry = get_entry(
        SAMPLE,
        logits.x.ndim - 1,
        select_backend(logits.x, spec),
        spec.get_flags(filters),
        (logits, filters, random),
        None,
        lambda: empty_sample_output(logits, filters, random, spec, META),
    )
    return bind_call(entry, spec.get_scalars(), random.bits is not None)


def empty_sample_output(
    logits: SoftmaxInputs,
    filters: Filters,
    random: RandomSource,
    spec: SelectSpec,
    device: torch.device | None = None,
) -> SampleOutput:
    indices = logits.x.new_empty(logits.x.shape[:-1], dtype=torch.int64, device=device)
    return SampleOutput(indices, indices.new_empty(indices.shape, dtype=spec.dtype))
