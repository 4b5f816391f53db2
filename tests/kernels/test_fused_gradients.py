"""The kernels that compute a result and its gradient together, on every backend.

A linear layer whose input is the identity has its transposed weight as its logits, exactly.
"""

from math import inf, nan

import pytest
import torch
from torch import tensor

import fused_softmax as fs
from fused_softmax.runtime import backends
from fused_softmax.runtime.row_stats import StatsSpec, compute_loss_and_grads
from fused_softmax_kernels.signatures import Labels, Logits
from support import reference
from support.reference import check_divergence, check_function, make_logits, make_targets
from support.values import assert_values_close, compute_gradient

pytestmark = pytest.mark.usefixtures("backend")
CLASS_COUNTS = [10, 521, 40_001]  # several rows per tile; one row in registers; two passes


def compute_chunked_loss(x, target, weight=None, **options):
    identity = torch.eye(len(x), dtype=x.dtype)
    options = {"weight": weight, "reduction": "sum", "chunk_size": len(x) - 1, **options}
    return fs.linear_cross_entropy(identity, x.T, target, **options)


def compute_expected_loss(x, *labels, **options):
    return reference.cross_entropy(x, *labels, reduction="sum", **options)


def compute_chunked_divergence(x, teacher, dim=-1, **options):
    identity = torch.eye(len(x), dtype=x.dtype)
    return fs.linear_divergence(identity, x.T, identity, teacher.T, **options)


def list_kernels(launches):
    return {kernel for _, kernel in launches}


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
def test_loss(class_count, launches, threads):
    threads(3)
    x = make_logits(3, class_count).requires_grad_()
    check_function(compute_chunked_loss, compute_expected_loss, x, make_targets(x, ignored=0))
    assert list_kernels(launches) == {"loss_and_grads"}


@pytest.mark.parametrize("class_count", CLASS_COUNTS[1:])
@pytest.mark.parametrize("has_soft_targets", [False, True])
def test_loss_with_every_option(class_count, has_soft_targets, launches):
    x = make_logits(3, class_count, dtype=torch.float64).requires_grad_()
    target = torch.rand_like(x) if has_soft_targets else make_targets(x, ignored=0)
    temperature = (torch.rand(3, 1).double() + 0.5).requires_grad_()
    options = {"label_smoothing": 0.2, "softcap": 9.0, "z_loss": 0.01, "temperature": temperature}
    weight = torch.rand(class_count).double() + 0.1
    check_function(compute_chunked_loss, compute_expected_loss, x, target, weight, **options)
    assert list_kernels(launches) == {"loss_and_grads"}


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
def test_confident_rows_keep_their_relative_accuracy(class_count, launches):
    x = torch.full((3, class_count), -200.0)
    x[:, [1, -1]] = tensor([0.0, 20])
    x.requires_grad_()
    loss = compute_chunked_loss(x, torch.full((3,), class_count - 1))
    assert_values_close(loss, 3 * 2.0611536e-9)
    assert_values_close(compute_gradient(loss, x)[:, [1, -1]], [[2.0611536e-9, -2.0611536e-9]] * 3)
    assert list_kernels(launches) == {"loss_and_grads"}


@pytest.mark.parametrize("class_count", CLASS_COUNTS[1:])
@pytest.mark.parametrize(("beta", "trains_teacher"), [(0, False), (0, True), (0.3, True)])
def test_divergence(class_count, beta, trains_teacher, launches, threads):
    threads(3)
    x = make_logits(2, class_count, dtype=torch.float64).requires_grad_()
    noise = torch.randn_like(x) * tensor([[0.1], [3]])
    teacher = (x + noise).detach().requires_grad_(trains_teacher)
    expected = reference.divergence(x, teacher, beta=beta).detach()
    assert_values_close(compute_chunked_divergence(x, teacher, beta=beta), expected, 1e-12)
    assert list_kernels(launches) == {"divergence_and_grads"}
    check_divergence(x, teacher, fused_op=compute_chunked_divergence, beta=beta)


@pytest.mark.parametrize("class_count", CLASS_COUNTS[1:])
def test_close_logits_keep_their_relative_accuracy(class_count):
    x = make_logits(2, class_count).requires_grad_()
    teacher = x.detach() + 1e-3 * torch.randn_like(x)
    actual = compute_chunked_divergence(x, teacher)
    expected = reference.divergence(x.double(), teacher.double())
    assert_values_close(actual, expected.detach(), rtol=0.01)
    grad, expected_grad = compute_gradient(actual, x), compute_gradient(expected, x)
    assert (grad - expected_grad).norm() < 0.01 * expected_grad.norm()


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
def test_ignored_rows_in_a_chunk_have_gradient_zero(class_count):
    """Compiled code cannot skip ignored tokens, so they reach the kernel."""
    x = tensor([[nan], [-inf], [0]]).repeat(1, class_count)
    spec = StatsSpec(1, backends.state.forced_backend, x.dtype)
    labels, grad = Labels(tensor([-100, -100, 0])), tensor(float(class_count))
    out = compute_loss_and_grads(Logits(x), labels, spec, grad, False, into=x)
    assert_values_close(x[:, :2], [[0, 0], [0, 0], [1 - class_count, 1]])
    assert not x[:2].any() and out.weight_sum == 1
    assert_values_close(out.loss_sum, grad.log())
