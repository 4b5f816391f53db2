"""Compilation, caching and machine code of the Triton kernels. No test here needs a GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import fused_softmax as fs
from bench.workloads.cases import MAIN_FAMILIES, list_cases
from fused_softmax.runtime import call_cache
from fused_softmax.runtime.divergence import (
    DivergenceGradMask,
    DivergenceSpec,
    compute_divergence_and_grads,
)
from fused_softmax.runtime.row_stats import StatsSpec, compute_loss_and_grads
from fused_softmax_kernels.signatures import DivergenceInputs, Labels, Logits
from support.machine_code import disassemble_cubin, list_launches, run_four_kernels
from support.plans import set_gpu_tuning


def run_all_options(x, dim):
    temperature, target = x.sum(dim, keepdim=True), x.sum(dim).long()
    weight, mask = x.new_empty(x.shape[dim]), x > 0
    stats = fs.token_stats(
        x.movedim(dim, -1), target, mask=mask.movedim(dim, -1), entropy=True, argmax=True
    )
    results = [
        fs.log_softmax(x, dim, temperature=temperature, mask=mask).sum(),
        fs.cross_entropy(
            x, x.detach(), weight, dim=dim, softcap=3.0, z_loss=0.1, temperature=temperature
        ),
        (stats.entropy + stats.log_probs).sum(),
    ]
    torch.autograd.grad(sum(results), x)


def run_selection_and_divergence(x, dim):
    fs.topk(x, 5, dim), fs.sample(x, top_k=5, top_p=0.9)
    torch.autograd.grad(fs.divergence(x, x.detach(), dim=dim, beta=0.5), x)


def run_chunk_kernels(x, dim):
    """Runs the kernels that a chunked linear loss or divergence runs on each chunk."""
    x, target, grad = x.detach(), x.sum(dim).long(), x.new_ones((), dtype=torch.float32)
    for smoothing in 0.0, 0.1:
        spec = StatsSpec(dim, "triton", grad.dtype, smoothing=smoothing)
        spec = spec._replace(includes_soft_loss=smoothing > 0)
        compute_loss_and_grads(Logits(x), Labels(target), spec, grad, False, into=x)
    pair, grad_mask = DivergenceInputs(x.float(), x.float()), DivergenceGradMask(True, False, False)
    for beta in 0.0, 0.5:
        spec = DivergenceSpec(dim, "triton", grad.dtype, 1.0, 0.0, 0.0, beta)
        compute_divergence_and_grads(pair, grad, spec, grad_mask, into=(x, None))
    fs.divergence(x, x.clone())


# One shape per code path, with alternating dtypes.
PLAN_CASES = [
    (run_four_kernels, (300, 10), 1, torch.float16),
    (run_all_options, (9, 1031), 1, torch.bfloat16),
    (run_all_options, (300, 50_257), 1, torch.float32),
    (run_four_kernels, (2, 50_257), 1, torch.float64),
    (run_four_kernels, (2**21, 21), 1, torch.bfloat16),
    (run_four_kernels, (70, 5, 3), 1, torch.float32),
    (run_selection_and_divergence, (300, 50_257), 1, torch.bfloat16),
    (run_four_kernels, (1, 1), 1, torch.float32),
    (run_four_kernels, (1, 2**31 + 8), 1, torch.bfloat16),
]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_plan_compiles(simulator, monkeypatch, capability):
    monkeypatch.setattr(simulator, "capability", capability)
    launches = [launch for case in PLAN_CASES for launch in list_launches(simulator, *case)]
    configs = [launch.config for launch in launches if launch.name != "sum_losses"]
    flags = "has_peel fits_in_registers is_split_stage use_float64 use_int64_indices log capped"
    for flag in flags.split():
        assert {getattr(config, flag) for config in configs} == {False, True}


def test_new_row_count_reuses_compiled_kernels(simulator):
    few_rows, many_rows = (
        list_launches(simulator, run_four_kernels, (n, 1000), 1, torch.float32) for n in (17, 4096)
    )
    assert {launch.cubin for launch in few_rows} == {launch.cubin for launch in many_rows}


def test_masked_attention_of_growing_lengths_shares_kernels(simulator):
    def run_attention(x, dim):
        y = fs.softmax(x, dim, mask=x.new_empty(x.shape[-2:], dtype=torch.bool))
        torch.autograd.grad(y, x, torch.empty_like(y))

    shapes = [(8, 12, length, length) for length in range(1, 201)]
    launches = [
        k for shape in shapes for k in list_launches(simulator, run_attention, shape, 3, torch.half)
    ]
    assert len(launches) == 400 and len({launch.cubin for launch in launches}) <= 25


def test_profilers_and_hooks_get_each_kernel_name(simulator, monkeypatch):
    names = ["softmax_forward", "softmax_backward", "row_stats_forward", "row_stats_backward"]
    hooked_names = []
    monkeypatch.setattr(simulator, "get_current_device", lambda: "one with an empty cache")
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: hooked_names.append(fn.name)
    )
    launches = list_launches(simulator, run_four_kernels, (17, 1000), 1, torch.float32)
    assert [launch.name for launch in launches] == names
    assert [name.split(".")[-1] for name in hooked_names] == names


def run_first_softmax():
    """Runs a softmax as a new process would, with only Triton's disk cache."""
    from fused_softmax_kernels.gpu import compiled_launcher, softmax

    call_cache.clear_caches()
    compiled_launcher.compile_stage.cache_clear()
    softmax.softmax_forward.device_caches.clear()
    x = torch.randn(3, 8)
    with fs.backend("triton"):
        torch.testing.assert_close(fs.softmax(x), x.softmax(1))


def test_first_call_in_async_compile_mode(simulator):
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        run_first_softmax()


def test_truncated_cache_file_is_compiled_again(simulator, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run_first_softmax()
    paths = [*tmp_path.glob("*/*softmax_forward.json"), *tmp_path.glob("*/softmax_forward.cubin")]
    assert len(paths) == 3
    for path in paths:
        size = path.stat().st_size
        for truncated_size in 0, size // 2:
            path.write_bytes(path.read_bytes()[:truncated_size])
            run_first_softmax()
            assert path.stat().st_size == size


def run_selection(x, dim):
    fs.topk(x, 50, dim), fs.sample(x, top_k=50, top_p=0.9), fs.softmax(x, dim, top_p=0.9)


@pytest.mark.parametrize(("class_count", "launch_count"), [(256, 3), (128_256, 7)])
def test_selection_has_no_spills_and_vectorized_loads(simulator, class_count, launch_count):
    launches = list_launches(simulator, run_selection, (32, class_count), 1, torch.bfloat16)
    assert len(launches) == launch_count
    for launch in launches:
        code = disassemble_cubin(launch.cubin)
        assert code.stack_bytes == 0 and re.search(r"LDG\.E[.\w]*\.128", code.text)


@pytest.mark.parametrize("class_count", [50_257, 262_144])
def test_wide_row_fits_in_a_cluster_without_spills(simulator, monkeypatch, class_count):
    pytest.importorskip("triton", minversion="3.9")
    set_gpu_tuning(monkeypatch, num_ctas=16)
    for launch in list_launches(
        simulator, run_four_kernels, (1024, class_count), 1, torch.bfloat16
    )[:2]:
        code = disassemble_cubin(launch.cubin)
        assert launch.config.fits_in_registers and code.stack_bytes == 0 and "UCGABAR" in code.text


@pytest.mark.parametrize("class_count", [32_000, 128_256])
def test_chunk_kernels_have_no_spills(simulator, class_count):
    launches = list_launches(simulator, run_chunk_kernels, (4096, class_count), 1, torch.bfloat16)
    assert {launch.name for launch in launches} >= {"loss_and_grads", "divergence_and_grads"}
    assert not any(disassemble_cubin(launch.cubin).stack_bytes for launch in launches)


SHAPES = dict.fromkeys(
    (c.shape, c.dim, c.dtype) for c in list_cases(gpu=True) if c.family in MAIN_FAMILIES
)


@pytest.mark.parametrize(("shape", "dim", "dtype"), SHAPES, ids=str)
def test_benchmark_shape_has_no_spills_and_vectorized_loads(simulator, shape, dim, dtype):
    launches = list_launches(simulator, run_four_kernels, shape, dim, getattr(torch, dtype))
    assert any(b"__assertfail" in launch.cubin for launch in launches)
    for launch in launches:
        code = disassemble_cubin(launch.cubin)
        assert code.stack_bytes == 0
        if launch.name == "sum_losses" or launch.config.is_combine_stage:
            continue
        if dim == len(shape) - 1 and shape[dim] > 2:
            assert re.search(r"LDG\.E[.\w]*\.128", code.text)
        if launch.name.startswith("softmax") and not (
            launch.config.fits_in_registers or launch.config.is_split_stage
        ):
            register_count = 32 * launch.num_warps * code.register_count
            assert register_count > 2**15, "a second program on the SM would halve its L2"
