"""Workloads in which one timed call runs many shapes, none of which is in our call cache."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_softmax as fs
from fused_softmax.runtime import call_cache

from ..harness.workload import Case, Workload
from . import logits
from .cases import DYNAMIC_SHAPE_COUNT


def _run_key_lengths(softmax: Callable, x: Tensor, mask: Tensor, **_: Tensor) -> Tensor:
    """Grows the key length by one per step. If `x` is 4-D, its first size is the layer count."""
    layer_count, x = (len(x), x[0]) if x.ndim == 4 else (1, x)
    for length in range(x.shape[-1] - DYNAMIC_SHAPE_COUNT, x.shape[-1]):
        scores = x.view(-1)[: x.numel() // x.shape[-1] * length].view(*x.shape[:-1], length)
        key_mask = mask.view(-1)[:length]
        for _layer in range(layer_count):
            output = softmax(scores, key_mask)
    return output


def _run_batch_sizes(loss: Callable, x: Tensor, target: Tensor, **_: Tensor) -> tuple[Tensor, ...]:
    for row_count in range(len(x) - DYNAMIC_SHAPE_COUNT, len(x)):
        batch = x.detach()[:row_count].requires_grad_()
        grads = torch.autograd.grad(loss(batch, target[:row_count]), batch)
    return grads


def make_workload(case: Case) -> Workload:
    run_shapes, ours, native = _run_batch_sizes, fs.cross_entropy, F.cross_entropy
    if case.function == "temperature, mask":
        run_shapes, ours, native = (
            _run_key_lengths,
            lambda x, mask: fs.softmax(x, -1, temperature=8.0, mask=mask),
            lambda x, mask: (x / 8).where(mask, -torch.inf).softmax(-1),
        )

    def run_uncached(**inputs: Tensor) -> object:
        call_cache.clear_caches()  # the call refills them, so "cached shapes" always hits
        return run_shapes(ours, **inputs)

    implementations = {
        "ours": run_uncached,
        "PyTorch": partial(run_shapes, native),
        "compiled": partial(run_shapes, torch.compile(lambda *args: native(*args), dynamic=True)),
    }
    lower_bounds = {"cached shapes": partial(run_shapes, ours)}
    return Workload(logits.make_inputs(case), implementations, time_lower_bounds=lower_bounds)
