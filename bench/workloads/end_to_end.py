"""Workloads of whole training and generation steps, with this package and without it."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

import fused_softmax as fs

from ..harness.workload import Case, Workload
from .models import TEACHER_MODEL, load_model, make_token_ids

NEW_TOKEN_COUNT = 16


def _make_segmentation(case: Case) -> Workload:
    """The last layer, upsampling and a class-weighted loss, with backward."""
    image_count, class_count, height, width = case.shape
    target = torch.randint(class_count, (image_count, height, width))
    target[torch.rand(target.shape) < 0.05] = 255
    features = torch.randn(image_count, 256, height // 8, width // 8, requires_grad=True)
    layer, weight = torch.nn.Conv2d(256, class_count, 1), torch.rand(class_count) + 0.5

    def compute_loss(cross_entropy: Callable, x: Tensor, target: Tensor) -> Tensor:
        logits = F.interpolate(layer(x), scale_factor=8, mode="bilinear")
        return cross_entropy(logits, target, weight, ignore_index=255)

    def run_step(forward: Callable, x: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        loss = forward(x, target)
        return loss, *torch.autograd.grad(loss, [x, *layer.parameters()])

    ours, native = (partial(compute_loss, f) for f in (fs.cross_entropy, F.cross_entropy))
    forwards = {"ours": ours, "PyTorch": native, "compiled": torch.compile(native)}
    steps = {name: partial(run_step, forward) for name, forward in forwards.items()}
    return Workload({"x": features, "target": target}, steps)


def _make_sgd_step(model: Module, compute_loss: Callable) -> Callable:
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def run_step(x: Tensor) -> Tensor:
        loss = compute_loss(model, x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return run_step


def _make_fine_tuning(case: Case) -> Workload:
    def compute_loss(model: Module, x: Tensor) -> Tensor:
        return model(x, labels=x, use_cache=False).loss

    models = {"ours": fs.patch(load_model()), "PyTorch": load_model()}
    steps = {name: _make_sgd_step(model.train(), compute_loss) for name, model in models.items()}
    return Workload({"x": make_token_ids(*case.shape)}, steps)


def _make_distillation(case: Case) -> Workload:
    teacher = load_model(TEACHER_MODEL).requires_grad_(False)

    def compute_fused_loss(student: Module, x: Tensor) -> Tensor:
        student_head, teacher_head = (
            (model.base_model(x, use_cache=False).last_hidden_state, model.lm_head.weight)
            for model in (student, teacher)
        )
        return fs.linear_divergence(*student_head, *teacher_head, temperature=2.0)

    def compute_native_loss(student: Module, x: Tensor) -> Tensor:
        log_s, log_t = (
            (model(x, use_cache=False).logits.flatten(0, 1) / 2).log_softmax(1)
            for model in (student, teacher)
        )
        return F.kl_div(log_s, log_t, reduction="batchmean", log_target=True)

    losses = {"ours": compute_fused_loss, "PyTorch": compute_native_loss}
    steps = {name: _make_sgd_step(load_model(), loss) for name, loss in losses.items()}
    return Workload({"x": make_token_ids(*case.shape)}, steps)


def _make_generation(case: Case) -> Workload:
    options = {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT}
    options |= {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": 0.9, "pad_token_id": 0}

    def generate_tokens(model: Module, x: Tensor) -> Tensor:
        return model.generate(x, attention_mask=torch.ones_like(x), **options)

    models = {"ours": fs.patch(load_model(), sampling=True), "PyTorch": load_model()}
    steps = {name: partial(generate_tokens, model) for name, model in models.items()}
    return Workload({"x": make_token_ids(*case.shape)}, steps, is_random=True)


def make_workload(case: Case) -> Workload:
    return {
        "segmentation": _make_segmentation,
        "fine-tuning": _make_fine_tuning,
        "distillation": _make_distillation,
        "generation": _make_generation,
    }[case.function](case)
