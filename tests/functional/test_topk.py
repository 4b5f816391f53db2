"""topk, on every backend."""

from math import inf, nan

import pytest
import torch
from torch import tensor

import fused_softmax as fs
from fused_softmax.runtime import select
from support import reference
from support.reference import check_function, make_logits
from support.selection import make_edge_case_rows
from support.values import assert_values_close, compute_gradient, make_leaf

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("k", [0, 1, 4])
@pytest.mark.parametrize("dim", [0, 1])
def test_topk(k, dim):
    def expected(x, k, dim, **options):
        return tuple(reference.softmax(x, dim, **options).topk(k, dim))

    x, mask = make_logits(30, 40).double().requires_grad_(), torch.rand(30, 40) < 0.8
    check_function(fs.topk, expected, x, k, dim, relative=True)
    temperature = torch.tensor(1.5).double().requires_grad_(k > 0)
    check_function(fs.topk, expected, x, k, dim, mask=mask, temperature=temperature)


@pytest.mark.parametrize("width", [3, 300, 9000])
def test_argmax_is_the_first(width):
    x = torch.zeros(5, width)
    x[0, [width // 2, -1]], x[2, 1:], x[3], x[4] = 1, torch.nan, -torch.inf, -torch.inf
    x[4, 1:] = torch.finfo(torch.float32).min
    assert fs.topk(x).indices[:, 0].tolist() == [width // 2, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("class_count", "k", "dtype"),
    [
        (3, 3, torch.float32),
        (21, 5, torch.float16),
        (21, 20, torch.float32),
        (128, 8, torch.float32),
        (1000, 70, torch.float64),
        (1000, 300, torch.float32),
        (3000, 2049, torch.float64),
        (20_001, 20, torch.bfloat16),
        (20_001, 2048, torch.bfloat16),
        (70_001, 4, torch.float32),
    ],
    ids=str,
)
def test_ties_go_to_the_lower_index(class_count, k, dtype, threads):
    threads(3)
    x = make_edge_case_rows(class_count, dtype)
    expected = x.double().sort(descending=True, stable=True).indices[:, :k]
    log_probs = x.double().log_softmax(1).gather(1, expected)
    for rows in [slice(None)] if class_count < 70_000 else [slice(0, 2), slice(5, 7)]:  # split rows
        result = fs.topk(x[rows], k, log=True)
        assert torch.equal(result.indices, expected[rows])
        assert_values_close(result.values, log_probs[rows])


def test_log_probabilities_stay_finite():
    assert_values_close(fs.topk(tensor([10.0, 0]), 2, temperature=0.1, log=True).values[1], -100)


def test_masked_classes_pad_the_result_and_nan_affects_only_its_row():
    x = make_leaf([[nan, 2, 1], [3, 2, 1], [0, nan, 1], [-inf] * 3])
    mask = tensor([[False, False, True], [False] * 3, [True] * 3, [True] * 3])
    result = fs.topk(x, 2, mask=mask, log=True)
    assert_values_close(result.values, [[0, -inf], [-inf, -inf], [nan, nan], [nan, nan]])
    assert result.indices.tolist() == [[2, 0], [0, 1], [1, 2], [0, 1]]
    assert_values_close(compute_gradient(result.values, x, torch.ones(4, 2))[:2], 0)


@pytest.mark.parametrize("class_count", [301, 9001])
def test_fallback_for_large_k_matches_the_kernel(monkeypatch, class_count):
    for name in "MAX_CPU_K", "MAX_GPU_K":
        monkeypatch.setattr(select, name, 20)
    x, mask = make_logits(2, 3, class_count).round(), torch.rand(3, class_count) < 0.9
    x[0, 0, [5, -1]], x[0, 1, 7], x[0, 2], x[1, 0, ::2], x[1, 0, 1::2] = nan, inf, -inf, -0.0, 0.0
    mask[1, 15:] = False
    options = {"mask": mask, "temperature": torch.rand(2, 3, 1) + 0.5, "log": True}
    x.requires_grad_()
    top, expected = fs.topk(x, 21, 2, **options), fs.topk(x, 20, 2, **options)
    torch.testing.assert_close([t[..., :20] for t in top], list(expected), equal_nan=True)
    grads = [compute_gradient(t.values[1, :, :10].sum(), x)[1] for t in (top, expected)]
    torch.testing.assert_close(*grads)


def test_gradients_on_an_inner_dimension(launches):
    x, temperature = make_logits(3, 21, 9).double(), torch.rand(3, 1, 9).double() + 0.5
    check_function(
        lambda x, **o: tuple(fs.topk(x, 3, 1, log=True, **o)),
        lambda x, **o: tuple(reference.log_softmax(x, 1, **o).topk(3, 1)),
        x.requires_grad_(),
        temperature=temperature.requires_grad_(),
    )
    assert [kernel for _, kernel in launches] == ["topk", "row_stats_backward"]


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_bias_and_renormalize(k, requires_grad):
    def compute_expected(x, renormalize, **options):
        values, indices = reference.softmax(x, 0, **options).topk(k, 0)
        return values / values.sum(0) if renormalize else values, indices

    x = make_logits(24, 9).double().requires_grad_(requires_grad)
    bias = torch.randn(24, 1).double().requires_grad_(requires_grad)
    for renormalize in (False, True) if k > 1 else (False,):
        options = {"bias": bias, "temperature": 0.7, "renormalize": renormalize}
        check_function(lambda x, **o: tuple(fs.topk(x, k, 0, **o)), compute_expected, x, **options)


def test_renormalize_leaves_masked_classes_at_zero():
    x = make_leaf([[nan, 2, 1], [3, 2, 1], [0, 200, 400]])
    bias = tensor([[-inf, -inf, 0], [-inf] * 3, [0, 0, 0]])
    for logits in x, x.detach():
        values = fs.topk(logits, 2, bias=bias, renormalize=True, log=True).values
        assert_values_close(values, [[0, -inf], [-inf, -inf], [0, -200]])
    values = fs.topk(x, 2, bias=bias, renormalize=True).values
    values *= 2
    assert_values_close(compute_gradient(values, x, torch.rand(3, 2)), 0)
