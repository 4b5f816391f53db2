"""Code paths of other devices and machines, tested with mocks."""

import shutil
import sysconfig
import warnings
from types import SimpleNamespace

import pytest
import torch

from fused_softmax.linear.matmul import matmul
from fused_softmax.runtime import backends, value_checks


class MockCudaTensor(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    ("dtype", "capability", "fp16_accumulation", "uses_out_dtype"),
    [
        (torch.bfloat16, (8, 0), True, True),
        (torch.bfloat16, (7, 5), False, False),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
    ],
    ids=str,
)
def test_matmul_passes_out_dtype_only_where_cuda_supports_it(
    monkeypatch, dtype, capability, fp16_accumulation, uses_out_dtype
):
    out_dtypes = []

    def addmm(input, a, b, out_dtype, *, beta, out):
        out_dtypes.append(out_dtype)
        out.copy_(a.to(out_dtype) @ b.to(out_dtype))

    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    flags = SimpleNamespace(allow_fp16_accumulation=fp16_accumulation)
    monkeypatch.setattr(torch.backends.cuda, "matmul", flags)
    a, b, out = torch.randn(5, 6).to(dtype), torch.randn(6, 7).to(dtype), torch.empty(5, 7)
    matmul(out, a.as_subclass(MockCudaTensor), b, exact=True)
    torch.testing.assert_close(out, a.float() @ b.float())
    assert out_dtypes == [torch.float32] * uses_out_dtype


@pytest.fixture
def select_gpu_backends(monkeypatch):
    """A function that returns the default backends of two mock GPUs, and the warnings."""
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("CC", raising=False)

    def select_backends():
        with warnings.catch_warnings(record=True, action="always") as caught:
            backend_names = {
                backends.select_default_backend(torch.device("cuda", index)) for index in range(2)
            }
        return backend_names, [str(warning.message) for warning in caught]

    backends._can_build_launcher.cache_clear()
    yield select_backends
    backends._can_build_launcher.cache_clear()


@pytest.mark.parametrize("compiler", [None, "missing CC", "CC", "gcc", "clang"])
def test_gpu_without_a_c_compiler_uses_pytorch_and_warns_once(
    select_gpu_backends, monkeypatch, tmp_path, compiler
):
    monkeypatch.setenv("PATH", str(tmp_path))
    if compiler in ("CC", "missing CC"):
        monkeypatch.setenv("CC", "CC")
    if is_installed := compiler in ("CC", "gcc", "clang"):
        (tmp_path / compiler).write_text("#!/bin/sh\n")
        (tmp_path / compiler).chmod(0o755)
    backend_names, messages = select_gpu_backends()
    assert backend_names == {"triton" if is_installed else "torch"}
    assert ["C compiler" in message for message in messages] == ([] if is_installed else [True])


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("header", ["installed", "on CPATH", "missing", "incomplete"])
def test_gpu_without_python_headers_uses_pytorch_and_warns_once(
    select_gpu_backends, monkeypatch, tmp_path, header
):
    if header == "on CPATH":
        monkeypatch.setenv("CPATH", sysconfig.get_path("include"))
    if header == "incomplete":
        (tmp_path / "Python.h").write_text("#include <missing_libc_header.h>\n")
    if header != "installed":
        monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path))
    backend_names, messages = select_gpu_backends()
    is_usable = header in ("installed", "on CPATH")
    assert backend_names == {"triton" if is_usable else "torch"}
    assert ["Python.h" in message for message in messages] == ([] if is_usable else [True])


def test_device_without_asserts_checks_values_on_host(monkeypatch):
    """As on MPS, where `_assert_async` raises."""

    class MockMpsTensor(torch.Tensor):
        device, is_cpu = torch.device("mps"), False

    monkeypatch.delattr(torch, "_assert_async")
    target, temperature = (
        torch.tensor([0, 2]).as_subclass(MockMpsTensor),
        torch.ones(2).as_subclass(MockMpsTensor),
    )
    value_checks.check_targets(target, 3, -100)
    value_checks.check_temperatures(temperature)
    with pytest.raises(IndexError, match=r"target .*2.* is out of bounds"):
        value_checks.check_targets(target, 2, -100)
    with pytest.raises(ValueError, match="temperature"):
        value_checks.check_temperatures(-temperature)
