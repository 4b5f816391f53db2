"""Varies one field of the GPU's `Tuning` at a time, and prints fractions of a copy's bandwidth.

A column that beats "default" belongs in `Tuning`. The arguments, if any, are the fields to vary.
"""

import itertools
import sys
from collections.abc import Callable

import torch
import triton
from packaging.version import Version

import fused_softmax as fs
from fused_softmax.runtime import call_cache
from fused_softmax_kernels.gpu import launch
from fused_softmax_kernels.gpu.plan import Tuning

from ..harness.device import DEVICE, limit_items, limit_shape
from ..harness.parallel import precompile_jobs
from ..harness.timing import Schedule, compute_ratios, time_calls

ALTERNATIVES = {
    "base_elements_per_thread": (16, 64),
    "min_elements_per_thread": (8, 32),
    "num_warps": (2, 8),
    "max_elements_per_program": (16384,),
    "two_pass_num_warps": (16,),
    "programs_per_sm": (1, 4),
    "min_specialized_numel": (1 << 62,),
}
if Version(triton.__version__) >= Version("3.9"):  # older compilers crash on clusters
    ALTERNATIVES["num_ctas"] = (8, 16)
SHAPES = [
    *((1 << 24, 10), (1 << 20, 197), (1 << 18, 1000), (1 << 16, 4096), (1 << 14, 16_384)),
    *((8192, 32_000), (4096, 50_257), (2048, 128_256), (1024, 262_144), (4, 128_256)),
    *((16, 21, 1 << 19), (16, 150, 62_500)),
]
SCHEDULE = Schedule(max_rounds=3, max_batch_calls=3)
# The number of tensors of the input's size that each kernel reads or writes.
PASS_COUNTS = {
    "softmax_forward": 2,
    "softmax_backward": 3,
    "row_stats_forward": 1,
    "row_stats_backward": 2,
}

type Job = tuple[tuple[int, ...], torch.dtype, Tuning]


def make_calls(job: Job) -> dict[str, Callable]:
    """Applies the job's tuning. Returns a copy, and a call of each kernel in `PASS_COUNTS`."""
    shape, dtype, launch.TUNING = job
    call_cache.clear_caches()
    x = torch.randn(limit_shape(shape), dtype=dtype, device=DEVICE)
    leaf, target = x.detach().requires_grad_(), torch.zeros_like(x[:, 0], dtype=torch.long)
    y, loss = fs.softmax(leaf, 1), fs.cross_entropy(leaf, target)
    return {
        "copy": x.clone,
        "softmax_forward": lambda: fs.softmax(x, 1),
        "softmax_backward": lambda: torch.autograd.grad(y, leaf, x, retain_graph=True),
        "row_stats_forward": lambda: fs.cross_entropy(x, target),
        "row_stats_backward": lambda: torch.autograd.grad(loss, leaf, retain_graph=True),
    }


def compile_job(job: Job) -> None:
    with fs.backend("triton"):
        for call in make_calls(job).values():
            call()


def measure_copy_fractions(job: Job) -> dict[str, float]:
    with fs.backend("triton"):
        ratios = compute_ratios(time_calls(make_calls(job), SCHEDULE).device_seconds, "copy")
    return {name: count / 2 / ratios[name][1] for name, count in PASS_COUNTS.items()}


def main() -> None:
    tunings = {"default": Tuning()}
    for field in sys.argv[1:] or limit_items(list(ALTERNATIVES)):
        tunings |= {f"{field}={value}": Tuning(**{field: value}) for value in ALTERNATIVES[field]}
    inputs = list(itertools.product(limit_items(SHAPES), (torch.bfloat16, torch.float32)))
    precompile_jobs(compile_job, [(*pair, t) for t in tunings.values() for pair in inputs])
    print("shape", "dtype", "kernel", *tunings, sep="\t")
    for shape, dtype in inputs:
        columns = [measure_copy_fractions((shape, dtype, tuning)) for tuning in tunings.values()]
        for name in PASS_COUNTS:
            print(shape, dtype, name, *(f"{c[name]:.2f}" for c in columns), sep="\t", flush=True)


if __name__ == "__main__":
    main()
