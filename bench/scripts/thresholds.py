"""Times small GPU softmaxes on our kernels and on PyTorch's, to set `runtime/thresholds.py`.

Each cell is PyTorch's wall time over that of our kernels. A star marks a size that falls back
to PyTorch by default; the number after the slash is then the default call's ratio.
"""

import itertools
from collections.abc import Callable

import torch

import fused_softmax as fs
from fused_softmax.runtime.thresholds import should_use_native_softmax

from ..harness.device import DEVICE, limit_items, limit_shape
from ..harness.parallel import precompile_jobs
from ..harness.timing import Schedule, compute_ratios, time_calls

SCHEDULE = Schedule(min_rounds=5, max_rounds=5, measures_device_time=False)
SIZE_EXPONENTS = limit_items((12, 16, 18, 19, 20, 21, 22, 23, 24, 25))
# The class count, and the size of the dimensions after the classes.
ROW_SHAPES = [
    *((count, 1) for count in (2, 10, 64, 197, 1000, 2048, 4096, 10_000, 32_000, 128_256)),
    *((2, 4096), (21, 4096), (150, 1024), (1000, 64), (64, 8), (8000, 16)),
]
JOBS = list(itertools.product(ROW_SHAPES, (torch.float32, torch.bfloat16), (False, True)))


def make_calls(job: tuple, exponent: int) -> tuple[torch.Tensor, Callable, Callable]:
    """Returns the input, our call and PyTorch's."""
    (class_count, inner_size), dtype, has_backward = job
    shape = max((1 << exponent) // (class_count * inner_size), 1), class_count, inner_size
    x = torch.randn(limit_shape(shape[: 2 + (inner_size > 1)]), dtype=dtype, device=DEVICE)
    grad = torch.randn_like(x.requires_grad_(has_backward))

    def make_call(softmax: Callable) -> Callable:
        if has_backward:
            return lambda: torch.autograd.grad(softmax(x, 1), x, grad)
        return lambda: softmax(x, 1)

    return x, make_call(fs.softmax), make_call(torch.softmax)


def compile_job(job: tuple) -> None:
    with fs.backend("triton"):
        for exponent in SIZE_EXPONENTS:
            make_calls(job, exponent)[1]()


def measure_ratio(ours: Callable, native: Callable) -> float:
    timer = time_calls({"ours": ours, "PyTorch": native}, SCHEDULE)
    return compute_ratios(timer.wall_seconds)["PyTorch"][1]


def main() -> None:
    precompile_jobs(compile_job, JOBS)
    print("classes", "inner", "dtype", "backward", *(f"2^{n}" for n in SIZE_EXPONENTS), sep="\t")
    for job in limit_items(JOBS):
        cells = []
        for exponent in SIZE_EXPONENTS:
            x, ours, native = make_calls(job, exponent)
            with fs.backend("triton"):
                cells.append(f"{measure_ratio(ours, native):.2f}")
            if should_use_native_softmax(x, 1, 1.0, False):
                cells[-1] += f"*/{measure_ratio(ours, native):.2f}"
        print(*job[0], str(job[1]).removeprefix("torch."), job[2], *cells, sep="\t", flush=True)


if __name__ == "__main__":
    main()
