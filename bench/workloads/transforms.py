"""Function transforms that several workloads apply to their implementations."""

from collections.abc import Callable
from functools import partial

import torch

from ..harness.device import SMOKE_TEST
from ..harness.workload import Case

# A smoke test traces, but skips Inductor's C++ build.
compile_static = partial(
    torch.compile, dynamic=False, backend="eager" if SMOKE_TEST else "inductor"
)


def add_backward(forward: Callable, case: Case) -> Callable:
    """Returns `forward`, followed by its backward pass if `case.function` names one."""

    def run_with_backward(grad: torch.Tensor | None = None, **inputs: torch.Tensor) -> tuple:
        output = forward(**inputs)
        leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
        if grad is None and output.ndim:
            grad = torch.ones_like(output)
        return output, *torch.autograd.grad(output, leaves, grad)

    return run_with_backward if "backward" in case.function else forward
