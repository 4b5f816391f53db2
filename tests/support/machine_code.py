"""Compiles real launches on the PTX simulator without running them, and disassembles them."""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton

import fused_softmax as fs
from fused_softmax.runtime import call_cache


class MachineCode(NamedTuple):
    register_count: int
    stack_bytes: int  # per thread; spilled registers are stored there
    text: str


@functools.cache
def disassemble_cubin(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        text = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True)
    register_count, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return MachineCode(register_count, stack_bytes, text)


def list_launches(simulator, function, shape, dim, dtype):
    """Returns the launches of `function(x, dim)`. `x` is a meta tensor, so any size is valid."""
    from fused_softmax_kernels.gpu import launch

    call_cache.clear_caches()
    with (
        mock.patch.object(launch, "DEVICE_TYPES", {"meta"}),
        fs.backend("triton"),
        simulator.record_launches() as launches,
    ):
        function(torch.empty(shape, dtype=dtype, device="meta", requires_grad=True), dim)
    return launches


def run_four_kernels(x, dim):
    y, target = fs.softmax(x, dim), x.sum(dim).long()
    torch.autograd.grad(y, x, torch.empty_like(y))
    torch.autograd.grad(fs.cross_entropy(x, target, dim=dim), x)
