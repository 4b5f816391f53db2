"""softmax and log_softmax with top-k, top-p and min-p, on every backend."""

from math import inf, nan

import pytest
import torch
from torch import tensor

import fused_softmax as fs
from support import reference
from support.filters import (
    FILTER_SETTINGS,
    compute_filtered_log_probs,
    list_valid_log_probs,
    make_per_row_settings,
)
from support.reference import check_function, check_softmax, make_logits
from support.selection import make_edge_case_rows
from support.values import assert_values_close

pytestmark = pytest.mark.usefixtures("backend")


def check_rows(x, **settings):
    dtype = torch.promote_types(x.dtype, torch.float32)
    for row, actual in enumerate(fs.log_softmax(x, -1, dtype, **settings)):
        # Rounding `d` to float32 takes the lowest float to -inf.
        is_kept = actual > -1e38
        valid = list_valid_log_probs(x, row, settings)
        matches = [expected for expected in valid if torch.equal(expected > -1e38, is_kept)]
        assert matches, row
        error = (actual - matches[0]).abs() / (1 - matches[0])
        assert error[is_kept].max() < 1e-6


@pytest.mark.parametrize("settings", FILTER_SETTINGS[1:], ids=str)
@pytest.mark.parametrize(
    ("class_count", "dtype"), [(10, torch.float32), (999, torch.bfloat16)], ids=str
)
def test_kept_set_and_log_probs(settings, class_count, dtype, launches):
    check_rows(make_edge_case_rows(class_count, dtype), **settings)
    assert [kernel for _, kernel in launches] == ["filtered_softmax"]


def test_per_row_settings_on_split_rows(threads):
    threads(3)
    x = make_edge_case_rows(20_001)
    settings = make_per_row_settings(x)
    for rows in slice(0, 2), slice(2, 8):
        check_rows(x[rows], **{name: t[rows] for name, t in settings.items()})


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_gradients_treat_the_kept_set_as_constant(name):
    filters = {"top_k": 12, "top_p": 0.97}
    x, mask = make_logits(5, 40).double().requires_grad_(), torch.rand(40) < 0.9
    options = {
        "temperature": (torch.rand(5, 1).double() + 1).requires_grad_(),
        "bias": torch.randn(40).double().requires_grad_(),
        "softcap": 9.0,
    }
    z = reference.transform_logits(x, mask=mask, **options).detach()
    is_kept = torch.stack([compute_filtered_log_probs(row, **filters) for row in z]) > -inf
    check_function(
        lambda x, **options: getattr(fs, name)(x, mask=mask, **filters, **options),
        lambda x, **options: getattr(reference, name)(x, mask=is_kept, **options),
        x,
        **options,
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softcap_without_filters(name):
    check_softmax(name, make_logits(5, 40).requires_grad_(), softcap=5.0, temperature=0.7)


def test_result_is_the_distribution_that_sample_draws_from():
    x, bias = make_logits(6, 300), torch.randn(300)
    options = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "bias": bias, "softcap": 9.0}
    indices, log_probs = fs.sample(x, **options)
    expected = fs.softmax(x, **options).gather(1, indices[:, None])[:, 0]
    assert_values_close(log_probs.exp(), expected, 1e-5)


def test_non_finite_and_masked_rows_are_as_without_filters():
    x = tensor([[0, nan, 1], [0, inf, 1], [-inf] * 3, [nan, 1, 2], [nan, 1, 2], [0, nan, 1]])
    mask = torch.ones(6, 3, dtype=torch.bool)
    mask[3], mask[4:, 0] = False, False
    expected = [[nan] * 3] * 3 + [[0, 0, 0], [0, 0, 1], [0, nan, nan]]
    assert_values_close(fs.softmax(x, top_k=1, top_p=0.5, mask=mask), expected)


def test_shapes_layouts_and_out():
    x = make_logits(2, 10, 3).mT
    expected = fs.softmax(x.contiguous(), -1, top_k=3)
    out = torch.empty(2, 3, 10)
    assert fs.softmax(x, 2, top_k=3, out=out) is out
    assert_values_close(out, expected)
    assert fs.softmax(tensor(4.0), top_p=0.5) == 1
    for shape in (0, 3), (2, 0):
        assert fs.softmax(torch.zeros(shape), top_k=2).shape == shape


def test_input_is_rounded_to_a_narrower_dtype_first():
    y = fs.softmax(tensor([1.0, 1.001, 0]), dtype=torch.bfloat16, top_k=1)
    assert y.tolist() == [0.5, 0.5, 0] and y.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "need the classes last, got dim=0", {"dim": 0, "top_k": 1}),
        (ValueError, "top_k must not be negative", {"top_k": -1}),
        (TypeError, "top_k must be an integer", {"top_k": 1.0}),
        (ValueError, "top_p must be", {"top_p": 1.5}),
        (ValueError, "temperature must be positive", {"min_p": 0.1, "temperature": 0}),
    ],
)
def test_invalid_number_raises(error, message, options):
    with pytest.raises(error, match=message):
        fs.softmax(torch.zeros(2, 10), **options)


@pytest.mark.parametrize(("name", "value"), [("top_k", -2), ("top_p", nan), ("min_p", 1.5)])
def test_invalid_tensor_is_reported(expect_bad_value, name, value):
    with expect_bad_value(ValueError, f"{name} must be .* got {value}", ""):
        fs.softmax(torch.zeros(2, 10), **{name: tensor([1, value])})
