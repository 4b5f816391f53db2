"""divergence and linear_divergence, on every backend."""

from math import cosh, inf, log, nan

import pytest
import torch
from torch import tensor

import fused_softmax as fs
from fused_softmax.linear import chunks, gradients, matmul
from support import reference
from support.reference import DTYPES, check_divergence, check_function, make_logits
from support.values import assert_values_close, compute_gradient, make_leaf

pytestmark = pytest.mark.usefixtures("backend")
each_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])


def make_logit_pair(*shape, dtypes=(torch.float32,) * 2, distance=1.0):
    x = make_logits(*shape)
    operands = x, x + distance * torch.randn(shape)
    return [
        operand.to(dtype).requires_grad_() for operand, dtype in zip(operands, dtypes, strict=True)
    ]


@pytest.mark.parametrize("beta", [0, 0.3, 1, 1e-4, 0.999])
@pytest.mark.parametrize("distance", [0.3, 30])
def test_values_and_both_gradients_match_reference(beta, distance):
    check_divergence(*make_logit_pair(6, 70, distance=distance), beta=beta)


@pytest.mark.parametrize(
    "dtypes", list(zip(DTYPES, [*DTYPES[1:], DTYPES[3]], strict=True)), ids=str
)
def test_student_and_teacher_dtypes_can_differ(dtypes):
    check_divergence(*make_logit_pair(6, 70, dtypes=dtypes), beta=0.5 * (dtypes[0] == dtypes[1]))


@each_beta
def test_options_on_inner_dim_with_mismatched_strides(beta):
    x, teacher = make_logit_pair(3, 21, 5, dtypes=(torch.float64,) * 2)
    teacher = teacher.detach().mT.contiguous().mT.requires_grad_()
    temperature = (torch.rand(3, 1, 5).double() + 0.5).requires_grad_()
    options = {"temperature": temperature, "where": torch.rand(3, 5) < 0.7, "softcap": 9.0}
    check_divergence(x, teacher, 1, beta=beta, teacher_softcap=7.0 if beta else None, **options)


@each_beta
@pytest.mark.parametrize("class_count", [70, 20_000])
def test_equal_logits_return_exactly_zero(beta, class_count):
    x, teacher = make_logit_pair(6, class_count, distance=0)
    actual = fs.divergence(x, teacher, beta=beta, reduction="none")
    assert not any(t.any() for t in (actual, *torch.autograd.grad(actual.sum(), (x, teacher))))


@each_beta
@pytest.mark.parametrize("class_count", [70, 20_000])
@pytest.mark.parametrize("shift", [0, 100])
def test_close_logits_keep_relative_accuracy(beta, class_count, shift):
    x, teacher = make_logit_pair(6, class_count, distance=1e-3)
    teacher, options = teacher + shift, {"beta": beta, "reduction": "none"}
    actual = fs.divergence(x, teacher, **options)
    exact = reference.divergence(x.double(), teacher.double(), **options)
    assert_values_close(actual, exact.detach(), rtol=0.01)
    grad, exact_grad = compute_gradient(actual.sum(), x), compute_gradient(exact.sum(), x)
    assert ((grad - exact_grad).norm(dim=1) < 0.01 * exact_grad.norm(dim=1)).all()


def test_minus_infinity_logits_match_known_values():
    x, teacher = (
        make_leaf([[0, -inf, log(3)], [0, -inf, 0]]),
        make_leaf([[0, -inf, 0], [0, 0, -inf]]),
    )
    expected = {0: [0.1438410, inf], 1: [0.1308120, inf], 0.5: [0.03382208, log(2) / 2]}
    for beta, values in expected.items():
        actual = fs.divergence(x, teacher, beta=beta, reduction="none")
        assert_values_close(actual, values)
        for grad in (
            compute_gradient(actual.sum(), x)[0],
            compute_gradient(actual.sum(), teacher)[0],
        ):
            assert grad.isfinite().all() and grad[1] == 0
        decomposition_grad = torch.func.grad(fs.divergence)(
            x[0].detach(), teacher[0].detach(), beta=beta
        )
        assert_values_close(decomposition_grad, compute_gradient(actual[0], x)[0], rtol=1e-5)


@pytest.mark.parametrize("logit", [-50, -120, -1e30])
def test_kl_is_infinite_when_only_its_second_argument_has_probability_zero(logit):
    with_minus_inf, finite = tensor([[0, -inf, 1]]), tensor([[0.0, logit, 0]])
    assert_values_close(fs.divergence(with_minus_inf, finite), inf)
    assert_values_close(fs.divergence(finite, with_minus_inf, beta=1), inf)
    assert fs.divergence(finite, with_minus_inf).isfinite()


@each_beta
def test_row_excluded_by_where_can_be_non_finite(beta):
    x, teacher = make_leaf([[nan, 0], [-inf, -inf], [inf, 0], [0, 1]]), make_leaf([[0.0, 1]] * 4)
    assert fs.divergence(x, teacher, beta=beta, reduction="none")[:3].isnan().all()
    for where, expected in (tensor([False, False, False, True]), 0), (torch.zeros(4).bool(), nan):
        loss = fs.divergence(x, teacher, beta=beta, where=where)
        for actual, value in (
            (loss, expected),
            (compute_gradient(loss, x), 0),
            (compute_gradient(loss, teacher), 0),
        ):
            assert_values_close(actual, value)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 1), (3,)])
def test_empty_and_unbatched_shapes_match_reference(shape):
    x, teacher = make_logit_pair(*shape)
    actual = fs.divergence(x, teacher, reduction="none")
    torch.testing.assert_close(actual, reference.divergence(x, teacher, reduction="none"))
    assert compute_gradient(actual.sum(), x).shape == shape


def make_heads(dtypes=(torch.float64,) * 2):
    """Returns multiples of 1/16, so that the logits are exact in any summation order."""
    operand_shapes = [[(3, 7, feature_count), (70, feature_count)] for feature_count in (8, 12)]
    return [
        ((torch.randn(shape) * 11).round() / 16).to(dtype).requires_grad_()
        for shapes, dtype in zip(operand_shapes, dtypes, strict=True)
        for shape in shapes
    ]


@each_beta
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_divergence_matches_reference(beta, reduction):
    options = {
        **{
            name: torch.randn(70).double().requires_grad_()
            for name in ("linear_bias", "teacher_bias")
        },
        "temperature": (torch.rand(3, 1, 1).double() + 0.5).requires_grad_(),
        "where": torch.rand(3, 7) < 0.7,
        **{"beta": beta, "reduction": reduction, "chunk_size": 8, "softcap": 9.0},
    }
    check_function(fs.linear_divergence, reference.linear_divergence, *make_heads(), **options)


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.bfloat16), (torch.float16,) * 2], ids=str)
def test_linear_16_bit_gradients_are_accurate_and_repeatable(dtypes):
    inputs = make_heads(dtypes)
    loss = fs.linear_divergence(*inputs, chunk_size=8)
    logits = [inputs[i].double() @ inputs[i + 1].double().T for i in (0, 2)]
    exact = reference.divergence(*logits)
    assert_values_close(loss, exact.detach(), rtol=1e-5)
    for t in inputs:
        grad, expected = compute_gradient(loss, t), compute_gradient(exact, t).double()
        assert torch.equal(grad, compute_gradient(loss, t))
        assert (grad - expected).norm() < 2 * torch.finfo(t.dtype).eps * expected.norm()


def test_linear_logits_are_not_rounded_to_16_bits():
    x, weight = make_leaf([[1.0, 1]]).bfloat16(), tensor([[16, 0.0625], [16, 0]]).bfloat16()
    loss = fs.linear_divergence(x, weight, x.detach(), weight * tensor([1, 0]))
    assert_values_close(loss, log(cosh(1 / 32)), rtol=1e-3)

    x, teacher_weight = torch.randn(16, 32).bfloat16(), torch.randn(70, 32).bfloat16()
    weight = (teacher_weight * (1 + 0.02 * torch.randn(70, 32))).bfloat16().requires_grad_()
    loss = fs.linear_divergence(x, weight, x, teacher_weight)
    exact = reference.linear_divergence(*[t.double() for t in (x, weight, x, teacher_weight)])
    assert_values_close(loss, exact.detach(), rtol=1e-3)
    grad, expected = (
        compute_gradient(loss, weight).double(),
        compute_gradient(exact, weight).double(),
    )
    assert (grad - expected).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("skips_ignored", [True, False])
@pytest.mark.parametrize("beta", [0, 1])
def test_frozen_teacher_and_ignored_rows_add_no_matmul_work(monkeypatch, skips_ignored, beta):
    (x, weight, *teacher), where, multiply_counts = make_heads(), torch.rand(3, 7) < 0.5, []
    teacher = [t.detach() for t in teacher]
    expected = reference.linear_divergence(x, weight, *teacher, where=where, beta=beta)
    expected = compute_gradient(expected, weight)
    x.data[~where], teacher[0][~where] = nan, nan

    def record_matmul(out, a, b, **options):
        multiply_counts.append(a.numel() * b.shape[1])
        matmul.matmul(out, a, b, **options)

    for module in chunks, gradients:
        monkeypatch.setattr(module, "matmul", record_matmul)
    monkeypatch.setattr(chunks, "_can_sync_host", lambda *arguments: skips_ignored)
    fs.linear_divergence(x, weight, *teacher, where=where, beta=beta, chunk_size=8).backward()
    torch.testing.assert_close(weight.grad, expected)
    assert sum(multiply_counts) == (where.sum() if skips_ignored else 21) * 70 * (3 * 8 + 12)


def test_zero_tokens_return_nan_and_zero_gradient():
    x, weight, teacher_x, teacher_weight = make_heads()
    loss = fs.linear_divergence(x[:0], weight, teacher_x[:0], teacher_weight)
    assert loss.isnan() and not compute_gradient(loss, weight).any()
