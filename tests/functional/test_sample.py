"""sample, on every backend."""

from math import inf, log, nan
from types import SimpleNamespace

import pytest
import scipy.stats
import torch
from torch import tensor

import fused_softmax as fs
from fused_softmax.ops import sample as sample_op
from fused_softmax.runtime.random import draw_random_bits
from fused_softmax_kernels.reference.random import compute_random_bits
from fused_softmax_kernels.signatures import RANDOM_BITS
from support.filters import (
    FILTER_SETTINGS,
    compute_filtered_log_probs,
    list_valid_log_probs,
    make_per_row_settings,
)
from support.selection import make_edge_case_rows
from support.values import assert_values_close

pytestmark = pytest.mark.usefixtures("backend")


def check_rows(x, **settings):
    """A draw's log-probability determines the mass that was kept, and therefore the kept set."""
    for row, (index, log_prob) in enumerate(zip(*fs.sample(x, **settings), strict=True)):
        valid = [log_probs[index] for log_probs in list_valid_log_probs(x, row, settings)]
        assert any(abs(log_prob - value) < 1e-6 * (1 - value) < inf for value in valid), row


@pytest.mark.parametrize("settings", FILTER_SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("class_count", "dtype"), [(10, torch.float32), (999, torch.bfloat16)], ids=str
)
def test_kept_set_and_log_probs(settings, class_count, dtype):
    check_rows(make_edge_case_rows(class_count, dtype), **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_per_row_settings_on_split_rows(dtype, threads):
    threads(3)
    x = make_edge_case_rows(40_001 if dtype == torch.float32 else 8200, dtype)
    settings = make_per_row_settings(x)
    for rows in slice(0, 2), slice(2, 4), slice(4, 6), slice(6, 8):
        check_rows(x[rows], **{name: t[rows] for name, t in settings.items()})


def test_draws_follow_the_distribution():
    x, draw_count = tensor([0.5, -inf, 2, 1, 1, -3, 0, 9, 1.5, -0.5]), 4000
    settings = {"temperature": 1.3, "top_k": 7, "top_p": 0.95, "mask": x != 9}
    expected = compute_filtered_log_probs(x, **settings).exp()
    generator = torch.Generator(x.device).manual_seed(0)
    result = fs.sample(x.expand(draw_count, -1), generator=generator, **settings).indices
    counts = result.bincount(minlength=10).double()
    assert not counts[expected == 0].any()
    observed, expected_counts = (t[expected > 0].cpu() for t in (counts, draw_count * expected))
    assert scipy.stats.chisquare(observed, expected_counts).pvalue > 1e-3


def test_each_class_of_a_wide_row_is_drawn_in_proportion_to_its_probability(monkeypatch, threads):
    """Evenly spaced numbers draw each class in proportion. The last class has probability 1e-12."""
    threads(3)
    monkeypatch.setattr(sample_op, "_can_kernel_use_generator", lambda x, spec: False)
    x = torch.full((40_001,), -inf)
    classes, weights = [5, 300, 8197, 21_000, 39_999], tensor([1.0, 4, 2, 1, 2])
    x[classes] = weights.log()
    for number in torch.arange(10).double().add(0.5) / 10:
        random = (number * 2**RANDOM_BITS).long()
        monkeypatch.setattr(torch, "randint", lambda *a, random=random, **k: random)
        weights[classes.index(fs.sample(x).indices)] -= 1
    assert not weights.any()
    x[classes[1:]], x[classes[-1]], sampled_indices = -inf, log(1e-12), set()
    for random in tensor(2**RANDOM_BITS - 5000), tensor(2**RANDOM_BITS - 15_000):
        monkeypatch.setattr(torch, "randint", lambda *a, random=random, **k: random)
        sampled_indices.add(fs.sample(x).indices.item())
    assert sampled_indices == {5, 39_999}


@pytest.mark.parametrize("class_count", [10, 9000])
def test_greedy_rows_take_the_first_argmax(class_count):
    x = make_edge_case_rows(class_count)
    for temperature in 0, torch.zeros(8).index_fill(0, tensor(0), 1e-30):
        result = fs.sample(x, temperature=temperature, top_p=0.5)
        assert torch.equal(result.indices, x.argmax(1))
        assert_values_close(result.log_probs, 0)


def test_shapes_seeds_and_no_gradient():
    x = torch.randn(2, 10, 3).mT.requires_grad_()
    first, second = (
        fs.sample(x, generator=torch.Generator(x.device).manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first.indices, second.indices) and not first.log_probs.requires_grad
    assert_values_close(
        first.log_probs, x.log_softmax(2).gather(2, first.indices[..., None])[..., 0].detach(), 1e-5
    )
    assert fs.sample(x[:0]).indices.shape == (0, 3) and fs.sample(x[0, 0]).indices.shape == ()


def test_temperature_of_minus_zero_is_greedy():
    x = tensor([[0.0, 3, 1], [2, 0, 2]])
    for temperature in -0.0, tensor([-0.0, -0.0]):
        assert fs.sample(x, temperature=temperature).indices.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("message", "row", "settings"),
    [
        ("input has NaN", [0, nan], {}),
        ("input has NaN", [0, nan], {"temperature": 0}),
        ("input has NaN", [inf, 0], {"top_k": 1}),
        ("nothing to draw", [-inf, -inf], {"top_p": 0.5}),
        ("nothing to draw", [0, 0], {"mask": [[True], [False]]}),
        ("temperature.*-1", [0, 0], {"temperature": [1.0, -1]}),
        ("top_k.*-2", [0, 0], {"top_k": [1, -2]}),
        ("top_p.*nan", [0, 0], {"top_p": [1, nan]}),
        ("min_p.*1.5", [0, 0], {"min_p": [0, 1.5]}),
    ],
)
def test_bad_row_is_reported(expect_bad_value, message, row, settings):
    x = tensor([[0.0, 1], row])
    with expect_bad_value(ValueError, rf"(?=.*row \[1\]).*{message}", "sample: a row has NaN"):
        fs.sample(x, **{n: tensor(v) if isinstance(v, list) else v for n, v in settings.items()})


def test_random_bits_on_a_device_whose_randint_has_32(monkeypatch):
    randint = torch.randint
    monkeypatch.setattr(torch, "randint", lambda *a, **k: randint(*a, **k) & 0xFFFFFFFF)
    x = SimpleNamespace(is_cpu=False, is_cuda=False, shape=(4000, 2), device="cpu")
    bits = draw_random_bits(x, None)[:, None] >> torch.arange(63, device="cpu") & 1
    means = bits.double().mean(0)
    assert ((means[:53] - 0.5).abs() < 0.05).all() and not means[53:].any()


@pytest.mark.parametrize("class_count", [10, 9000])
def test_bias_and_softcap(class_count):
    x = 4 * torch.randn(4, class_count)
    bias = torch.randn(4, class_count).where(torch.rand(4, class_count) < 0.8, -inf)
    x[bias == -inf], bias[:, 0], x[:, 0] = nan, 0, 1
    options = {"softcap": 4.0, "temperature": 0.5, "top_k": 6, "top_p": 0.9}
    result = fs.sample(x, bias=bias, **options)
    for row, (index, log_prob) in enumerate(zip(*result, strict=True)):
        expected = compute_filtered_log_probs(x[row].nan_to_num(), bias=bias[row], **options)
        # `softcap` is accurate to 2 units in the last place, of logits up to 8, on both sides.
        assert abs(log_prob - expected[index]) < 1e-5


def test_greedy_rows_add_the_bias_to_the_unscaled_logits():
    x, bias = tensor([[0.0, 3, 1], [2, 0, 1]]), tensor([[0.0, -2.5, 0], [-inf, 1, 0]])
    for temperature in 0, torch.zeros(2):
        result = fs.sample(x, temperature=temperature, bias=bias)
        assert result.indices.tolist() == [2, 1] and not result.log_probs.any()


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_philox_matches_the_published_test_vector():
    """Random123's known answer for a zero key and counter begins 6627e8d5 e169c58d."""
    assert compute_random_bits(tensor(0), tensor(0)) == 0x6627E8D5_E169C58D >> (64 - RANDOM_BITS)


def test_seed_and_offset_select_the_philox_output():
    """A draw from 2^12 equal logits is the leading 12 bits of the random number."""
    seed = tensor([0, 1, -1, 2**40 + 5, -(2**63)])
    x = torch.zeros(5, 1 << 12)
    for offset in None, 3, 2**33 + 1, -3, tensor([9, 0, 2**35, 1, 2**63 - 1]):
        bits = compute_random_bits(seed, torch.as_tensor(0 if offset is None else offset))
        indices = fs.sample(x, seed=seed, offset=offset).indices
        assert torch.equal(indices, bits >> (RANDOM_BITS - 12))


@pytest.mark.parametrize("class_count", [20, 9001])
def test_seeded_draw_does_not_depend_on_the_batch(class_count, threads):
    threads(3)
    row_count = 40 if class_count == 20 else 5
    x, seed = 2 * torch.randn(row_count, class_count), torch.arange(row_count) * 977
    options = {"temperature": 0.8, "top_p": 0.9, "offset": 17}
    generator_state = torch.get_rng_state()
    expected = fs.sample(x, seed=seed, **options).indices
    for rows in [3], [4, 3], [1, 0, 3]:
        assert torch.equal(fs.sample(x[rows], seed=seed[rows], **options).indices, expected[rows])
    assert torch.equal(torch.get_rng_state(), generator_state)
    with fs.backend("torch"):
        assert torch.equal(fs.sample(x, seed=seed, **options).indices, expected)


def test_seed_broadcasts_against_the_rows():
    x, seed, offset = torch.zeros(3, 3, 1 << 12), tensor([[1], [2], [3]]), tensor([[7, 8, 9]])
    indices = fs.sample(x, seed=seed, offset=offset).indices
    assert torch.equal(indices, compute_random_bits(seed, offset) >> (RANDOM_BITS - 12))
    with pytest.raises(RuntimeError, match="seed must have one dimension per row dimension"):
        fs.sample(x, seed=seed[:, 0])


def test_consecutive_offsets_follow_the_distribution():
    x, draw_count = tensor([0.5, 2, 1, 0, 1.5]), 2000
    result = fs.sample(x.expand(draw_count, -1), seed=tensor(3), offset=torch.arange(draw_count))
    expected_counts = draw_count * x.double().softmax(0)
    assert (
        scipy.stats.chisquare(result.indices.bincount().cpu(), expected_counts.cpu()).pvalue > 1e-3
    )


class CudaLikeGenerator(torch.Generator):
    offset = 0

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_kernel_draws_from_the_state_of_a_cuda_generator(monkeypatch):
    x = torch.zeros(64, 1 << 10)
    generator = torch.Generator("cuda") if x.is_cuda else CudaLikeGenerator()
    generator.manual_seed(2**64 - 2)
    monkeypatch.setattr(sample_op, "_can_kernel_use_generator", lambda x, spec: True)
    monkeypatch.setattr(torch, "randint", None)
    for counter in range(4):  # the last two are cache hits
        indices = fs.sample(x, generator=generator).indices
        assert indices[0] == compute_random_bits(tensor(-2), tensor(counter)) >> (RANDOM_BITS - 10)
        assert len(indices.unique()) > 50 and generator.get_offset() == 4 * (counter + 1)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "generator must be a torch.Generator, got int", {"generator": 3}),
        (ValueError, "generator and seed", {"generator": torch.Generator(), "seed": [1, 2]}),
        (ValueError, "offset requires seed", {"offset": 1}),
        (TypeError, "seed must be a Tensor", {"seed": 1}),
        (RuntimeError, "seed must have an integer dtype", {"seed": [1.0, 2]}),
        (RuntimeError, "seed must broadcast", {"seed": [1, 2, 3]}),
        (ValueError, "offset must fit in 64 bits", {"seed": [1, 2], "offset": 2**63}),
        (TypeError, "offset must be an integer", {"seed": [1, 2], "offset": 1.0}),
        (RuntimeError, "offset must have an integer dtype", {"seed": [1, 2], "offset": [0.5, 1]}),
    ],
)
def test_invalid_random_options_raise_after_valid_calls(error, message, options):
    x = torch.zeros(2, 10)
    for _ in range(3):
        fs.sample(x), fs.sample(x, seed=tensor([1, 2]))
    with pytest.raises(error, match=message):
        fs.sample(x, **{n: tensor(v) if isinstance(v, list) else v for n, v in options.items()})
