"""The CPU's sampling kernel returns the same class under every launch plan."""

import bisect

import pytest
import torch

from fused_softmax_kernels.cpu.common import system
from fused_softmax_kernels.cpu.launch import Launch
from fused_softmax_kernels.reference import select as reference
from fused_softmax_kernels.signatures import (
    RANDOM_BITS,
    SAMPLE,
    CompileFlags,
    Filters,
    RandomSource,
    SampleOutput,
    Scalars,
    SoftmaxInputs,
)
from support.selection import make_edge_case_rows

# Class count: [(row count, thread count, whether rows are adjacent in memory, tile shape)].
PLANS = {
    201: [(1, 1, False, (1, 32)), (5, 1, False, (4, 8)), (9, 1, True, (8, 1))],
    70_001: [
        (1, 1, False, (1, 32)),
        (1, 3, False, (1, 32)),  # three threads split the row
        (5, 2, False, (1, 32)),  # both threads split every row
        (9, 2, True, (8, 1)),
    ],
}
SCALE = 1.25


@pytest.fixture(autouse=True)
def avx2_plans(monkeypatch):
    """The tile shapes above are for 32-byte registers, and compile for any CPU."""
    monkeypatch.setattr(system, "REGISTER_BYTES", 32)


def run_sample(logits, bits, scalars):
    """Returns the kernel's `SampleOutput` and its tile shape."""
    random = RandomSource(bits=torch.full((len(logits.x),), bits))
    out = SampleOutput(torch.full_like(random.bits, -2), torch.full((len(logits.x),), torch.nan))
    records = logits, Filters(), random, out
    launch = Launch(SAMPLE, 1, records, CompileFlags(scaled=True))
    launch.run([t for record in records for t in record if t is not None], scalars)
    return out, launch.compiled.config.tile_shape


def sample_under_each_plan(threads, x, bias, bits, scalars):
    """Yields the index and log-probability of the row `x`, as the last row of each batch."""
    for row_count, thread_count, is_column_major, expected_shape in PLANS[len(x)]:
        threads(thread_count)
        batch = torch.cat([torch.randn(row_count - 1, len(x)), x[None]])
        batch = batch.T.contiguous().T if is_column_major else batch
        logits = SoftmaxInputs(batch, bias=bias.expand_as(batch))
        out, tile_shape = run_sample(logits, bits, scalars)
        assert tile_shape == expected_shape
        yield out.indices[-1].item(), out.log_probs[-1].item()


@pytest.mark.parametrize("class_count", PLANS)
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}, {"top_k": 100, "top_p": 0.8}], ids=str)
def test_boundary_between_classes_is_the_same_under_every_plan(threads, class_count, filters):
    """The margin is 2^-40 of the mass. Sums in float32 would move a boundary by about 2^-24."""
    threads(1)
    x, bias, scalars = torch.randn(class_count), torch.randn(class_count), Scalars(SCALE, **filters)

    def sample_index(bits):
        return run_sample(SoftmaxInputs(x[None], bias=bias[None]), bits, scalars)[0].indices.item()

    middle_index, margin = sample_index(2 ** (RANDOM_BITS - 1)), 2 ** (RANDOM_BITS - 40)
    boundary = bisect.bisect_left(range(2**RANDOM_BITS), middle_index, key=sample_index)
    cases = {bits: sample_index(bits) for bits in (boundary - margin, boundary + margin)}
    assert cases[boundary - margin] < cases[boundary + margin] == middle_index
    for bits, expected in cases.items():
        results = sample_under_each_plan(threads, x, bias, bits, scalars)
        assert {index for index, _ in results} == {expected}


@pytest.mark.parametrize("class_count", PLANS)
def test_top_p_threshold_is_the_same_under_every_plan(threads, class_count):
    """Uses adjacent float32 values of `top_p` that keep different classes."""
    threads(1)
    x, bias = torch.randn(class_count), torch.randn(class_count)

    def make_scalars(ulp_count):
        return Scalars(SCALE, top_p=ulp_count * 2.0**-24)

    def compute_surprisal(ulp_count):  # of class 0, which increases with the kept mass
        logits = SoftmaxInputs(x[None], bias=bias[None])
        return -run_sample(logits, 0, make_scalars(ulp_count))[0].log_probs.item()

    x[0], bias[0] = 3, 0  # always kept, so 0 as the random bits selects it
    for top_p in 0.7, 0.9:
        surprisal = compute_surprisal(int(top_p * 2**24))
        boundary = bisect.bisect_left(range(2**24), surprisal, 2**23, key=compute_surprisal)
        cases = {count: compute_surprisal(count) for count in (boundary - 1, boundary)}
        assert cases[boundary - 1] < cases[boundary]
        for ulp_count, expected in cases.items():
            results = sample_under_each_plan(threads, x, bias, 0, make_scalars(ulp_count))
            assert set(results) == {(0, -expected)}


@pytest.mark.parametrize("top_k", [32, 33, 700, 2187, 2189, 70_000])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_each_lower_bound_for_top_k_matches_the_reference(threads, top_k, thread_count):
    """A row has 32 lanes and 2,188 steps. The extreme bits select the first and last kept class."""
    threads(thread_count)
    x = make_edge_case_rows(70_001)
    logits, scalars = SoftmaxInputs(x, bias=torch.zeros_like(x)), Scalars(0.125, top_k=top_k)
    for bits in 0, 2**RANDOM_BITS - 2**20:
        random = RandomSource(bits=torch.full((len(x),), bits))
        expected = reference.sample(logits, Filters(), random, scalars)
        torch.testing.assert_close(run_sample(logits, bits, scalars)[0], expected)
