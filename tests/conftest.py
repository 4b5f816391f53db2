import os
import warnings
from functools import partial

import pytest
import torch

import fused_softmax as fs
from fused_softmax.runtime import call_cache, launch_cache, torch_private
from fused_softmax.runtime.pool import POOL
from support.inputs import CpuRandomMode

pytest_plugins = ["support.cuda_isolation"]
HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption(
        "--simulator",
        metavar="MODES",
        help="run the compiled Triton kernels on the PTX simulator. MODES is exact, or a "
        "comma-separated list of fma_contraction, approximation_error and counters.",
    )
    parser.addoption("--seed", type=int, default=0, help="seed of the tests' random inputs")


def pytest_configure(config):
    """Selects Triton's interpreter or the simulator, before Triton's import fixes the mode."""
    config.simulator = None
    if modes := config.getoption("simulator"):
        from support import ptx_simulator

        config.simulator = ptx_simulator.install_simulator(
            **{m: True for m in modes.split(",") if m != "exact"}
        )
    elif not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that run on a GPU where there is one, and those that launch Triton."""
    for item in items:
        backend_name = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        if backend_name == "triton" or "device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if backend_name == "triton" or "simulator" in item.fixturenames:
            item.add_marker(pytest.mark.triton)


@pytest.fixture
def simulator(pytestconfig):
    return pytestconfig.simulator or pytest.skip("needs the PTX simulator: make test-simulator")


@pytest.fixture(scope="session")
def triton_device(pytestconfig):
    """The Triton kernels' device: "cuda", or "cpu" under the simulator or the interpreter."""
    pytest.importorskip("triton")
    if pytestconfig.simulator:
        return "cpu"
    if HAS_GPU:
        return "cuda"
    from support import interpreter

    interpreter.patch_interpreter()
    from fused_softmax_kernels.gpu import launch

    # The interpreter's run time grows with the program count, so use few, large programs.
    launch.TUNING, launch.DEFAULT_SM_COUNT = launch.TUNING._replace(num_warps=32), 4
    return "cpu"


@pytest.fixture(autouse=True)
def manual_seed(pytestconfig):
    torch.manual_seed(pytestconfig.getoption("seed"))


@pytest.fixture
def empty_launch_cache():
    """Clears the launch and call caches before and after a test that patches tuning or launches."""
    call_cache.clear_caches()
    yield
    call_cache.clear_caches()


@pytest.fixture(params=["numba", "triton", "torch"])
def backend(request, monkeypatch, empty_launch_cache):
    """Forces a backend, sets the default device, and fills uninitialized outputs with NaN."""

    def allocate_tensor(device, shape, strides, dtype):  # deterministic mode fills these with NaN
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    monkeypatch.setattr(torch_private, "get_cpu_allocator", lambda: partial(allocate_tensor, "cpu"))
    monkeypatch.setattr(
        torch_private, "get_cuda_allocator", lambda: partial(allocate_tensor, "cuda")
    )
    monkeypatch.setattr(POOL, "capacity", 0)  # a reused block could contain the expected values
    POOL.clear()
    device = request.getfixturevalue("triton_device") if request.param == "triton" else "cpu"
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    with (
        fs.backend(request.param),
        CpuRandomMode(),
        torch.device(device),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        yield request.param
    torch._C._set_deterministic_algorithms(False, warn_only=False)


@pytest.fixture
def expect_bad_value(pytestconfig, backend):
    """Like `pytest.raises`, for an invalid tensor value, which Triton asserts on the device."""

    def expect_error(error, message, assertion):
        if backend == "triton" and pytestconfig.simulator:
            return pytest.raises(RuntimeError, match=f"device-side assert: {assertion}")
        if backend == "triton" and HAS_GPU:
            pytest.skip("a device-side assert ends the process: see test_cuda.py")
        return pytest.raises(error, match=message)

    return expect_error


@pytest.fixture
def device():
    """The GPU if there is one, else the CPU."""
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def launches(monkeypatch, empty_launch_cache):
    """Records `(backend subpackage, kernel name)` for each launch."""
    records, run = [], launch_cache.LaunchCacheEntry.run

    def record_launch(entry, *arguments):
        records.append((type(entry.launch).__module__.split(".")[1], entry.kernel.name))
        return run(entry, *arguments)

    monkeypatch.setattr(launch_cache.LaunchCacheEntry, "run", record_launch)
    return records


@pytest.fixture
def threads():
    """A function that sets PyTorch's thread count until the end of the test."""
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


@pytest.fixture
def kernels(device):
    """Forces the kernel backend of `device`, which disables the fallback for small inputs."""
    with fs.backend("triton" if device.type == "cuda" else "numba"):
        yield
