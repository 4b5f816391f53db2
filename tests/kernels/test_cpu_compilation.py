"""Compiles the CPU kernels for other instruction sets, and rejects undeclared operands."""

import platform

import llvmlite.binding as llvm
import numba
import pytest
import torch

from fused_softmax_kernels.cpu import launch, plan, softmax
from fused_softmax_kernels.cpu.common.tiles import TileType, begin_tiles, has_operand
from fused_softmax_kernels.layout import make_layout
from fused_softmax_kernels.signatures import (
    SOFTMAX_FORWARD,
    CompileFlags,
    SoftmaxInputs,
    SoftmaxOutput,
)
from support.processes import ASSERT_MATCHES_TORCH, run_python_script

# Tests both directions of the 16-bit conversions, for every value and the ties between values. The
# logsumexp of one logit is that logit. If the target has probability 0 and the other class has
# probability 1, the other class's gradient is the upstream gradient.
CONVERSION_SCRIPT = """
for dtype in torch.float16, torch.bfloat16:
    x = torch.arange(-2**15, 2**15).short().view(dtype)[:, None]
    torch.testing.assert_close(fs.logsumexp(x, 1), x[:, 0], rtol=0, atol=0, equal_nan=True)
    values = x[:, 0].float()
    values = torch.cat([values, (values[1:] + values[:-1]) / 2, values * 1.0003, values * 3])
    values = values[~(values.abs() < 1e-37)]
    zeros = torch.zeros(len(values), 2, dtype=dtype).index_fill(1, torch.tensor(1), -torch.inf)
    target = torch.ones(len(values)).long()
    loss = fs.cross_entropy(zeros.requires_grad_(), target, reduction="none")
    grad = torch.autograd.grad(loss, zeros, values)[0][:, 0]
    torch.testing.assert_close(grad, values.to(dtype), rtol=0, atol=0, equal_nan=True)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize(
    ("cpu", "features", "register_bytes"),
    [("x86-64-v3", "+avx2,+fma,+f16c", 32), ("x86-64", "+sse2", 16)],
)
def test_kernels_run_on_older_x86(cpu, features, register_bytes):
    check = "from fused_softmax_kernels.cpu.common import system; assert system.REGISTER_BYTES == "
    run_python_script(
        f"{ASSERT_MATCHES_TORCH}{CONVERSION_SCRIPT}{check}{register_bytes}",
        NUMBA_CPU_NAME=cpu,
        NUMBA_CPU_FEATURES=features,
    )


def test_kernel_ir_compiles_for_neon():
    """The result has vector instructions, and no call of a math library."""

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine()
    except RuntimeError:
        pytest.skip("this build of llvmlite has no Arm back end")
    x = torch.empty(64, 1031, dtype=torch.float16)
    layout = make_layout(SOFTMAX_FORWARD, 1, (SoftmaxInputs(x), SoftmaxOutput(x.clone())))
    config, _ = plan.make_launch_plan(SOFTMAX_FORWARD, layout, CompileFlags(), 16)
    kernel = numba.cfunc(numba.void(TileType(config)))(softmax.softmax_forward)
    module = llvm.parse_assembly(kernel.inspect_llvm())
    module.triple, module.data_layout = triple, str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert "fmla\tv" in assembly and "fcvtl\tv" in assembly and "expf" not in assembly


def test_undeclared_operand_raises_at_compilation(monkeypatch):

    monkeypatch.setitem(launch.FUNCTIONS, SOFTMAX_FORWARD.name, read_undeclared_operand)
    monkeypatch.setattr(launch, "_get_compiled_kernel", launch._CompiledKernel)
    records = SoftmaxInputs(torch.ones(2, 3)), SoftmaxOutput(torch.ones(2, 3))
    monkeypatch.setattr(launch, "_SOURCE_HASH", "undeclared")
    with pytest.raises(KeyError, match=r"softmax_forward has no operand 'logits\.mas'"):
        launch.Launch(SOFTMAX_FORWARD, 1, records, CompileFlags())


def read_undeclared_operand(job):
    has_operand(begin_tiles(job), "logits.mas")
