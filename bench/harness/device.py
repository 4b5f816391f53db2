"""Selects where the benchmarks run: on the GPU, on the CPU, or as a smoke test of the GPU run.

With SMOKE_TEST=1, the GPU cases run on tiny CPU tensors, and our kernels in Triton's interpreter.
bench/gpu.sh sets up the environment for that.
"""

import os
from collections.abc import Sequence

import torch

SMOKE_TEST = os.environ.get("SMOKE_TEST") == "1"
USE_CUDA = torch.cuda.is_available() and not SMOKE_TEST
IS_GPU_RUN = USE_CUDA or SMOKE_TEST  # selects the GPU's cases, baselines and report
DEVICE = torch.device("cuda" if USE_CUDA else "cpu")

synchronize = torch.get_device_module(DEVICE).synchronize

if SMOKE_TEST:
    from support import interpreter

    interpreter.patch_interpreter()


def limit_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns `shape`, with each size capped at 8 in a smoke test."""
    return tuple(min(size, 8) for size in shape) if SMOKE_TEST else shape


def limit_items[T](items: Sequence[T]) -> Sequence[T]:
    """Returns `items`, or only the first of them in a smoke test."""
    return items[:1] if SMOKE_TEST else items
