"""The GPU's search for a threshold: its rare paths, its batch invariance, and its cost."""

from math import inf, nan

import pytest
import torch
from torch import tensor

import fused_softmax as fs
from support.filters import list_valid_log_probs
from support.plans import set_gpu_tuning

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
CLASS_COUNT = 20_000  # 313 groups. The window is estimated from every fifth class.


def make_settings(row_count, top_k=0, top_p=1.0, min_p=0.0):
    """As tensors, so that one compiled kernel serves every case."""
    settings = {"temperature": 0.8, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return {name: torch.full((row_count,), value) for name, value in settings.items()}


def make_misleading_rows():
    """In each row, the estimated window misses the threshold or has too many candidates."""
    x = torch.randn(5, CLASS_COUNT)
    x[0, ::5] += 1.5  # the estimate is too high
    x[1, ::5] -= 1.5  # ... or too low
    x[2, ::5] = -inf  # ... or has no data
    x[3] = (x[3] * 0.7).round()  # more ties than candidates fit
    x[4] = x[4] * 1e-3 + (torch.arange(CLASS_COUNT) % 7 == 0)  # two dense clusters
    return x


@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"top_k": 12_000, "top_p": 0.9}], ids=str)
def test_kept_set_is_exact_when_the_estimate_is_wrong(backend, filters):
    x = make_misleading_rows()
    settings = make_settings(len(x), **filters)
    for row, actual in enumerate(fs.log_softmax(x, **settings)):
        valid = list_valid_log_probs(x, row, settings)
        matches = [expected for expected in valid if torch.equal(expected > -inf, actual > -inf)]
        assert matches, row
        torch.testing.assert_close(actual, matches[0].float())


def test_non_finite_wide_rows_are_as_without_filters(backend):
    x = torch.randn(4, CLASS_COUNT)
    x[0, 77], x[1, -1], x[2] = nan, inf, -inf
    y = fs.log_softmax(x, **make_settings(len(x), top_k=5, top_p=0.9))
    assert y[:3].isnan().all() and 1 <= (y[3] > -inf).sum() <= 5


@pytest.mark.parametrize("class_count", [10, CLASS_COUNT])
def test_min_p_beside_a_large_maximum(backend, class_count):
    """`max + temperature * log(min_p)` is `2^27 - 5`, which float32 rounds to the second logit."""
    x = torch.zeros(2, class_count)
    x[:, 3], x[:, 7] = 2.0**27, 2.0**27 - 8
    y = fs.log_softmax(x, **make_settings(2, min_p=tensor(-5 / 0.8).exp().item()))
    assert (y > -inf).nonzero().tolist() == [[0, 3], [1, 3]]


@pytest.mark.parametrize("class_count", [4000, CLASS_COUNT])  # one block, and several
def test_topk_of_wide_rows_with_many_candidates(backend, class_count):
    x = torch.randn(4, class_count)
    x[0] = x[0].clamp(max=1)  # ties in every group
    x[0, -30:] = 2 + torch.arange(30) % 4
    x[1, 3::7] = nan
    x[2] = x[2].sort().values  # every key of the best groups is a candidate
    x[3], x[3, -9:] = -inf, 0
    expected = x.nan_to_num(inf, inf, -inf).sort(descending=True, stable=True).indices
    for k in 50, 256:
        assert torch.equal(fs.topk(x, k).indices, expected[:, :k])


@pytest.mark.parametrize(("class_count", "softcap"), [(200, 5.0), (CLASS_COUNT, None)])
def test_sample_has_the_same_bits_in_any_batch(backend, monkeypatch, class_count, softcap):
    from fused_softmax_kernels.gpu import launch

    # From three rows on, the other kernels would get a specialized plan that splits no row.
    set_gpu_tuning(monkeypatch, min_specialized_numel=3 * class_count)
    monkeypatch.setattr(launch, "DEFAULT_SM_COUNT", 2)
    x, bias = torch.randn(6, class_count), torch.randn(class_count)
    settings = make_settings(6) | {"seed": torch.arange(6) * 977}
    settings["top_k"][1:3], settings["top_p"][2:4], settings["min_p"][4] = 100, 0.9, 0.01

    def sample_rows(logits, rows):
        row_settings = {name: values[rows] for name, values in settings.items()}
        return fs.sample(logits, bias=bias, softcap=softcap, **row_settings)

    expected = sample_rows(x, list(range(6)))
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    batches = [(x[rows], rows) for rows in ([2], [3, 0], [5, 4, 3, 2, 1, 0, 1])]
    batches += [(logits, list(range(6))) for logits in (misaligned, x.T.contiguous().T)]
    for logits, rows in batches:
        actual = sample_rows(logits, rows)
        assert torch.equal(actual.indices, expected.indices[rows])
        assert torch.equal(actual.log_probs, expected.log_probs[rows])


def test_widest_row(backend, simulator):
    x = torch.randn(1, 1 << 20).bfloat16()
    expected = x.float().sort(descending=True, stable=True).indices[:, :100]
    assert torch.equal(fs.topk(x, 100).indices, expected)
    (index,), (log_prob,) = fs.sample(x, top_p=0.9)
    valid = list_valid_log_probs(x, 0, {"top_p": 0.9})
    assert any(abs(log_prob - log_probs[index]) < 1e-6 * -log_prob for log_probs in valid)


@pytest.mark.parametrize(
    ("filters", "deviation", "max_reads", "max_instructions"),
    [
        ({}, 1, 1.2, 12_000),
        ({"min_p": 0.05}, 4, 1.2, 16_000),
        ({"top_k": 50}, 1, 1.2, 33_000),
        ({"top_k": 50, "top_p": 0.9}, 1, 1.2, 58_000),
        ({"top_p": 0.9}, 4, 1.5, 53_000),
        ({"top_p": 0.9}, 1, 4, 420_000),
    ],
    ids=str,
)
def test_cost_of_sampling(backend, simulator, filters, deviation, max_reads, max_instructions):
    """The limits are for a mean: `max_instructions` is per row, in the second launch."""
    x = deviation * torch.randn(4, 128_256)
    with simulator.record_counters() as launches:
        fs.sample(x, **make_settings(len(x), **filters))
    first, second = launches
    assert first.loads.bytes + second.loads.bytes < max_reads * x.nbytes
    assert second.instructions < max_instructions * len(x)
