"""softmax and log_softmax, on every backend."""

import itertools
from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import fused_softmax as fs
from fused_softmax.runtime import launch_cache
from support import reference
from support.reference import DTYPES, check_function, check_softmax, make_logits
from support.values import assert_values_close, compute_gradient, make_leaf

pytestmark = pytest.mark.usefixtures("backend")


def test_softmax_matches_known_values():
    assert_values_close(
        fs.softmax(tensor([-2, 0.3, 12.5])), [5.0434e-7, 5.0304e-6, 0.9999945], rtol=2e-5
    )
    assert_values_close(
        fs.softmax(tensor([5, 12, 12.5])), [3.4415e-4, 0.3774107, 0.6222451], rtol=2e-5
    )


def test_softmax_of_log_counts_normalizes_them():
    assert_values_close(fs.softmax(tensor([3.0, 0, 2]).log()), [0.6, 0, 0.4])


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_every_dim_matches_reference(name, dim):
    check_softmax(name, make_logits(5, 7, 9).requires_grad_(), dim)


@pytest.mark.parametrize("shape", [(2, 1, 1, 40), (9, 40), (2, 1, 9, 40), (2, 3, 9, 1), ()])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_mask_broadcasts_and_excludes_nan(name, shape):
    mask = torch.rand(shape) < 0.6
    x = make_logits(2, 3, 9, 40).masked_fill(~mask, torch.nan).requires_grad_()
    check_softmax(name, x, -1, mask=mask, temperature=1.7)


def test_temperature_can_omit_class_dim():
    x, temperature = make_logits(4, 5, 6), torch.rand(4, 6) + 0.5
    expected = fs.softmax(x, 1, temperature=temperature[:, None])
    assert torch.equal(fs.softmax(x, 1, temperature=temperature), expected)


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"), list(itertools.permutations(DTYPES, 2)), ids=str
)
def test_dtype_casts_the_input_first(input_dtype, output_dtype):
    x = make_logits(4, 50, dtype=input_dtype).requires_grad_()
    y, exact = fs.softmax(x, 1, output_dtype), x.detach().to(output_dtype).double().softmax(1)
    torch_result = (
        x.detach().to(output_dtype).to(torch.promote_types(output_dtype, torch.float32)).softmax(1)
    )
    assert y.dtype == output_dtype
    reference.assert_close(y.detach(), exact, torch_result, terms=0)
    assert torch.autograd.grad(y[0, 0], x)[0].dtype == input_dtype


def test_integer_input_is_accepted_with_dtype():
    x = torch.arange(6).view(2, 3)
    torch.testing.assert_close(fs.softmax(x, 1, torch.float32), x.softmax(1, torch.float32))


@pytest.mark.parametrize("temperature", [1e-14, 1e-60])
def test_near_zero_temperature_returns_one_hot(temperature):
    assert_values_close(fs.softmax(tensor([0.3, -0.9, 0.7]), temperature=temperature), [0, 0, 1])
    assert_values_close(fs.softmax(tensor([3e30, -9e30, 7e30]), temperature=temperature), [0, 0, 1])


def test_upstream_gradient_can_have_stride_zero():
    x = make_logits(20, 37).requires_grad_()
    actual = compute_gradient(fs.log_softmax(x).sum(), x)
    torch.testing.assert_close(actual, 1 - 37 * x.softmax(1))


def test_row_count_above_grid_y_limit_matches_pytorch():
    x = make_logits(65_600, 3)
    torch.testing.assert_close(fs.softmax(x), x.softmax(1))


def test_temperature_gradient_is_accurate_on_near_uniform_bfloat16_rows():
    x, target = (torch.randn(4, 8000) * 0.05).bfloat16(), torch.randint(8000, (4,))
    temperature = make_leaf(1.0)
    actual = F.nll_loss(fs.log_softmax(x, temperature=temperature).float(), target)
    exact = F.cross_entropy(x.double() / temperature, target)
    assert_values_close(
        compute_gradient(actual, temperature), compute_gradient(exact, temperature), rtol=2**-7
    )


def test_minus_infinity_keeps_temperature_gradient_finite():
    temperature = make_leaf(1.0)
    log_p = fs.log_softmax(tensor([-inf, 0, 1]), temperature=temperature)
    assert_values_close(compute_gradient(log_p, temperature, torch.ones(3)), 3 * 0.7310586 - 1)


def test_subnormal_probabilities_are_not_flushed():
    x = torch.zeros(64, 1000)
    x[:, -1] = 95
    p = fs.softmax(x)
    assert_values_close(p[:, :-1], 5.521e-42, rtol=3e-4)
    assert (p * p.log()).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("class_count", "dim"), [(3, 1), (1000, 1), (70_000, 1), (21, 0)])
def test_probabilities_are_accurate_across_subnormal_range(dtype, class_count, dim):
    finfo, row_count = torch.finfo(dtype), max(3000 // class_count, 1)
    spacing = finfo.tiny * finfo.eps  # the spacing of subnormals
    x = (torch.rand(row_count, class_count).double() * 24 - 4 + log(spacing)).clamp(max=0).to(dtype)
    x[:, :2] = 0
    x = x if dim else x.T.contiguous()
    exact = x.double().softmax(dim)
    # The exponent's rounding errors, as in `reference.assert_close`, plus the result's.
    exponent_error = (
        torch.finfo(torch.promote_types(dtype, torch.float32)).eps * 2 * (4 - log(spacing))
    )
    assert (
        (fs.softmax(x, dim) - exact).abs() <= (exponent_error + finfo.eps) * exact + spacing
    ).all()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_out_accepts_strided_empty_and_overlapping_tensors(name, launches):
    x, function = make_logits(6, 40).double(), getattr(fs, name)
    expected = getattr(x / 2, name)(1)
    shared = torch.cat([x, x])
    for logits, out in [
        (x, torch.empty_like(x)),
        (x, x.new_empty(241)[1:].view(6, 40)),
        (x, x.new_empty(40, 6).T),
        (x, x.new_empty(0)),
        (shared[6:], shared[3:9]),
        (x, x),
    ]:
        version = out._version
        assert function(logits, 1, temperature=2.0, out=out) is out
        torch.testing.assert_close(out, expected)
        assert out._version > version
    assert len(launches) == 6
    assert_values_close(
        function(tensor(3), 0, torch.float32, out=torch.empty(())), name == "softmax"
    )


def test_contiguous_out_needs_no_allocation():
    x, out = make_logits(6, 40), torch.empty(6, 40)
    fs.softmax(x)
    for entry in launch_cache.cache_entries.values():
        entry._allocators.clear()
    torch.testing.assert_close(fs.softmax(x, out=out), x.softmax(1))


def test_out_is_unmodified_after_error():
    x, out = make_logits(6, 40), torch.zeros(6, 40)
    for message, call in {
        "out must.*float64": lambda: fs.softmax(x, 1, torch.float64, out=out),
        "automatic differentiation": lambda: fs.softmax(x.clone().requires_grad_(), out=out),
        "single memory location": lambda: fs.softmax(x, out=out[:1].expand(6, 40)),
        "mask": lambda: fs.softmax(x, mask=x, out=out),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    assert not out.any()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("temperature", [2.0, "learned"])
def test_bias_and_its_gradient_match_reference(name, temperature):
    x, bias = make_logits(3, 4, 37).double().requires_grad_(), torch.randn(4, 37).double()
    if temperature == "learned":
        temperature = (torch.rand(3, 4, 1).double() + 0.5).requires_grad_()
    options = {"bias": bias.requires_grad_(), "temperature": temperature}
    check_function(getattr(fs, name), getattr(reference, name), x, -1, **options)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_bias_dtype_does_not_change_result_dtype(dtype):
    x, bias = make_logits(5, 70).mul(8).round().div(8).to(dtype), torch.randint(-9, 9, (70,)) / 4
    assert check_softmax("softmax", x.requires_grad_(), bias=bias).dtype == dtype


@pytest.mark.parametrize(("function", "masked_value"), [(fs.softmax, 0), (fs.log_softmax, -inf)])
def test_minus_infinity_bias_acts_as_mask(function, masked_value):
    x = make_leaf([[1, nan, 2], [1, 2, 3], [nan, 1, 1]])
    bias = make_leaf([[1, -inf, 0], [-inf, -inf, -inf], [0, 0, -inf]])
    y = function(x, bias=bias)
    unmasked_value = 0.5 if masked_value == 0 else log(0.5)
    assert_values_close(
        y,
        [
            [unmasked_value, masked_value, unmasked_value],
            [masked_value] * 3,
            [nan, nan, masked_value],
        ],
    )
    upstream, magnitude = (
        tensor([[1, inf, 0]] * 2 + [[1, 1, inf]]),
        0.25 if masked_value == 0 else 0.5,
    )
    for t in x, bias:
        assert_values_close(
            compute_gradient(y, t, upstream), [[magnitude, 0, -magnitude], [0, 0, 0], [nan, nan, 0]]
        )


@pytest.mark.parametrize(("temperature", "magnitude"), [(0.01, 8192), (128.0, 1e-4)])
def test_bias_gradient_is_not_rounded_to_float16(temperature, magnitude):
    x, bias, upstream = (
        torch.zeros(3).half(),
        make_leaf([0.0, 1, 2]),
        tensor([1.0, 0, -1]) * magnitude,
    )
    y = fs.softmax(x, 0, torch.float32, temperature=temperature, bias=bias)
    assert_values_close(
        compute_gradient(y, bias, upstream),
        compute_gradient(bias.softmax(0), bias, upstream),
        rtol=1e-5,
    )
