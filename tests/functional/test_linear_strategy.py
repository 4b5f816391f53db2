"""The linear loss takes no more memory than the unfused form, on every strategy."""

import pytest
import torch
import torch.nn.functional as F

import fused_softmax as fs
from bench.harness.memory import measure_peak_bytes
from fused_softmax.linear import chunks, matmul, strategy
from fused_softmax.linear.head import Head
from support import reference

CLASS_COUNT, FEATURE_COUNT = 8192, 128


@pytest.fixture(autouse=True)
def scale_down_limits(monkeypatch):
    monkeypatch.setattr(strategy, "CPU_CHUNK_SIZE", 128)
    monkeypatch.setattr(strategy, "GPU_CHUNK_SIZE", 128)
    monkeypatch.setattr(strategy, "GPU_LOW_RANK_CHUNK_SIZE", 128)
    monkeypatch.setattr(matmul, "MAX_TEMPORARY_NUMEL", 1 << 14)


def make_inputs(device, token_count, dtype):
    hidden, weight = (
        torch.randn(n, FEATURE_COUNT).to(device, dtype) for n in (token_count, CLASS_COUNT)
    )
    target = torch.randint(CLASS_COUNT, (token_count,)).to(device)
    return hidden.requires_grad_(), weight.requires_grad_(), target


def compute_unfused_loss(hidden, weight, target, **options):
    return F.cross_entropy(F.linear(hidden, weight), target, **options)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("token_count", [1, 24, 128, 129, 256, 300, 1024])
def test_peak_memory(device, dtype, reduction, token_count):
    autocast = dtype == "autocast"
    inputs = make_inputs(device, token_count, torch.float32 if autocast else dtype)

    def run_step(function):
        with torch.autocast(device.type, torch.bfloat16, autocast):
            loss = function(*inputs, reduction=reduction).sum()
        loss.backward()

    for function in (
        fs.linear_cross_entropy,
        compute_unfused_loss,
    ):  # cuBLAS allocates each thread's workspace
        run_step(function)
    for has_gradients in False, True:
        peaks = []
        for function in fs.linear_cross_entropy, compute_unfused_loss:
            if not has_gradients:
                inputs[0].grad = inputs[1].grad = None
            peaks.append(measure_peak_bytes(lambda function=function: run_step(function)))
        statistics_bytes = 32 * token_count + 4096
        assert peaks[0] <= peaks[1] + statistics_bytes
        assert token_count < 1024 or peaks[0] < peaks[1] / 4


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_low_rank_pair_on_a_frozen_weight_takes_a_quarter_of_the_memory(device, dtype):
    """512 tokens are 4 chunks, as 4,096 are on a CPU."""
    hidden, weight, target = make_inputs(device, 512, dtype)
    weight.requires_grad_(False)
    low_rank = [torch.randn(n, 2).to(device).requires_grad_() for n in (512, CLASS_COUNT)]

    def measure_peak(function):
        def run_step():
            loss = function(hidden, weight, target, low_rank=low_rank)
            torch.autograd.grad(loss, [hidden, *low_rank])

        run_step()
        return measure_peak_bytes(run_step)

    assert measure_peak(fs.linear_cross_entropy) < measure_peak(reference.linear_cross_entropy) / 4


def test_gpu_chunks_are_smaller_for_a_pair_on_a_frozen_weight(monkeypatch):
    monkeypatch.undo()
    frozen, trainable = (torch.empty(2, 2, device="meta", requires_grad=r) for r in (False, True))
    pair = {"low_rank_input": trainable, "low_rank_weight": trainable}
    heads = Head(frozen, frozen, **pair), Head(frozen, trainable, **pair), Head(frozen, frozen)
    assert list(map(strategy.get_default_chunk_size, heads)) == [2048, 4096, 4096]


@pytest.mark.usefixtures("kernels")
def test_explicit_chunk_size_is_never_exceeded(device, launches):
    inputs = make_inputs(device, 256, torch.bfloat16)
    one_chunk, two_chunks = ["row_stats_forward", "row_stats_backward"], ["loss_and_grads"] * 2
    for chunk_size, expected in (None, one_chunk), (128, two_chunks):
        launches.clear()
        fs.linear_cross_entropy(*inputs, chunk_size=chunk_size).backward()
        assert [kernel for _, kernel in launches] == expected


@pytest.mark.parametrize("compiled", [False, True])
def test_small_layer_is_unfused_and_masks_nan_in_ignored_tokens(monkeypatch, compiled):
    monkeypatch.setattr(chunks, "matmul", None)
    hidden, weight, target = make_inputs("cpu", 8, torch.float32)
    target[0] = -100
    expected = torch.autograd.grad(compute_unfused_loss(hidden, weight, target), (hidden, weight))
    hidden.data[0] = torch.nan
    function = torch.compile(
        fs.linear_cross_entropy, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    actual = torch.autograd.grad(function(hidden, weight, target), (hidden, weight))
    torch.testing.assert_close(actual, expected)
