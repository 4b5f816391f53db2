"""Workloads of the linear functions, which take hidden states `x` and a head's `weight`."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_softmax as fs

from ..harness.device import DEVICE, limit_shape
from ..harness.workload import Case, Inputs, Workload
from .formulas import compute_divergence, compute_log_prob_plus_entropy
from .transforms import add_backward, compile_static

LORA_RANK, LORA_SCALING = 16, 2.0


def _make_inputs(case: Case) -> Inputs:
    token_count, feature_count, class_count = limit_shape(case.shape)
    dtype = getattr(torch, case.dtype)

    def make_weight(row_count: int, column_count: int, gain: float = 2.0) -> Tensor:
        weight = torch.empty(row_count, column_count, dtype=dtype)
        return weight.normal_(0, gain / column_count**0.5).requires_grad_()

    target = torch.randint(class_count, (token_count,))
    target[torch.rand(token_count) < 0.6 * ("ignored" in case.function)] = -100
    x = torch.randn(token_count, feature_count, dtype=dtype, requires_grad=True)
    weight = make_weight(class_count, feature_count)
    if case.operation == "linear divergence":
        teacher = {"teacher_x": torch.randn_like(x), "teacher_weight": weight.detach().flip(0)}
        return {"x": x, "weight": weight, **teacher}
    inputs = {"x": x, "weight": weight, "target": target}
    if case.operation == "LoRA loss":
        weight.requires_grad_(False)
        inputs["lora_a"] = make_weight(LORA_RANK, feature_count)
        inputs["lora_b"] = make_weight(class_count, LORA_RANK, gain=0.25)
    return inputs


def _run_token_stats(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    stats = fs.linear_token_stats(x, weight, target, entropy=True)
    return (stats.log_probs + stats.entropy).mean()


def _compute_fused_lora_loss(
    x: Tensor, weight: Tensor, target: Tensor, lora_a: Tensor, lora_b: Tensor
) -> Tensor:
    low_rank = LORA_SCALING * F.linear(x, lora_a), lora_b
    return fs.linear_cross_entropy(x, weight, target, low_rank=low_rank)


def _compute_native_lora_loss(
    x: Tensor, weight: Tensor, target: Tensor, lora_a: Tensor, lora_b: Tensor
) -> Tensor:
    """Computes the logits as PEFT's LoRA layer does."""
    logits = F.linear(x, weight) + F.linear(F.linear(x, lora_a), lora_b) * LORA_SCALING
    return F.cross_entropy(logits, target)


# Our forward function and eager PyTorch's.
_FORWARD_PAIRS = {
    "linear loss": (
        lambda x, weight, target: fs.linear_cross_entropy(x, weight, target),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target),
    ),
    "LoRA loss": (_compute_fused_lora_loss, _compute_native_lora_loss),
    "linear_token_stats": (
        _run_token_stats,
        lambda x, weight, target: compute_log_prob_plus_entropy(F.linear(x, weight), target).mean(),
    ),
    "linear divergence": (
        lambda x, weight, teacher_x, teacher_weight: fs.linear_divergence(
            x, weight, teacher_x, teacher_weight, beta=0.5
        ),
        lambda x, weight, teacher_x, teacher_weight: compute_divergence(
            F.linear(x, weight), F.linear(teacher_x, teacher_weight), beta=0.5
        ),
    ),
}


@torch.no_grad()
def _run_three_matmuls(x: Tensor, weight: Tensor, **_: Tensor) -> tuple[Tensor, ...]:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def _run_four_matmuls(teacher_x: Tensor, teacher_weight: Tensor, **student: Tensor) -> tuple:
    return teacher_x @ teacher_weight.T, *_run_three_matmuls(**student)


TIME_LOWER_BOUNDS = {
    "linear loss+backward": {"three matmuls": _run_three_matmuls},
    "linear divergence+backward": {"four matmuls": _run_four_matmuls},
}


def make_workload(case: Case) -> Workload:
    with DEVICE:
        inputs = _make_inputs(case)
    ours, native = _FORWARD_PAIRS[case.operation]
    forwards = {"ours": ours, "PyTorch": native, "compiled": compile_static(native)}
    return Workload(
        inputs,
        {name: add_backward(forward, case) for name, forward in forwards.items()},
        time_lower_bounds=TIME_LOWER_BOUNDS.get(case.function, {}),
    )
