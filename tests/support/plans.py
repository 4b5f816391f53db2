"""Checks that run the softmax, loss and divergence kernels on one kind of launch plan."""

import torch

import fused_softmax as fs
from support import reference
from support.reference import (
    check_divergence,
    check_function,
    check_softmax,
    check_token_stats,
    make_logits,
    make_targets,
)


def check_all_kernels(x, dim):
    x.requires_grad_()
    check_softmax("softmax", x, dim)
    check_function(fs.cross_entropy, reference.cross_entropy, x, make_targets(x, dim, 0.1), dim=dim)


def check_all_options(x, dim):
    x.requires_grad_()
    mask = torch.rand(x.shape) < 0.7
    temperature = (0.5 + torch.rand_like(x.sum(dim, keepdim=True))).detach()
    weight, target = torch.rand(x.shape[dim]) + 0.1, make_targets(x, dim, 0.1)
    bias = torch.randn(x.shape)
    check_softmax("log_softmax", x, dim, mask=mask, temperature=temperature, bias=bias)
    options = {"dim": dim, "label_smoothing": 0.2, "softcap": 9.0, "z_loss": 0.01}
    check_function(fs.cross_entropy, reference.cross_entropy, x, target, weight, **options)
    x, mask = x.movedim(dim, -1), mask.movedim(dim, -1)
    mask.scatter_(-1, target.clamp(min=0)[..., None], True)
    check_token_stats(x, target, mask=mask, temperature=0.7)


def set_gpu_tuning(monkeypatch, **fields):
    from fused_softmax_kernels.gpu import launch

    monkeypatch.setattr(launch, "TUNING", launch.TUNING._replace(**fields))


def run_four_kernels(expected_module, launches, shape, dim, dtype):
    if dtype == "options":
        check_all_options(make_logits(*shape), dim)
    else:
        check_all_kernels(make_logits(*shape, dtype=dtype), dim)
    assert {module for module, _ in launches} == {expected_module}
    assert len({kernel for _, kernel in launches}) == 4


def run_divergence(expected_module, launches, shape, dim):
    """An odd class count selects Jensen-Shannon, and an even one KL."""
    x, teacher = make_logits(*shape).requires_grad_(), make_logits(*shape, dtype=torch.bfloat16)
    where, use_mixture = torch.rand(x.sum(dim).shape) < 0.8, shape[dim] % 2
    check_divergence(
        x, teacher.requires_grad_(bool(use_mixture)), dim, where=where, beta=0.3 * use_mixture
    )
    assert launches == [(expected_module, f"divergence_{name}") for name in ("forward", "backward")]


def record_plans(monkeypatch, module):
    plans, make_plan = [], module.make_launch_plan

    def record_plan(*arguments):
        plans.append(make_plan(*arguments))
        return plans[-1]

    monkeypatch.setattr(module, "make_launch_plan", record_plan)
    return plans
