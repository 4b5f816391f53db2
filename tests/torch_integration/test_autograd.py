"""Higher derivatives, forward mode, torch.func and checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_softmax as fs
from bench.harness.memory import measure_peak_bytes
from support.functions import (
    FUNCTIONS,
    as_scalar_function,
    compute_value_and_grads,
    each_function,
    list_results,
    make_arguments,
)


@each_function
@pytest.mark.usefixtures("kernels")
def test_double_backward_matches_reference(device, fused_op, reference_op):
    x, w, t = make_arguments(device)

    def compute_second_derivative(function):
        (grad,) = torch.autograd.grad(as_scalar_function(function)(x, w, t), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, w), materialize_grads=True)

    assert_close(compute_second_derivative(fused_op), compute_second_derivative(reference_op))


@each_function
@pytest.mark.usefixtures("kernels")
def test_third_derivative_under_checkpoint_matches_reference(device, fused_op, reference_op):
    x, w, t = make_arguments(device)

    def compute_third_derivative(function):
        value = checkpoint(as_scalar_function(function), x, w, t, use_reentrant=False)
        for _ in range(3):
            (grad,) = torch.autograd.grad(value, x, create_graph=True)
            value = grad.square().sum()
        return grad

    assert_close(compute_third_derivative(fused_op), compute_third_derivative(reference_op))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_create_graph_takes_less_memory_than_pytorch(reduction, is_fused):
    x, weight = (torch.randn(row_count, 16, requires_grad=True) for row_count in (300, 1000))
    target = torch.randint(1000, (300,))

    def compute_loss(library):
        if library is fs and is_fused:
            return fs.linear_cross_entropy(x, weight, target, reduction=reduction, chunk_size=100)
        return library.cross_entropy(F.linear(x, weight), target, reduction=reduction)

    def measure_create_graph_bytes(library):
        return measure_peak_bytes(
            lambda: torch.autograd.grad(
                compute_loss(library).sum(), (x, weight), create_graph=True
            ),
            device=x.device,
        )

    assert 0 < measure_create_graph_bytes(fs) < measure_create_graph_bytes(F)


@each_function
@pytest.mark.usefixtures("kernels")
def test_forward_mode_and_func_transforms_match_reference(device, fused_op, reference_op):
    x, w, t = (a.detach() for a in make_arguments(device))
    tangent, batch = torch.randn_like(x), torch.randn_like(x.expand(3, -1, -1))

    def compute_derivatives(function):
        def compute_scalar(x):
            return as_scalar_function(function)(x, w, t)

        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(compute_scalar(forward_ad.make_dual(x, tangent))).tangent
        return (
            dual,
            torch.func.jvp(compute_scalar, (x,), (tangent,)),
            torch.func.vmap(torch.func.grad(compute_scalar))(batch),
            torch.func.vmap(as_scalar_function(function), (0, None, 0))(batch, w, t.expand(3, -1)),
            torch.func.hessian(compute_scalar)(x),
            torch.autograd.functional.jacobian(compute_scalar, x, vectorize=True),
        )

    assert_close(compute_derivatives(fused_op), compute_derivatives(reference_op))


def test_func_transforms_preserve_edge_cases_and_errors():
    x = torch.tensor([[20.0, 0], [torch.nan, 0], [torch.inf, 0]])
    grad = torch.func.grad(fs.cross_entropy)(x, torch.tensor([0, -100, 1]), reduction="sum")
    expected = torch.tensor([[-2.0611536e-9, 2.0611536e-9], [0, 0], [torch.nan] * 2])
    assert_close(grad, expected, rtol=1e-6, atol=0, equal_nan=True)
    with pytest.raises(IndexError):
        torch.func.vmap(fs.cross_entropy)(x, torch.tensor([0, -1, 1]))


@each_function
@pytest.mark.usefixtures("kernels")
def test_checkpointing_and_inference_mode_match_reference(device, fused_op, reference_op):
    inputs = make_arguments(device)
    expected = compute_value_and_grads(reference_op, *inputs)
    assert_close(
        compute_value_and_grads(lambda *a: checkpoint(fused_op, *a, use_reentrant=False), *inputs),
        expected,
    )
    checkpoint(as_scalar_function(fused_op), *inputs, use_reentrant=True).backward()
    assert_close(inputs[0].grad, expected[1][0])
    with torch.inference_mode():
        assert_close(as_scalar_function(fused_op)(*(t.clone() for t in inputs)), expected[0])


@pytest.mark.parametrize(
    "name",
    sorted({*FUNCTIONS} - {"softmax", "log_softmax", "masked", "biased", "filtered", "logsumexp"}),
)
@pytest.mark.usefixtures("kernels")
def test_results_can_be_modified_in_place_where_pytorch_allows(device, name):
    """Excludes softmax and logsumexp, whose results PyTorch also saves for backward."""
    fused_op, reference_op = FUNCTIONS[name]
    x, w, t = make_arguments(device)

    def compute_gradient(function, index):
        result = list_results(function(x, w, t))[index]
        result *= torch.linspace(1, 2, result.numel(), device=device).view(result.shape)
        return torch.autograd.grad(result.square().sum(), x)

    for index, result in enumerate(list_results(reference_op(x, w, t))):
        if result.requires_grad and not hasattr(result.grad_fn, "_saved_result"):
            assert_close(compute_gradient(fused_op, index), compute_gradient(reference_op, index))


def test_entropy_can_be_masked_in_place():
    x, _, t = make_arguments("cpu")
    mask, stats = torch.arange(6) > 2, fs.token_stats(x, t, entropy=True)
    expected = torch.autograd.grad(stats.entropy[mask].sum(), x, retain_graph=True)
    stats.entropy *= mask
    assert_close(torch.autograd.grad(stats.entropy.sum(), x), expected)
