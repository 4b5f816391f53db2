"""Runs the kernels under each kind of CPU launch plan, and asserts which plan was selected."""

import pytest
import torch

import fused_softmax as fs
from fused_softmax_kernels.cpu import launch, plan
from fused_softmax_kernels.cpu.common import system
from support.plans import check_all_kernels, run_divergence, run_four_kernels
from support.reference import (
    DTYPES,
    check_softmax,
    make_logits,
    make_targets,
)

CASES = {
    "two classes": ((9001, 2), 1, {"is_single_step": True, "tile_shape": (16, 2)}),
    "three classes": ((6001, 3), 1, {"is_single_step": True, "tile_shape": (16, 3)}),
    "narrow": ((2001, 10), 1, {"is_single_step": False, "tile_shape": (16, 4)}),
    "medium": ((133, 100), 1, {"tile_shape": (4, 16)}),
    "wide": ((19, 1031), 1, {"tile_shape": (1, 64), "has_row_buffer": True}),
    "wider": ((3, 20_011), 1, {"has_row_buffer": True}),
    "widest, pipelined": ((5, 270_001), 1, {"tile_shape": (1, 64)}),
    "split across threads": (
        (2, 1_100_007),
        1,
        {"has_row_buffer": False, "use_float64_sums": True},
    ),
    "inner": ((3, 21, 19, 20), 1, {"tile_shape": (64, 1)}),
    "short inner": ((700, 9, 3), 1, {"tile_shape": (16, 4)}),
    "inner, shorter than a register": ((70, 35, 7), 1, {"tile_shape": (4, 16)}),
    "inner, split across threads": (
        (9000, 16),
        0,
        {"tile_shape": (16, 1), "use_float64_sums": True},
    ),
}
PIPELINED_CASES = {False: ["wide", "widest, pipelined"]}
PIPELINED_CASES[True] = [*PIPELINED_CASES[False], "medium"]  # float64 halves the lane count

numba_backend = pytest.mark.parametrize("backend", ["numba"], indirect=True)


@pytest.fixture
def configs(monkeypatch):
    """The config of each new launch plan. Plans are for AVX-512, and compile for any CPU."""
    recorded = []

    def record_config(*arguments):
        launch_plan = plan.make_launch_plan(*arguments)
        recorded.append(launch_plan.config)
        return launch_plan

    monkeypatch.setattr(system, "REGISTER_BYTES", 64)
    monkeypatch.setattr(launch, "make_launch_plan", record_config)
    return recorded


def is_pipelined(config):
    return config.function_name == plan.PIPELINED_SOFTMAX


@numba_backend
@pytest.mark.parametrize("dtype", [*DTYPES, "options"], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_plan_runs_softmax_and_loss_kernels(backend, configs, launches, threads, name, dtype):
    shape, dim, expected = CASES[name]
    threads(3)
    run_four_kernels("cpu", launches, shape, dim, dtype)
    is_16_bit = dtype in DTYPES[1:3]  # the output is too narrow to be the row buffer
    assert configs[0].reads_output == (name.startswith(("wider", "widest")) and not is_16_bit)
    is_plain = dtype in (torch.float32, torch.float64)
    assert is_pipelined(configs[0]) == (
        is_plain and name in PIPELINED_CASES[dtype == torch.float64]
    )
    if dtype != torch.float64:
        assert {key: getattr(configs[0], key) for key in expected} == expected


@numba_backend
@pytest.mark.parametrize("thread_count", [1, 2, 5, 16])
def test_results_are_correct_and_deterministic_for_any_thread_count(backend, threads, thread_count):
    threads(thread_count)
    for x in (
        make_logits(1, 70_001),
        make_logits(3, 70_001),
        make_logits(7, 170_001),
        make_logits(37, 1031),
    ):
        check_all_kernels(x, 1)
        target = make_targets(x, ignored=0)
        assert len({fs.cross_entropy(x, target).item() for _ in range(5)}) == 1
        assert torch.equal(fs.softmax(x, 1), fs.softmax(x, 1))


@numba_backend
@pytest.mark.parametrize("name", CASES)
def test_plan_runs_divergence_kernels(backend, launches, threads, name):
    threads(3)
    run_divergence("cpu", launches, *CASES[name][:2])


@pytest.fixture
def always_nontemporal(monkeypatch):
    """Enables nontemporal stores for outputs of any size."""
    monkeypatch.setattr(plan, "MIN_NONTEMPORAL_BYTES", 0)
    plan._make_config.cache_clear()
    yield
    plan._make_config.cache_clear()


@numba_backend
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("thread_count", [1, 3, 16])
def test_pipeline_applies_per_row_temperature_and_mask(
    backend, configs, threads, name, thread_count
):
    """Covers one and many rows per thread, outer axes that do not merge, and split rows."""
    threads(thread_count)
    for x in (
        make_logits(1, 130),
        make_logits(2, 197),
        make_logits(3, 9, 1001)[:, 2:],
        make_logits(5, 70_001),
    ):
        x[..., 0, 1], mask = -torch.inf, torch.rand(x.shape) < 0.7
        temperature = 0.5 + torch.rand(*x.shape[:-1], 1)
        check_softmax(name, x, -1, mask=mask, temperature=temperature)
    assert len(configs) == 4 and all(is_pipelined(config) for config in configs)


@numba_backend
def test_pipeline_does_not_propagate_nan_to_adjacent_rows(backend, configs):
    x = make_logits(9, 300)
    x[1, 7], x[3], x[5, 299], x[7, 0] = torch.nan, -torch.inf, torch.inf, 95 + x[7].max()
    result = fs.softmax(x, 1)
    torch.testing.assert_close(result, x.softmax(1), equal_nan=True)
    assert is_pipelined(configs[0]) and result[7, 1:].max() > 0


@numba_backend
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize(
    ("shape", "order", "dim", "tile_shape"),
    [
        ((203, 131), (1, 0), 1, (16, 8)),
        ((203, 131), (1, 0), 0, (16, 8)),
        ((17_001, 19), (1, 0), 1, (16, 8)),  # too wide to buffer, and split across threads
        ((37, 3, 9), (2, 1, 0), 2, (8, 8)),
        ((35, 6, 21), (2, 1, 0), 0, (16, 8)),  # the inner axis is strided in the input
    ],
    ids=str,
)
def test_transposed_operands_use_two_dimensional_tiles(
    backend, configs, threads, shape, order, dim, tile_shape, dtype
):
    threads(3)
    x = make_logits(*shape, dtype=dtype).permute(order).requires_grad_()
    y = check_softmax("softmax", x, dim)
    assert configs[0].tile_shape == tile_shape and y.is_contiguous()
    y, grad = fs.softmax(x, dim), torch.randn_like(x)  # which has the strides of `x`
    result = [torch.autograd.grad(y, x, g, retain_graph=True) for g in (grad, grad.contiguous())]
    torch.testing.assert_close(*result)


@numba_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(37, 53, 21), (5, 4, 2203, 6)], ids=str)
def test_logits_with_unit_stride_on_an_outer_axis_are_copied(
    backend, configs, threads, shape, dtype
):
    threads(3)
    x = make_logits(*shape, dtype=dtype).transpose(1, -1)[:, 1:].requires_grad_()
    mask = torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1)) != 2
    check_softmax("softmax", x, 0, mask=mask, temperature=0.5)
    assert configs[0].kernel.name == "copy"
    for _ in range(3):  # the last hits the call cache
        assert torch.equal(fs.softmax(x, 0), fs.softmax(x.contiguous(), 0))


def test_bucketed_size_compares_with_thresholds_as_size_does():
    thresholds = [first << shift for first in range(1, 8) for shift in range(9)]
    for size in range(1, 2000):
        bucket = plan._bucket_size(size)
        assert all((bucket < t, bucket == t) == (size < t, size == t) for t in thresholds)
        assert bucket <= size
    assert len({*map(plan._bucket_size, range(1024, 2048))}) == 8


@numba_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "options"], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((17, 4099), 1), ((2, 70_001), 1), ((40, 512), 1), ((3, 5, 2100), 1)],
    ids=str,
)
def test_nontemporal_output_is_correct(
    backend, always_nontemporal, configs, launches, threads, shape, dim, dtype
):
    """Rows of an odd width start at every offset in a cache line."""
    threads(3)
    run_four_kernels("cpu", launches, shape, dim, dtype)
    launches.clear()
    run_divergence("cpu", launches, shape, dim)
    assert all(
        bool(config.nontemporal_output) == config.kernel.writes_elements for config in configs
    )


@numba_backend
def test_equal_rows_have_equal_bits_at_any_alignment(backend, always_nontemporal, configs):
    x, grad = (torch.randn(4099).repeat(64, 1) for _ in range(2))
    y = fs.softmax(x.requires_grad_(), 1)
    for result in y, *torch.autograd.grad(y, x, grad):
        assert (result == result[0]).all()
    assert all(config.nontemporal_output for config in configs)
