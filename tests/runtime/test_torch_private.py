"""Each private PyTorch API that this package uses has the behavior that it relies on."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from fused_softmax.runtime import torch_private
from support.processes import ROOT, run_python_script


def test_function_apply_bypasses_python_wrapper():
    class Double(torch_private.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert inspect.isbuiltin(Double.apply)
    assert torch.autograd.grad(Double.apply(x), x) == (2,)


def test_cpu_allocator_returns_resizable_strided_tensor():
    t = torch_private.get_cpu_allocator()((2, 3), (1, 2), torch.bfloat16)
    assert (t.shape, t.stride(), t.dtype, t.is_cpu) == ((2, 3), (1, 2), torch.bfloat16, True)
    assert t.resize_(99).numel() == 99


def test_storage_use_count_includes_views():
    t = torch.ones(4)
    storage, view = t.untyped_storage(), t.detach()[1:]
    del t
    assert torch_private.get_storage_use_count(storage) > 1
    del view
    assert torch_private.get_storage_use_count(storage) == 1


def test_tensor_guard_rejects_other_metadata_and_modes():
    x = torch.ones(3, 3)
    matches = torch_private.make_tensor_guard([x])
    assert matches(torch.zeros(4, 3)[1:])
    others = [x[1:], x.T, x.double(), x.to("meta"), x.clone().requires_grad_(), x._neg_view()]
    others += [nn.Parameter(x, False), torch._efficientzerotensor(3, 3)]
    assert not any(map(matches, others))
    for mode in torch.inference_mode, lambda: torch.autocast("cpu"):
        with mode():
            assert not matches(x)


def test_is_transform_active_under_vmap_and_forward_ad():
    results = [torch_private.is_transform_active()]
    torch.vmap(lambda x: results.append(torch_private.is_transform_active()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        results.append(torch_private.is_transform_active())
    assert results == [False, True, True]


def test_is_dispatch_mode_active_only_inside_mode():
    with FakeTensorMode():
        assert torch_private.is_dispatch_mode_active()
    assert not torch_private.is_dispatch_mode_active()


def test_get_saved_tensor_hooks_returns_active_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.get_saved_tensor_hooks()
    assert not torch_private.get_saved_tensor_hooks()


def test_get_version_increases_on_in_place_change():
    t = torch.ones(2)
    assert torch_private.get_version(t) < torch_private.get_version(t.mul_(2))
    with torch.inference_mode():
        assert torch_private.get_version(torch.ones(2)) == 0


def test_is_exporting_only_under_export():
    class AddIsExporting(nn.Module):
        def forward(self, x):
            return x + torch_private.is_exporting()

    x = torch.zeros(())
    assert torch.export.export(AddIsExporting(), (x,)).module()(x) == 1
    assert (
        torch.compile(AddIsExporting(), fullgraph=True, backend="eager")(x)
        == AddIsExporting()(x)
        == 0
    )


def test_has_plain_storage_rejects_batched_zero_and_negated_tensors():
    x, results = torch.ones(4, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: results.append(torch_private.has_plain_storage(grad)))
    torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)
    for t in torch._efficientzerotensor(4)[2:], torch.complex(x, x).conj().imag, x, x[:0]:
        results.append(torch_private.has_plain_storage(t))
    assert results == [False, False, False, True, True]


def test_is_tracer_detects_fake_and_functional_tensors():
    x = torch.ones(2)
    with FunctionalTensorMode():
        assert torch_private.is_tracer(FunctionalTensor.to_functional(x))
    assert torch_private.is_tracer(FakeTensorMode().from_tensor(x))
    assert not torch_private.is_tracer(x)


def test_assert_on_device_raises_with_message():
    torch_private.assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the message"):
        torch_private.assert_on_device(torch.tensor(False), "the message")


def test_get_process_group_resolves_group_name():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():  # left by the manual's snippets
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        assert torch_private.get_process_group(dist.group.WORLD.group_name) is dist.group.WORLD
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["forward", "full_backward_pre", "full_backward"])
def test_module_and_global_hooks_are_detected(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    module = nn.Linear(1, 1)
    for namespace, name in (module, "register"), (nn.modules.module, "register_module"):
        with getattr(namespace, f"{name}_{kind}_hook")(print):
            assert torch_private.get_forward_hooks(module) == [print] * (kind == "forward")
            assert torch_private.has_backward_hooks(module) == (kind != "forward")
    assert not torch_private.get_forward_hooks(module) and not torch_private.has_backward_hooks(
        module
    )


def test_is_inside_function_forward_ignores_grad_mode():
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx: torch.tensor(torch_private.is_inside_function_forward()))

    assert Probe.apply()
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            assert not torch_private.is_inside_function_forward()


def test_data_parallel_calls_replicate_method():
    assert torch_private.REPLICATE in nn.parallel.replicate.__code__.co_names
    assert isinstance(getattr(nn.Linear(1, 1), torch_private.REPLICATE)(), nn.Linear)


def test_no_other_file_uses_a_private_name():
    private_name_pattern = re.compile(
        r"\b(torch|dist|nn|F|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import _"
    )
    sources = [*ROOT.glob("python/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    assert [path.name for path in sources if private_name_pattern.search(path.read_text())] == [
        "torch_private.py"
    ]


def test_import_needs_no_private_name():
    run_python_script("""
import sys, torch
del torch._C._are_functorch_transforms_active, torch._C._len_torch_dispatch_stack
del torch._assert_async, torch.distributed.distributed_c10d._resolve_process_group
del torch._C._dynamo.guards._empty_strided_cpu, torch.autograd.forward_ad._current_level
del sys.modules["torch._subclasses.functional_tensor"].FunctionalTensor
import fused_softmax""")
