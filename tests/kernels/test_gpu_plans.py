"""Every kind of GPU plan runs all four kernels, and each test asserts which plan it ran."""

import pytest
import torch
import torch.nn.functional as F

import fused_softmax as fs
from fused_softmax.runtime import launch_cache
from support import reference
from support.plans import record_plans, run_divergence, run_four_kernels, set_gpu_tuning
from support.reference import (
    DTYPES,
    check_softmax,
    make_logits,
    make_targets,
)
from support.values import assert_values_close

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
SPECIALIZED, UNSPLIT = {"min_specialized_numel": 0}, {"programs_per_sm": 0}


# The shape and dim; the `Tuning` that selects the plan of a larger input; the expected plan.
GPU_PLANS = {
    "narrow": (
        (300, 10),
        1,
        {},
        {"classes_per_vector": 1, "packed": False, "fits_in_registers": True},
    ),
    "packed": ((301, 21), 1, SPECIALIZED, {"packed": True}),
    "packed, three classes": ((1301, 3), 1, SPECIALIZED, {"packed": True, "threads_per_row": 1}),
    "two classes": ((1301, 2), 1, SPECIALIZED, {"classes_per_vector": 2, "threads_per_row": 1}),
    "aligned": ((5, 520), 1, {}, {"fits_in_registers": True, "has_peel": False}),
    "odd": ((9, 521), 1, SPECIALIZED, {"fits_in_registers": True, "has_peel": True}),
    "looping": (
        (3, 40000),
        1,
        UNSPLIT,
        {"fits_in_registers": False, "has_peel": False, "is_split": False},
    ),
    "looping, odd": (
        (3, 50257),
        1,
        SPECIALIZED | UNSPLIT,
        {"fits_in_registers": False, "has_peel": True, "is_split": False},
    ),
    "split, odd": (
        (2, 33_001),
        1,
        {},
        {"fits_in_registers": False, "has_peel": True, "is_split": True},
    ),
    "inner": (
        (2, 21, 12, 16),
        1,
        SPECIALIZED,
        {"fits_in_registers": True, "is_column_major": True},
    ),
    "short inner": (
        (70, 5, 3),
        1,
        {},
        {"fits_in_registers": True, "is_column_major": True, "rows_per_vector": 1},
    ),
    "inner, looping": ((2, 5000, 12), 1, UNSPLIT, {"is_column_major": True, "is_split": False}),
    "inner, split": ((9000, 12), 0, {}, {"is_column_major": True, "is_split": True}),
}


def record_gpu_plans(monkeypatch, **tuning):
    from fused_softmax_kernels.gpu import launch

    set_gpu_tuning(monkeypatch, **tuning)
    return record_plans(monkeypatch, launch)


@pytest.mark.parametrize("dtype", [*DTYPES, "options"], ids=str)
@pytest.mark.parametrize("name", GPU_PLANS)
def test_triton_plan(backend, monkeypatch, launches, name, dtype):
    shape, dim, tuning, expected = GPU_PLANS[name]
    plans = record_gpu_plans(monkeypatch, **tuning)
    run_four_kernels("gpu", launches, shape, dim, dtype)
    # The last kernel reduces nothing, so it splits every wide row.
    for plan in plans[:1] if dtype == "options" else plans[:3]:
        actual = plan.tiling._asdict()
        actual |= {
            "is_split": plan.split_count > 1,
            "is_column_major": plan.config.thread_axis == 1,
        }
        assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize(("row_count", "launch_count"), [(4, 1), (4096, 1), (4100, 2)])
def test_loss_is_summed_in_order_at_any_tile_count(
    pytestconfig, backend, triton_device, row_count, launch_count
):
    """The last of up to 1,024 programs sums the tiles, and beyond that a second launch does."""
    if triton_device == "cpu" and not pytestconfig.simulator:
        pytest.skip("the interpreter is too slow for so many programs")
    x = make_logits(row_count, 520)
    target = make_targets(x, ignored=0.1)
    first, second = (fs.cross_entropy(x, target, label_smoothing=0.1) for _ in range(2))
    expected = F.cross_entropy(x.double(), target, label_smoothing=0.1).float()
    torch.testing.assert_close(first, expected)
    assert torch.equal(first, second)
    (entry,) = launch_cache.cache_entries.values()
    assert len(entry.launch.stages) == launch_count


def test_cluster_plan(pytestconfig, backend, monkeypatch):
    pytest.importorskip("triton", minversion="3.9")
    if pytestconfig.simulator:
        pytest.skip("the simulator does not implement clusters")
    plans = record_gpu_plans(monkeypatch, num_ctas=8)
    check_softmax("softmax", make_logits(2, 50_257).requires_grad_())
    assert [plan.tiling.num_ctas for plan in plans] == [2, 4]


@pytest.mark.parametrize("name", [name for name in GPU_PLANS if "looping" not in name])
def test_divergence(backend, monkeypatch, launches, name):
    shape, dim, tuning, _ = GPU_PLANS[name]
    plans = record_gpu_plans(monkeypatch, **tuning)
    run_divergence("gpu", launches, shape, dim)
    assert plans[0].config.fits_in_registers == ("split" not in name)
    assert (plans[0].split_count > 1) == ("split" in name)


@pytest.mark.parametrize("tuning", [{"programs_per_sm": 8}, UNSPLIT], ids=["split", "looping"])
def test_wide_kl_is_accurate_with_and_without_a_second_pass(backend, monkeypatch, tuning):
    """The rows are: far apart, close, shifted, infinitely far, -inf on both sides, NaN."""
    plans = record_gpu_plans(monkeypatch, **tuning)
    x = make_logits(6, 20_001)
    teacher = x + torch.randn_like(x) * torch.tensor([[3], [1e-3], [3], [3], [3], [3]])
    teacher[2] += 1000
    x[3, 7], x[4, ::2], teacher[4, ::2], x[5, -1] = -torch.inf, -torch.inf, -torch.inf, torch.nan
    expected = reference.divergence(
        x.double().nan_to_num(torch.nan, None, -1e4),
        teacher.double().nan_to_num(neginf=-1e4),
        reduction="none",
    )
    expected[3] = torch.inf
    actual = fs.divergence(x, teacher, reduction="none")
    assert_values_close(actual[1], expected[1], rtol=1e-3)
    assert_values_close(actual[[0, 2, 3, 4, 5]], expected[[0, 2, 3, 4, 5]], rtol=1e-5)
    assert not plans[0].config.fits_in_registers and (plans[0].split_count > 1) == (
        tuning is not UNSPLIT
    )
