"""The arguments that Triton's real launcher passes to the driver, recorded by the mock driver."""

import pytest

from support.processes import ROOT, run_python_script

SCRIPT = """
import ctypes, torch, triton, fused_softmax as fs
from support.mock_cuda import MockDriver

driver, launches = MockDriver(), []

def record_launch(config, parameters):
    stream = ctypes.cast(config, ctypes.POINTER(ctypes.c_uint64))[4]
    first_pointer = ctypes.cast(parameters[0], ctypes.POINTER(ctypes.c_uint64))[0]
    launches.append((config[0], stream, first_pointer))

driver.set_launch_callback(record_launch)
inputs = [torch.zeros(64, 1000) for _ in range(3)]
with fs.backend("triton"):
    for driver.stream, x in enumerate(inputs):
        fs.softmax(x)
    assert launches == [(16, stream, x.data_ptr()) for stream, x in enumerate(inputs)], launches
    for x in inputs:
        launches.clear()
        fs.cross_entropy(x.requires_grad_(), torch.zeros(64).long()).backward()
        assert [grid for grid, _, _ in launches] == [16, 16], launches
        assert launches[0][2] == launches[1][2] == x.data_ptr()
    names = []
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(lambda metadata: names.append(metadata.get()["name"]))
    fs.softmax(x)
    assert names == ["softmax_forward"], names
"""


@pytest.mark.triton
def test_launch_uses_the_stream_pointers_and_hooks_of_each_call(simulator):
    run_python_script(
        SCRIPT, [ROOT / "python", ROOT / "kernels", ROOT / "tests"], CUDA_VISIBLE_DEVICES=""
    )
