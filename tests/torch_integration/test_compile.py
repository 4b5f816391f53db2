"""torch.compile, the custom operators, and tensors without data."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fused_softmax as fs
from fused_softmax.ops.registration import SOURCE_REVISION
from support.functions import (
    FUNCTIONS,
    as_scalar_function,
    compute_value_and_grads,
    each_function,
    list_results,
    make_arguments,
    make_combined_function,
)


@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
def test_dynamic_shapes_run_kernels_without_recompiling(device, launches, compiler):
    torch.compiler.reset()
    compiled = torch.compile(
        make_combined_function(0), fullgraph=True, dynamic=True, backend=compiler
    )
    for stance, row_count, class_count in ("default", 6, 5), ("fail_on_recompile", 9, 7):
        inputs = make_arguments(device, row_count, class_count)
        launches.clear()
        with torch.compiler.set_stance(stance):
            actual = compute_value_and_grads(compiled, *inputs)
        assert_close(actual, compute_value_and_grads(make_combined_function(1), *inputs))
        assert len(launches) >= 2 * len(FUNCTIONS)
        assert {module for module, _ in launches} == {"gpu" if device.type == "cuda" else "cpu"}


def test_annealed_temperature_does_not_recompile(device):
    torch.compiler.reset()  # PyTorch 2.11 remembers which floats an earlier graph specialized
    compiled = torch.compile(lambda x, t: fs.softmax(x, temperature=t), fullgraph=True)
    x = torch.randn(6, 5).to(device)
    for step in range(5):
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            assert_close(compiled(x, 0.9**step * 2), (x / (0.9**step * 2)).softmax(1))


@pytest.mark.usefixtures("kernels")
def test_traced_graph_names_the_source_revision(device):
    """The graph is the key of torch.compile's disk cache, which outlives an upgrade."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compile(lambda x: fs.softmax(x), backend=record_graph)(torch.randn(6, 5).to(device))
    assert f"fused_softmax.softmax_forward.{SOURCE_REVISION}(" in graphs[0]


def test_compiled_code_uses_forced_backend(launches):
    compiled = torch.compile(lambda x: fs.logsumexp(x, 0), fullgraph=True, backend="aot_eager")
    for name in "numba", "torch":
        with fs.backend(name):
            compiled(torch.randn(5))
    assert [module for module, _ in launches] == ["cpu", "reference"]


@pytest.mark.parametrize("name", ["log_softmax", "biased", "logsumexp", "top1", "divergence"])
def test_small_static_shape_uses_decomposition(launches, name):
    fused_op, reference_op = FUNCTIONS[name]
    for row_count, runs_kernels in (6, False), (2000, True):
        torch.compiler.reset()
        compiled = torch.compile(fused_op, fullgraph=True, dynamic=False, backend="aot_eager")
        inputs = make_arguments("cpu", row_count)
        assert_close(
            compute_value_and_grads(compiled, *inputs),
            compute_value_and_grads(reference_op, *inputs),
        )
        assert bool(launches) == runs_kernels


def test_small_compiled_softmax_preserves_edge_cases():
    x = torch.tensor([[0.3, -0.9, 0.7], [torch.nan, 1, 1], [1, 2, 3]], requires_grad=True)
    mask = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 1, 0]]).bool().T
    y = torch.compile(lambda x: fs.softmax(x, mask=mask, temperature=1e-14), fullgraph=True)(x)
    assert y.tolist() == [[0, 0, 1], [0, 0.5, 0.5], [0, 0, 0]] and y.is_contiguous()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_small_compiled_call_rejects_invalid_values():
    x, target = torch.randn(2, 3), torch.tensor([0, -1])
    with pytest.raises(IndexError, match="out of bounds"):
        torch.compile(lambda: fs.cross_entropy(x, target), backend="aot_eager")()
    with pytest.raises(ValueError, match="temperature"):
        torch.compile(
            lambda: fs.softmax(x, temperature=target[:, None] * 1.0), backend="aot_eager"
        )()


def test_cpp_wrapper_matches_eager():
    x = torch.randn(100, 100)
    compiled = torch.compile(
        lambda x: fs.softmax(x, temperature=3e-7), options={"cpp_wrapper": True}
    )
    assert_close(compiled(x), fs.softmax(x, temperature=3e-7))


def test_compiled_func_transform_matches_reference(device):
    inputs = [t.detach() for t in make_arguments(device)]
    fused_op, reference_op = (
        torch.func.grad(as_scalar_function(f)) for f in FUNCTIONS["loss_options"]
    )
    assert_close(
        torch.compile(fused_op, fullgraph=True, backend="aot_eager")(*inputs), reference_op(*inputs)
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "name",
    [
        "masked",
        "top3",
        "biased",
        "loss_options",
        "token_stats",
        "multiple_targets",
        "divergence",
        "linear",
        "linear_stats",
        "linear_divergence",
    ],
)
def test_custom_operators_pass_opcheck(device, name):
    calls, original_call = [], torch._ops.OpOverload.__call__

    def record_call(function, *args, **kwargs):
        if function.namespace == "fused_softmax":
            calls.append((function, args))
        return original_call(function, *args, **kwargs)

    class PassthroughMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return original_call(function, *args, **(kwargs or {}))

    with PassthroughMode(), mock.patch.object(torch._ops.OpOverload, "__call__", record_call):
        compute_value_and_grads(FUNCTIONS[name][0], *make_arguments(device))
    calls, launch_calls = calls[::2], calls[1::2]
    assert [f"{f._schema.name}_launch" for f, _ in calls] == [f.name() for f, _ in launch_calls]
    for function, inputs in launch_calls:
        torch.library.opcheck(function, tree_map_only(torch.Tensor, torch.detach, inputs))
    assert len(calls) == 2 + (name == "linear_divergence")  # it scales two heads' gradients
    for is_forward, (function, inputs) in zip((True, False), calls, strict=False):
        leaves = [
            t.detach().clone().requires_grad_(is_forward and t.requires_grad)
            if torch.is_tensor(t)
            else t
            for t in inputs
        ]
        torch.library.opcheck(function, tuple(leaves))


@each_function
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_meta_and_fake_tensors_get_shapes_and_dtypes(device, fused_op, reference_op, kind):
    real_inputs = make_arguments(device)
    expected = [(r.shape, r.dtype) for r in list_results(reference_op(*real_inputs))]
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        inputs = make_arguments(device if kind == "fake" else "meta")
        assert [(r.shape, r.dtype) for r in list_results(fused_op(*inputs))] == expected
        assert compute_value_and_grads(fused_op, *inputs)[1][0].shape == real_inputs[0].shape


def test_sample_is_reproducible_when_compiled_and_decomposes_on_export(device, launches):
    x, top_p = torch.randn(6, 50).to(device), torch.rand(6).to(device)

    def draw_samples(x, top_p):
        return tuple(fs.sample(x, top_k=9, top_p=top_p))

    class SampleModule(torch.nn.Module):
        forward = staticmethod(draw_samples)

    results = []
    for function in draw_samples, torch.compile(draw_samples, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        results.append(function(x, top_p))
    if device.type == "cpu":  # on a GPU, the eager kernel computes its own random numbers
        assert_close(*results)
    exported = torch.export.export(SampleModule(), (x, top_p)).module()
    assert_close(exported(x, top_p * 0)[0], x.argmax(1))
    assert [kernel for _, kernel in launches] == ["sample"] * 2


def test_seeded_sample_does_not_compile_again_for_each_offset(device):
    x, seed = torch.randn(6, 50).to(device), torch.arange(6).to(device)

    def draw_samples(x, seed, offset):
        return tuple(fs.sample(x, bias=x[0], softcap=3.0, seed=seed, offset=offset))

    compiled = torch.compile(draw_samples, fullgraph=True, backend="aot_eager")
    for offset in range(2, 7):
        with torch.compiler.set_stance("fail_on_recompile" if offset > 3 else "default"):
            assert_close(compiled(x, seed, offset), draw_samples(x, seed, offset))

    class SampleModule(torch.nn.Module):
        forward = staticmethod(draw_samples)

    arguments = x, seed, torch.full_like(seed, 2**40)
    exported = torch.export.export(SampleModule(), arguments).module()
    assert_close(exported(*arguments), draw_samples(*arguments))


@pytest.mark.parametrize(("name", "step"), [("top_k", 2), ("top_p", 0.15), ("min_p", 0.15)])
def test_filter_does_not_compile_again_for_each_value(device, name, step):
    x = torch.randn(6, 50).to(device)

    def filter_logits(x, value):
        return fs.softmax(x, **{name: value})

    torch.compiler.reset()
    compiled = torch.compile(filter_logits, fullgraph=True, backend="aot_eager")
    for count in range(1, 6):
        with torch.compiler.set_stance("fail_on_recompile" if count > 2 else "default"):
            assert_close(compiled(x, count * step), filter_logits(x, count * step))
