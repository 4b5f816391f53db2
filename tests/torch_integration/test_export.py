"""Exported programs contain only PyTorch's operators."""

import io
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from support.functions import (
    make_arguments,
    make_combined_function,
)


class AllFunctions(torch.nn.Module):
    def forward(self, x, w, t):
        return make_combined_function(0)(x, w, t)


@pytest.mark.parametrize("strict", [False, True])
def test_dynamic_export_contains_only_pytorch_operators(strict):
    dynamic_rows = {0: torch.export.Dim("rows", min=2)}
    inputs, larger_inputs = ([t.detach() for t in make_arguments("cpu", n)] for n in (6, 5000))
    program = torch.export.export(
        AllFunctions(),
        tuple(inputs),
        dynamic_shapes=(dynamic_rows, None, dynamic_rows),
        strict=strict,
    )
    assert not any("fused_softmax" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(*larger_inputs), make_combined_function(1)(*larger_inputs))


def test_exported_program_runs_without_this_package(tmp_path):
    inputs = tuple(t.detach() for t in make_arguments("cpu"))
    torch.export.save(torch.export.export(AllFunctions(), inputs), tmp_path / "program.pt2")
    torch.save((inputs, make_combined_function(1)(*inputs)), tmp_path / "data.pt")
    script = """
import sys, torch
sys.modules["fused_softmax"] = sys.modules["fused_softmax_kernels"] = None
inputs, expected = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("program.pt2").module()(*inputs), expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_matches_reference(dynamo):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    inputs, other_inputs = (
        tuple(t.detach() for t in make_arguments("cpu", dtype=torch.float32)) for _ in "ab"
    )
    file = io.BytesIO()
    program = torch.onnx.export(
        AllFunctions().eval(), inputs, None if dynamo else file, dynamo=dynamo
    )
    session = runtime.InferenceSession(
        program.model_proto.SerializeToString() if dynamo else file.getvalue()
    )
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), other_inputs, strict=True)}
    assert_close(
        tuple(map(torch.tensor, session.run(None, feed))), make_combined_function(1)(*other_inputs)
    )
