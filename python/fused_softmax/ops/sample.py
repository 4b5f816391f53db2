"""Sampling. It has no gradient, and no operand may require one."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.reference import select as reference
from fused_softmax_kernels.signatures import (
    Filters,
    RandomSource,
    Record,
    SoftmaxInputs,
)

from ..runtime.backends import select_default_backend
from ..runtime.call_cache import Call, CallKey, cache_call
from ..runtime.dispatch import DECOMPOSITION, EAGER, select_dispatch_path
from ..runtime.random import draw_random_bits, is_capturing, reserve_counter
from ..runtime.select import SelectSpec, bind_sample, empty_sample_output, select_backend
from ..runtime.value_checks import check_sampled_indices
from .registration import register_operator


def dispatch_sample(
    logits: SoftmaxInputs,
    filters: Filters,
    random: RandomSource,
    spec: SelectSpec,
    offset: int,
    generator: torch.Generator | None,
    key: CallKey | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the fields of `SampleOutput`. An eager call is cached under `key`.

    `generator` applies if `random` has neither seeds nor bits, and `offset` if it has only seeds.
    """
    x, (seed, offsets, bits) = logits.x, random
    dispatch_path = select_dispatch_path((*logits, *filters, *random))
    if dispatch_path is EAGER:
        if seed is None and bits is None and not _can_kernel_use_generator(x, spec):
            placeholder = x.new_empty(x.shape[:-1], dtype=torch.int64)  # describes the bits
            call = bind_sample(logits, filters, RandomSource(bits=placeholder), spec)
        else:
            call = bind_sample(logits, filters, random, spec)
        cache_call(None if is_capturing(x) else key, call, (*logits, *filters, *random))
        return run_sample(call, logits, filters, random, offset, generator)
    if seed is not None and offsets is None:  # or each new `offset` would compile again
        random = RandomSource(seed, torch.full_like(seed, offset))
    elif seed is None and bits is None:
        random = RandomSource(bits=draw_random_bits(x, generator))
    if dispatch_path is DECOMPOSITION:
        return reference.sample(logits, filters, random, spec.get_scalars())
    return _OPERATOR(*logits, *filters, *random, *spec)


def _can_kernel_use_generator(x: Tensor, spec: SelectSpec) -> bool:
    """The Triton kernel can compute a CUDA generator's numbers itself, which saves a launch."""
    if not x.is_cuda or is_capturing(x) or x.numel() == 0:
        return False
    return (select_backend(x, spec) or select_default_backend(x.device)) == "triton"


def run_sample(
    call: Call,
    logits: Any,
    filters: Record,
    random: Record,
    offset: int = 0,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The eager path, given the fields of `SoftmaxInputs`, `Filters` and `RandomSource`."""
    (seed, _, bits), scalars, takes_bits = random, call.scalars, call.spec
    if seed is not None:
        scalars = scalars._replace(offset=offset) if offset else scalars
    elif not takes_bits:
        key, counter = reserve_counter(logits[0], generator)
        scalars = scalars._replace(seed=key, offset=counter)
    elif bits is None:
        random = None, None, draw_random_bits(logits[0], generator)
    assert call.entry is not None
    indices, log_probs = call.entry.run(scalars, logits + filters + random)
    if not call.entry.launch.checks_settings:
        check_sampled_indices(indices, logits, filters)
    return indices, log_probs


def _bind_operator(
    logits: SoftmaxInputs, filters: Filters, random: RandomSource, spec: SelectSpec
) -> Call:
    call = bind_sample(logits, filters, random, spec)

    def run(operands: Record) -> tuple[Tensor, Tensor]:
        x, mask, temperature, bias, top_k, top_p, min_p, seed, offset, bits = operands
        logits, filters = (x, mask, temperature, bias), (top_k, top_p, min_p)
        return run_sample(call, logits, filters, (seed, offset, bits))

    return Call(run, spec, call.entry)


_OPERATOR = register_operator("sample", _bind_operator, empty_sample_output)
