"""Numerical edge cases that several functions share, on every backend."""

from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import fused_softmax as fs
from support import reference
from support.reference import (
    as_stats_tuple,
    check_function,
    check_softmax,
    check_token_stats,
    make_logits,
    make_targets,
)
from support.values import T, X, assert_values_close, compute_gradient, make_leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_long_prefix_of_minus_infinity_has_probability_zero():
    x = torch.full((1, 70_000), -inf)
    x[0, -2:] = tensor([0.0, 1.0])
    y = fs.softmax(x)
    assert_values_close(y[0, -2:], [0.2689414, 0.7310586])
    assert_values_close(y[0, :-2], 0)
    assert_values_close(fs.cross_entropy(x, tensor([69_999])), 0.3132617)


@pytest.mark.parametrize("padding", [0, 300, 33_000])
def test_rows_with_non_finite_max_propagate_nan(padding):
    rows = [[-inf] * 3, [0, inf, 1], [-inf, nan, -inf], [inf, nan, inf], [inf, 0, inf]]
    x = F.pad(tensor(rows), (padding, 0), value=-inf).requires_grad_()
    target = torch.full((5,), padding)
    assert_values_close(fs.softmax(x), nan)
    assert_values_close(fs.log_softmax(x), nan)
    assert_values_close(fs.logsumexp(x, 1), [-inf, inf, nan, nan, inf])
    assert_values_close(fs.cross_entropy(x, target, reduction="none"), nan)
    assert_values_close(compute_gradient(fs.cross_entropy(x, target), x), nan)
    assert_values_close(compute_gradient(fs.logsumexp(x, 1).sum(), x), nan)


def test_large_equal_logits_do_not_cancel():
    x = make_leaf([[1e8, 1e8]])
    loss = fs.cross_entropy(x, tensor([0]))
    assert_values_close(loss, 0.6931472)
    assert_values_close(fs.token_stats(x, tensor([0]), entropy=True).entropy, 0.6931472)
    assert_values_close(compute_gradient(loss, x), [-0.5, 0.5])
    assert_values_close(compute_gradient(fs.logsumexp(x, 1), x), 0.5)


@pytest.mark.parametrize("padding", [0, 9000])
def test_confident_row_keeps_relative_accuracy(padding):
    x = F.pad(tensor([[20.0, 0]]), (0, padding), value=-inf).requires_grad_()
    tail_probability, target_index = 2.0611536e-9, tensor([0])
    soft_target = F.one_hot(target_index, 2 + padding).float()
    losses = (
        fs.cross_entropy(x, target_index),
        fs.cross_entropy(x, soft_target),
        -fs.token_stats(x, target_index).log_probs,
    )
    for loss in losses:
        assert_values_close(loss, tail_probability)
        assert_values_close(compute_gradient(loss, x)[0, :2], [-tail_probability, tail_probability])
    entropy = fs.token_stats(x, tensor([1]), entropy=True).entropy  # independent of the target
    assert_values_close(entropy, 21 * tail_probability)
    assert_values_close(
        compute_gradient(entropy, x)[0, :2], [-20 * tail_probability, 20 * tail_probability]
    )


def test_float16_sums_do_not_overflow():
    zeros = torch.zeros(70_000, 2, dtype=torch.float16)
    assert_values_close(fs.cross_entropy(zeros, torch.zeros(70_000, dtype=torch.long)), log(2))
    assert_values_close(fs.log_softmax(zeros[None, :, 0].contiguous()), -11.156, rtol=1e-4)


@pytest.mark.parametrize("invalid_value", [3, -1, 2**32 + 1])
def test_target_out_of_range_raises(expect_bad_value, invalid_value):
    for function in fs.cross_entropy, fs.token_stats:
        with expect_bad_value(IndexError, f"target {invalid_value} ", "target is out of bounds"):
            function(tensor(X), tensor([0, invalid_value]))


@pytest.mark.parametrize("invalid_value", [0.0, -1.0, inf, nan, 1e-40])
def test_temperature_out_of_range_raises(expect_bad_value, invalid_value):
    x, temperature = tensor(X).float(), tensor([[1.0], [invalid_value]])
    for function, arguments in [
        (fs.softmax, (x,)),
        (fs.cross_entropy, (x, tensor(T))),
        (fs.topk, (x, 2)),
        (fs.divergence, (x, x + 1)),
    ]:
        with expect_bad_value(ValueError, "temperature must be", "temperature must be"):
            function(*arguments, temperature=temperature)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"z_loss": 0.1}], ids=str)
def test_mean_over_targets_of_weight_0_has_no_gradient(options):
    def compute_loss(x):
        return fs.cross_entropy(x, tensor(T), tensor([1.0, 0, 0]), **options)

    x = make_leaf(X)
    assert_values_close(compute_gradient(compute_loss(x), x), 0)
    assert_values_close(torch.func.grad(compute_loss)(x.detach()), 0)


def test_upstream_zero_tensor_without_storage_returns_zero_gradient():
    x = make_leaf(X)
    for result in (
        fs.softmax(x),
        fs.logsumexp(x, 1),
        fs.cross_entropy(x, tensor(T), reduction="none"),
    ):
        assert_values_close(compute_gradient(result.sgn().sum(), x), 0)
        sliced = torch.cat([torch.ones_like(result), result])  # a slice has a non-null address
        assert_values_close(compute_gradient(sliced.sgn().sum(), x), 0)


@pytest.mark.parametrize("shape", [(), (6, 1)])
@pytest.mark.parametrize("class_count", [7, 3001])
def test_temperature_gradient_matches_reference(shape, class_count):
    x, temperature = (
        make_logits(6, class_count).double().requires_grad_(),
        torch.rand(shape).double() + 0.5,
    )
    options = {"temperature": temperature.requires_grad_()}
    mask, target = torch.rand(6, class_count) < 0.6, make_targets(x)
    mask[0], mask[torch.arange(1, 6), target[1:].clamp(min=0)], target[0] = False, True, -100
    check_softmax("softmax", x, mask=mask, **options)
    check_softmax("log_softmax", x, mask=mask, **options)
    check_function(
        fs.cross_entropy, reference.cross_entropy, x, target, z_loss=0.1, softcap=5.0, **options
    )
    check_token_stats(x, target, mask=mask, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_input_returns_float32_losses(dtype):
    x = make_logits(9, 300, dtype=dtype).requires_grad_()
    target, weight = make_targets(x), torch.rand(300)
    loss = check_function(
        fs.cross_entropy, reference.cross_entropy, x, target, weight, label_smoothing=0.1
    )
    log_probs, entropy, _ = check_token_stats(x, target)
    assert loss.dtype == log_probs.dtype == entropy.dtype == fs.topk(x, 2)[0].dtype == torch.float32
    assert fs.logsumexp(x, 1).dtype == fs.softmax(x, 1).dtype == dtype


@pytest.mark.parametrize("class_count", [5, 17_000])
def test_fully_masked_row_has_zero_probabilities_and_gradient(class_count):
    x = torch.full((2, class_count), torch.nan).index_fill(0, torch.tensor(1), 0).requires_grad_()
    mask, target = torch.tensor([[False], [True]]), torch.tensor([1, 1])
    stats = as_stats_tuple(fs.token_stats)(x, target, mask=mask)
    assert [t[0].item() for t in stats] == [-torch.inf, 0, 0]
    topk_values = [fs.topk(x, k, mask=mask).values for k in (1, 3)]
    y, log_y = fs.softmax(x, mask=mask), fs.log_softmax(x, mask=mask)
    assert all((t[0] == 0).all() for t in (y, *topk_values)) and (log_y[0] == -torch.inf).all()
    for result in *stats[:2], *topk_values, y, log_y:
        (grad,) = torch.autograd.grad(result.sum(), x, retain_graph=True)
        assert (grad[0] == 0).all() and grad.isfinite().all()
