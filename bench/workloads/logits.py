"""Workloads of the functions that take logits: softmax, the losses, top-k and the divergences."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_softmax as fs
from fused_softmax.runtime.thresholds import should_use_native_softmax

from ..harness.device import DEVICE, IS_GPU_RUN, limit_shape
from ..harness.workload import Case, Inputs, Workload
from .cases import DIVERGENCE_BETAS, MAIN_FUNCTIONS
from .formulas import compute_divergence, compute_log_prob_plus_entropy
from .third_party import make_array_function
from .transforms import add_backward, compile_static


def make_inputs(case: Case) -> Inputs:
    dtype, shape = getattr(torch, case.dtype), limit_shape(case.shape)
    x, class_count = torch.empty(shape, dtype=dtype).normal_(0, 3), shape[case.dim]
    if case.family == "transposed":  # channels last, for more than two dimensions
        x = x.T.contiguous().T if x.ndim == 2 else x.movedim(1, -1).contiguous().movedim(-1, 1)
    inputs = {
        "x": x.requires_grad_("backward" in case.function),
        "target": torch.randint(class_count, shape[: case.dim] + shape[case.dim + 1 :]),
        "weight": torch.rand(class_count).to(dtype) + 0.5,
    }
    if "softmax+backward" in case.function:
        inputs["grad"] = torch.randn(shape, dtype=dtype)
    if case.function == "logsumexp, b":
        inputs["b"] = torch.rand_like(x)
    if case.family == "divergence":
        inputs["teacher"] = x.detach() + torch.randn_like(x)
    if case.function == "bias":
        inputs["bias"] = torch.randn(shape[1:], dtype=dtype)
    if "mask" in case.function:
        inputs["mask"] = torch.rand(shape) < 0.8
        inputs["mask"][:, 0] = True
    return inputs


def _run_other_operators(x: Tensor, **_: Tensor) -> Tensor:
    for _index in range(100):
        x = x.neg()
    return x


def _run_other_operators_overridden(x: Tensor, **_: Tensor) -> Tensor:
    with fs.override():
        return _run_other_operators(x)


def _run_token_stats(x: Tensor, target: Tensor, **_: Tensor) -> Tensor:
    stats = fs.token_stats(x, target, entropy=True)
    return stats.log_probs + stats.entropy


def _make_forward_pair(case: Case) -> list[Callable]:
    """Returns our forward function and eager PyTorch's."""
    dim, name = case.dim, case.operation
    if case.interface == "module" and name == "softmax":
        return [lambda x, m=m, **_: m(x) for m in (fs.Softmax(dim), torch.nn.Softmax(dim))]
    if case.interface == "module":
        modules = fs.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()
        return [lambda x, target, m=m, **_: m(x, target) for m in modules]
    if name in ("softmax", "log_softmax", "logsumexp"):
        return [lambda x, f=f, **_: f(x, dim) for f in (getattr(fs, name), getattr(torch, name))]
    if name in DIVERGENCE_BETAS:
        return [
            lambda x, teacher, f=f, **_: f(x, teacher, beta=DIVERGENCE_BETAS[name])
            for f in (fs.divergence, compute_divergence)
        ]
    if name.startswith("top-"):
        k = min(int(name.removeprefix("top-")), limit_shape(case.shape)[dim])
        return [
            lambda x, **_: fs.topk(x, k, dim).values,
            lambda x, **_: x.softmax(dim).topk(k, dim).values,
        ]
    losses = fs.cross_entropy, F.cross_entropy
    return {
        "loss": [lambda x, target, f=f, **_: f(x, target) for f in losses],
        "smoothing, weights": [
            lambda x, target, weight, f=f, **_: f(x, target, weight, label_smoothing=0.1)
            for f in losses
        ],
        "layer": [
            lambda x, target, **_: fs.softmax_with_cross_entropy(x, target)[1],
            lambda x, target, **_: (x.softmax(1), F.cross_entropy(x, target))[1],
        ],
        "temperature, mask": [
            lambda x, mask, **_: fs.softmax(x, dim, temperature=0.7, mask=mask),
            lambda x, mask, **_: (x / 0.7).where(mask, -torch.inf).softmax(dim),
        ],
        "bias": [
            lambda x, bias, **_: fs.softmax(x, dim, temperature=8.0, bias=bias),
            lambda x, bias, **_: (x / 8 + bias).softmax(dim),
        ],
        "token_stats, entropy": [
            _run_token_stats,
            lambda x, target, **_: compute_log_prob_plus_entropy(x, target),
        ],
        # Only the NumPy interface takes `b`, so this is just its float64 reference.
        "logsumexp, b": [lambda x, b, **_: (x + b.log()).logsumexp(dim)] * 2,
        "100 other operators": [_run_other_operators_overridden, _run_other_operators],
    }[name]


def _has_compiled_baseline(case: Case) -> bool:
    """Compilation takes seconds per case, so the large families compile only a subset."""
    if IS_GPU_RUN and case.family in ("wide", "divergence"):
        return True
    if case.family in ("random", "random shapes"):
        return case.numel % 4 == 0
    if case.family in ("wide", "narrow") and case.dtype != "float32":
        return case.numel >= 1 << 24 and case.shape[1] in (10, 1000, 50_257)
    return case.dtype == "float32" and case.family != "override"


def make_workload(case: Case) -> Workload:
    with DEVICE:
        inputs = make_inputs(case)
    x, (ours, native) = inputs["x"], _make_forward_pair(case)
    if case.interface == "NumPy":
        return Workload(inputs, {"ours": make_array_function(fs.special, case)}, reference=native)

    forwards, lower_bounds = {"ours": ours, "PyTorch": native}, {}
    if case.interface == "compiled":
        forwards = {name: compile_static(forward) for name, forward in forwards.items()}
    elif _has_compiled_baseline(case):
        forwards["compiled"] = compile_static(native)
    if (case.family, case.operation, case.dtype) == ("wide", "loss", "bfloat16"):
        forwards["PyTorch, float()"] = lambda x, target, **_: F.cross_entropy(x.float(), target)
    if case.function in MAIN_FUNCTIONS and case.family not in ("small", "idle"):
        output = x.new_empty(x.shape)
        lower_bounds["copy"] = lambda x, **_: output.copy_(x.detach())
    return Workload(
        inputs,
        {name: add_backward(forward, case) for name, forward in forwards.items()},
        time_lower_bounds=lower_bounds,
        reference=add_backward(native, case),
        uses_native_softmax=case.operation in ("softmax", "log_softmax")
        and case.interface != "compiled"
        and should_use_native_softmax(x, case.dim, 1.0, case.operation == "log_softmax"),
    )
