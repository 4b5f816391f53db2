"""Measures the host time of our GPU calls, as ratios within one run. It needs no GPU.

Triton's real launcher runs on a mock driver, and the tensors are allocated on the CPU. The exit
status is 1 if a figure is over its target.
"""

import operator
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

import fused_softmax as fs
from support.mock_cuda import MockDriver

from ..harness.timing import Schedule, compute_ratios, time_calls

SCHEDULE = Schedule(min_rounds=60, max_batch_calls=200)
# Each call's baseline, and the target for its time over that baseline's.
TARGETS = {
    "softmax": ("textbook", 0.5),
    "softmax with a mask and a temperature": ("textbook", 0.6),
    "topk": ("textbook", 1.0),
    "sample": ("textbook", 1.5),
    "mean loss with backward": ("autograd alone", 1.6),
    "... with label smoothing": ("autograd alone", 1.7),
    "... and z-loss": ("autograd alone", 1.7),
}
MAX_NATIVE_OVERHEAD_SECONDS = 1e-6  # for a call that falls back to PyTorch


def make_textbook_softmax() -> Callable:
    """Returns a softmax as Triton's tutorial writes it: allocate, then `kernel[grid](...)`."""
    import triton
    import triton.language as tl

    @triton.jit
    def softmax_kernel(y, x, y_stride, x_stride, class_count, BLOCK_SIZE: tl.constexpr):
        row, column = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
        u = tl.load(x + row * x_stride + column, column < class_count, -float("inf"))
        e = tl.exp(u - tl.max(u))
        tl.store(y + row * y_stride + column, e / tl.sum(e), column < class_count)

    def run_softmax(x: torch.Tensor) -> torch.Tensor:
        (row_count, class_count), y = x.shape, torch.empty_like(x)
        softmax_kernel[(row_count,)](
            y, x, y.stride(0), x.stride(0), class_count, BLOCK_SIZE=1024, enable_fp_fusion=True
        )
        return y

    return run_softmax


class NoLaunchFunction(torch.autograd.Function):
    """Has the autograd overhead of a loss with backward, and launches no kernel."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


def main() -> int:
    driver, textbook = MockDriver(), make_textbook_softmax()
    x, target = torch.zeros(64, 1000), torch.zeros(64, dtype=torch.long)
    leaf, mask = x.clone().requires_grad_(), torch.ones(1000, dtype=torch.bool)

    def make_loss_call(**options: float) -> Callable:
        return lambda: torch.autograd.grad(fs.cross_entropy(leaf, target, **options), leaf)

    calls = {
        "textbook": lambda: textbook(x),
        "autograd alone": lambda: torch.autograd.grad(NoLaunchFunction.apply(leaf), leaf),
        "softmax": lambda: fs.softmax(x, 1),
        "softmax with a mask and a temperature": lambda: fs.softmax(
            x, 1, mask=mask, temperature=0.7
        ),
        "topk": lambda: fs.topk(x, 5),
        "sample": lambda: fs.sample(x, temperature=0.8, top_k=50, top_p=0.9),
        "mean loss with backward": make_loss_call(),
        "... with label smoothing": make_loss_call(label_smoothing=0.1),
        "... and z-loss": make_loss_call(label_smoothing=0.1, z_loss=1e-4),
    }
    with fs.backend("triton"):
        launch_counts = {}
        for name, call in calls.items():
            initial_count = driver.launches
            call()
            launch_counts[name] = driver.launches - initial_count
        seconds = time_calls(calls, SCHEDULE).wall_seconds

    is_over_target = False
    for name in "textbook", "autograd alone":
        print(f"{name}: {statistics.median(seconds[name]) * 1e6:.1f} us")
    for name, (baseline, goal) in TARGETS.items():
        low, ratio, high = compute_ratios(seconds, baseline)[name]
        print(
            f"{name}: {ratio:.2f}x {baseline} ({low:.2f}-{high:.2f}), target {goal}x; "
            f"launches: {launch_counts[name]}"
        )
        is_over_target |= ratio > goal

    small = torch.zeros(4, 10)
    calls = {"ours": lambda: fs.softmax(small, 1), "PyTorch": lambda: torch.softmax(small, 1)}
    seconds = time_calls(calls, SCHEDULE).wall_seconds
    overhead = statistics.median(map(operator.sub, seconds["ours"], seconds["PyTorch"]))
    print(f"a call that falls back to PyTorch: adds {overhead * 1e6:.2f} us, target 1 us")
    return is_over_target or overhead > MAX_NATIVE_OVERHEAD_SECONDS


if __name__ == "__main__":
    sys.exit(main())
