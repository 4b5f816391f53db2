"""cross_entropy and softmax_with_cross_entropy, on every backend."""

import itertools
from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import fused_softmax as fs
from support import reference
from support.reference import check_function, make_logits, make_targets
from support.values import T, X, assert_values_close, compute_gradient, make_leaf

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option_combination_matches_reference(is_soft, is_weighted, reduction):
    x = make_logits(3, 11, 5).double().requires_grad_()
    target = torch.rand_like(x).requires_grad_() if is_soft else make_targets(x)
    weight = (torch.rand(11).double() + 0.1).requires_grad_(is_soft) if is_weighted else None
    option_values = {"label_smoothing": 0.3, "temperature": 0.6, "softcap": 4.0, "z_loss": 0.05}
    for option_count in range(len(option_values) + 1):
        for subset in itertools.combinations(option_values.items(), option_count):
            options = {"reduction": reduction, **dict(subset)}
            check_function(fs.cross_entropy, reference.cross_entropy, x, target, weight, **options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16])
def test_accepts_targets_of_any_integer_dtype(dtype):
    x = make_logits(20, 100).requires_grad_()
    check_function(
        fs.cross_entropy, reference.cross_entropy, x, make_targets(x, ignored=0).to(dtype)
    )


def test_unbatched_input_matches_pytorch():
    x = make_logits(7)
    for target in torch.tensor(3), torch.tensor([3]), torch.rand(7):
        actual = fs.cross_entropy(x, target, reduction="none")
        torch.testing.assert_close(actual, F.cross_entropy(x, target, reduction="none"))


def test_softmax_with_cross_entropy_differentiates_both_outputs():
    def compute_expected(x, target, **options):
        return reference.softmax(x, 1, **options), reference.cross_entropy(x, target, **options)

    x = make_logits(9, 30).requires_grad_()
    target = make_targets(x)
    for options in {}, {"softcap": 6.0, "temperature": 2.0}:

        def compute_terms(results, upstream, options=options):
            loss_terms = (results[0] + (torch.arange(30) == target[:, None])) * upstream[1].abs()
            loss_terms /= (target >= 0).sum() * options.get("temperature", 1)
            return loss_terms + reference.compute_softmax_terms(results[0], upstream[0], 1, options)

        check_function(
            fs.softmax_with_cross_entropy,
            compute_expected,
            x,
            target,
            terms=compute_terms,
            **options,
        )


def test_loss_saves_no_probabilities_for_backward():
    x = make_logits(9, 300).requires_grad_()
    loss = fs.cross_entropy(x, make_targets(x))
    assert all(t is None or t.numel() <= 9 for t in loss.grad_fn.saved_tensors[1:])


@pytest.mark.parametrize("fill", [nan, -inf, inf])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0}])
def test_non_finite_ignored_row_affects_neither_loss_nor_gradients(fill, options):
    x, temperature = make_leaf([[fill] * 3, X[1]]), make_leaf(1.0)
    loss = fs.cross_entropy(x, tensor([-100, 1]), temperature=temperature, **options)
    expected = fs.cross_entropy(x[1:], tensor([1]), temperature=temperature, **options)
    assert_values_close(loss, expected)
    assert_values_close(compute_gradient(loss, x)[0], 0)
    assert_values_close(
        compute_gradient(loss, temperature), compute_gradient(expected, temperature)
    )


def test_padding_lanes_stay_masked_under_softcap():
    assert_values_close(
        fs.cross_entropy(torch.full((1, 5), -200.0), tensor([0]), softcap=30), log(5)
    )


def test_large_softcap_preserves_small_logits():
    assert_values_close(
        fs.cross_entropy(tensor(X), tensor(T), softcap=1e6), F.cross_entropy(tensor(X), tensor(T))
    )


def test_input_is_not_modified_and_gradients_accumulate():
    x, target = make_leaf(X), tensor(T)
    logits = x.tanh()
    original = logits.detach().clone()
    loss = fs.cross_entropy(logits, target) + fs.cross_entropy(logits, target.flip(0))
    loss.backward(retain_graph=True)
    loss.backward()
    assert torch.equal(logits, original)
    expected = F.cross_entropy(x.tanh(), target) + F.cross_entropy(x.tanh(), target.flip(0))
    torch.testing.assert_close(x.grad, 2 * compute_gradient(expected, x))


def test_modifying_logits_before_backward_raises():
    x = make_leaf(X) * 1
    loss = fs.cross_entropy(x, tensor(T))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_loss_can_be_modified_in_place():
    x = make_leaf(X)
    loss = fs.cross_entropy(x, tensor(T), reduction="none")
    loss *= tensor([0.0, 2.0])
    assert_values_close(
        compute_gradient(loss.sum(), x), [[0, 0, 0], [1.330482, -1.510543, 0.1800612]]
    )


def test_per_row_upstream_gradient_scales_its_row():
    x = make_leaf(X)
    actual = compute_gradient(
        fs.cross_entropy(x, tensor(T), reduction="none"), x, tensor([0.0, 2.0])
    )
    assert_values_close(actual, [[0, 0, 0], [1.330482, -1.510543, 0.1800612]])


def test_uint8_target_156_does_not_wrap_to_ignore_index():
    target = tensor([156], dtype=torch.uint8)
    assert_values_close(
        fs.cross_entropy(torch.zeros(1, 200), target, label_smoothing=0.1), log(200)
    )


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.1}])
def test_all_rows_ignored_has_zero_gradient(options):
    x, target = make_leaf(X), tensor([-100, -100])
    for reduction, expected in ("mean", nan), ("sum", 0):
        loss = fs.cross_entropy(x, target, reduction=reduction, **options)
        assert_values_close(loss, expected)
        assert_values_close(compute_gradient(loss, x), 0)


def test_class_weights_with_label_smoothing_match_known_value():
    weight = tensor([1.0, 2, 3])
    assert_values_close(
        fs.cross_entropy(tensor(X), tensor([-100, 1]), weight, label_smoothing=0.1), 1.440939
    )


def test_ignore_index_excludes_rows_and_not_classes():
    assert_values_close(fs.cross_entropy(tensor(X), tensor(T), ignore_index=2), 1.407606)
    assert_values_close(fs.cross_entropy(tensor(X), tensor([255, 1]), ignore_index=255), 1.407606)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (4, 1), (2, 3, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_and_single_class_shapes_match_pytorch(shape, reduction):
    x = make_logits(*shape).requires_grad_()
    indices = torch.full(x.sum(1).shape, 0 if shape[1] else -100)
    for target in indices, torch.rand(shape):
        actual, expected = (f.cross_entropy(x, target, reduction=reduction) for f in (fs, F))
        torch.testing.assert_close(actual, expected, equal_nan=True)
        torch.testing.assert_close(
            compute_gradient(actual.sum(), x), compute_gradient(expected.sum(), x)
        )


def test_confident_row_keeps_relative_accuracy_under_softcap():
    """`max_logit - max_logit` must be exactly 0, which FMA contraction would break."""
    x = make_leaf([[10.0, -10], [15, -15]])
    loss = fs.cross_entropy(x, tensor([0, 0]), softcap=30, reduction="none")
    exact = F.softplus(-60 * (x[:, 0].detach().double() / 30).tanh())
    assert_values_close(loss, exact, rtol=1e-5)
    assert_values_close(compute_gradient(loss.sum(), x).sum(1) + exact, exact, rtol=1e-5)


def test_create_graph_when_only_soft_targets_require_grad():
    soft_target = make_leaf([[0.2, 0.3, 0.5]])
    loss = fs.cross_entropy(tensor(X[:1]), soft_target, z_loss=0.1)
    assert_values_close(
        torch.autograd.grad(loss, soft_target, create_graph=True)[0], -tensor(X[:1]).log_softmax(1)
    )
