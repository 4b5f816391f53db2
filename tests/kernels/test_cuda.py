"""Streams, graphs, devices and device-side asserts, which need a real GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from support.functions import compute_value_and_grads, each_function, make_arguments

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(autouse=True)
def force_triton_backend():
    with fs.backend("triton"):
        yield


@each_function
def test_side_stream_then_graph_capture(fused_op, reference_op):
    inputs, side_stream = make_arguments("cuda"), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        assert_close(
            compute_value_and_grads(fused_op, *inputs),
            compute_value_and_grads(reference_op, *inputs),
        )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream):
        captured = compute_value_and_grads(fused_op, *inputs)
    with torch.no_grad():
        for static_input, fresh_input in zip(inputs, make_arguments("cuda"), strict=True):
            static_input.copy_(fresh_input)
    graph.replay()
    assert_close(
        captured,
        compute_value_and_grads(
            reference_op, *(t.detach().requires_grad_(t.requires_grad) for t in inputs)
        ),
    )


@each_function
def test_no_host_synchronization(request, fused_op, reference_op):
    if "linear" in request.node.name:
        pytest.skip("outside capture these read the count of ignored tokens")
    inputs = make_arguments("cuda")
    expected = compute_value_and_grads(fused_op, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_value_and_grads(fused_op, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    tolerance = 1e-14 * ("candidates" in request.node.name)  # repeated targets add in any order
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@each_function
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_device_that_is_not_the_current_one(fused_op, reference_op):
    inputs = make_arguments("cuda:1")
    assert_close(
        compute_value_and_grads(fused_op, *inputs), compute_value_and_grads(reference_op, *inputs)
    )
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "call",
    [
        "fs.cross_entropy(x, t + 3)",
        "fs.softmax(x, temperature=-x[:, :1])",
        "fs.sample(x / 0).indices",
    ],
)
def test_bad_value_is_a_device_side_assert(call):
    script = f"""
import torch, fused_softmax as fs
x, t = torch.ones(2, 3).cuda(), torch.zeros(2).long().cuda()
{call}.sum().item()"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"device-side assert" in result.stderr


def test_mean_losses_on_concurrent_streams_and_graphs():
    """Each launch has its own counter of finished programs, in memory that is not initialized."""
    x, target = torch.randn(4096, 1000).cuda(), torch.randint(1000, (4096,)).cuda()
    expected, graph = fs.cross_entropy(x, target), torch.cuda.CUDAGraph()
    assert_close(expected, torch.nn.functional.cross_entropy(x, target))
    with torch.cuda.graph(graph):
        captured = fs.cross_entropy(x, target)
    losses, streams = [], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for _ in range(200):
        captured.zero_()
        graph.replay()
        losses.append(captured.clone())
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.empty(2048, device="cuda").uniform_()  # its memory is the next workspace's
                losses.append(fs.cross_entropy(x, target))
    torch.cuda.synchronize()
    assert torch.stack(losses).eq(expected).all()


@pytest.mark.parametrize("class_count", [100, 50_257])
def test_sampling_in_a_graph(class_count):
    x, seed = torch.randn(64, class_count).cuda(), torch.arange(64).cuda()
    offset, graph = torch.zeros_like(seed), torch.cuda.CUDAGraph()

    def sample_and_filter():
        seeded = fs.sample(x, top_p=0.9, bias=x[0], seed=seed, offset=offset)
        return seeded.indices, fs.softmax(x, top_k=5), fs.sample(x).indices

    for _ in range(3):  # the last is a cache hit, which capture must not use for the generator
        sample_and_filter()
    with torch.cuda.graph(graph):
        seeded_indices, probabilities, unseeded_indices = sample_and_filter()
    graph.replay()
    first_indices = unseeded_indices.clone()
    offset += 1
    graph.replay()
    assert_close((seeded_indices, probabilities), sample_and_filter()[:2])
    assert not torch.equal(unseeded_indices, first_indices)
