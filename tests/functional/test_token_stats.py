"""token_stats, on every backend."""

from math import inf, nan

import pytest
import torch
from torch import tensor

import fused_softmax as fs
from support import reference
from support.reference import as_stats_tuple, check_function, make_logits
from support.values import assert_values_close, compute_gradient, make_leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_stats_are_none_unless_requested():
    stats = fs.token_stats(make_logits(2, 3, 5), torch.zeros(2, 3).long())
    assert stats.log_probs.shape == (2, 3) and stats.entropy is None and stats.argmax is None


def test_minus_infinity_has_probability_zero():
    x = make_leaf([[-inf, 0, 1]])
    assert fs.softmax(x)[0, 0] == 0
    assert_values_close(
        compute_gradient(fs.cross_entropy(x, tensor([2])), x), [0, 0.2689414, -0.2689414]
    )
    entropy = fs.token_stats(x, tensor([2]), entropy=True).entropy
    assert_values_close(entropy, 0.5822031)
    assert_values_close(compute_gradient(entropy, x), [0, 0.1966119, -0.1966119])
    assert_values_close(fs.cross_entropy(x, tensor([[0.0, 0, 1]])), 0.3132617)


def make_multiple_targets(x, target_count=5):
    """Returns K targets per row, with duplicates, ignored entries and fully ignored rows."""
    target = torch.randint(4, (*x.shape[:-1], target_count)) * 7
    target[torch.rand(target.shape) < 0.2] = -100
    target[0] = -100
    return target


@pytest.mark.parametrize("is_linear", [False, True])
def test_multiple_targets_match_reference(is_linear):
    x, weight = make_logits(3, 4, 30).double().requires_grad_(), torch.randn(40, 30).double() / 4
    options = {"temperature": (torch.rand(3, 4, 1).double() + 0.5).requires_grad_(), "softcap": 9.0}
    if is_linear:
        functions = (
            lambda *a, **o: as_stats_tuple(fs.linear_token_stats)(*a, chunk_size=5, **o),
            lambda x, w, t, **o: reference.token_stats(x @ w.T, t, **o),
        )
        check_function(*functions, x, weight.requires_grad_(), make_multiple_targets(x), **options)
    else:
        mask = (torch.rand(30) < 0.5) | (torch.arange(30) % 7 == 0)
        check_function(
            as_stats_tuple(fs.token_stats),
            reference.token_stats,
            x,
            make_multiple_targets(x),
            mask=mask,
            **options,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_multiple_targets_keep_relative_accuracy_on_confident_row(dtype):
    x = torch.tensor([[8.0, 0, -inf], [nan, 0, 0]], dtype=dtype, requires_grad=True)
    log_probs = fs.token_stats(x, torch.tensor([[0, 0, -100], [-100] * 3])).log_probs
    assert_values_close(log_probs, [[-3.354064e-4, -3.354064e-4, 0], [0, 0, 0]], rtol=1e-5)
    expected = [[6.707003e-4, -6.707003e-4, 0], [0, 0, 0]]
    assert_values_close(
        compute_gradient(log_probs.sum(), x), expected, rtol=max(torch.finfo(dtype).eps, 1e-5)
    )


def test_multiple_targets_can_be_masked_or_empty():
    x, mask = torch.zeros(2, 3), torch.tensor([[True, True, False], [False] * 3])
    log_probs = fs.token_stats(x, torch.tensor([[0, 2], [1, 1]]), mask=mask).log_probs
    assert_values_close(log_probs, [[-0.6931472, -inf], [-inf, -inf]])
    assert fs.token_stats(x, torch.zeros(2, 0).long()).log_probs.shape == (2, 0)


def test_entropy_and_argmax_need_no_target():
    def drop_log_probs(function):
        return lambda *a: as_stats_tuple(function)(*a)[1:]

    def compute_expected(x, weight=None):
        x = x if weight is None else x @ weight.T
        return reference.token_stats(x, x.argmax(-1))[1:]

    x, weight = make_logits(5, 30).double().requires_grad_(), torch.randn(9, 30).double()
    assert fs.token_stats(x, entropy=True).log_probs is None
    check_function(drop_log_probs(fs.token_stats), compute_expected, x)
    check_function(
        drop_log_probs(fs.linear_token_stats), compute_expected, x, weight.requires_grad_()
    )
