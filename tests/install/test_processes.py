"""Workers, threads, missing packages and read-only installs."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fused_softmax as fs
from fused_softmax.runtime import backends
from support.processes import ASSERT_MATCHES_TORCH, ROOT, run_python_script


def collate_softmax(rows):
    return fs.softmax(torch.stack(rows), 1)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader_worker_matches_parent(threads, start_method):
    threads(2)
    x = torch.randn(128, 1031)
    expected = fs.softmax(x, 1)
    options = {"num_workers": 1, "multiprocessing_context": start_method, "timeout": 120}
    batches = DataLoader(x, 64, collate_fn=collate_softmax, **options)
    assert torch.equal(torch.cat(list(batches)), expected)
    assert torch.get_num_threads() == 2


def test_concurrent_threads_keep_their_own_backend(threads):
    threads(2)

    def check_gradient(seed):
        x = torch.randn(1 + seed % 3, 70_001 + seed, requires_grad=True)
        with fs.backend(name := ["numba", "torch"][seed % 2]):
            for _ in range(5):
                (grad,) = torch.autograd.grad(fs.logsumexp(x, 1).sum(), x)
                torch.testing.assert_close(grad, fs.softmax(x, 1), rtol=1e-5, atol=0)
                assert backends.state.forced_backend == name

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(check_gradient, range(16)))
    assert torch.get_num_threads() == 2


def test_kernels_run_without_writable_cache_directory(tmp_path):
    """A regular file at each `__pycache__` path prevents even root from writing there."""
    for package in "python/fused_softmax", "kernels/fused_softmax_kernels":
        package_copy = tmp_path / Path(package).name
        shutil.copytree(ROOT / package, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    for source in list(tmp_path.rglob("__init__.py")):
        (source.parent / "__pycache__").touch()
    unwritable_paths = dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull + "/none"
    )
    script = f"""
import torch, fused_softmax as fs
assert fs.__file__.startswith({str(tmp_path)!r})
x = torch.randn(40, 1031)
torch.testing.assert_close(fs.softmax(x, 1), x.softmax(1))"""
    run_python_script(script, [tmp_path], **unwritable_paths)
    assert not list(tmp_path.rglob("*.nbi"))


def test_import_is_lazy_and_compilers_are_optional():
    run_python_script(f"""
import sys, torch
before = set(sys.modules)
import fused_softmax
assert not {{"numba", "triton", "transformers", "torch._dynamo"}} & (set(sys.modules) - before)
sys.modules["numba"] = sys.modules["triton"] = None
{ASSERT_MATCHES_TORCH}""")


FORK_SCRIPT = """
import multiprocessing, numpy as np, torch, fused_softmax as fs
from fused_softmax_kernels import openmp
torch.set_num_threads(2)

def check_results():
    parallel = openmp.parallel
    if multiprocessing.parent_process():
        openmp.parallel = None  # in a worker, `special` must use one thread
    for x in np.ones((100, 1000)), np.ones((20, 1000)):  # the second falls back to PyTorch
        assert np.allclose(fs.special.softmax(x, 1), 1e-3)
        assert np.allclose(fs.special.logsumexp(x, 1, x / 1000), 1)
    openmp.parallel = parallel
    assert torch.allclose(fs.softmax(torch.ones(100, 1000)), torch.tensor(1e-3))
    assert torch.get_num_threads() == 2

def check_in_child():
    child = multiprocessing.get_context("fork").Process(target=check_results, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
"""


def test_forked_child_runs_kernels_after_parent():
    run_python_script(
        FORK_SCRIPT + "check_results(), check_in_child(), check_results(), check_in_child()"
    )


def test_preloaded_openmp_runtime_is_the_only_thread_pool(tmp_path):
    """A copy of PyTorch's runtime with another soname overrides it, as Intel's does."""
    maps = Path("/proc/self/maps")
    libraries = re.findall(r"/\S*/libgomp\.so\S*", maps.read_text()) if maps.exists() else []
    if not libraries:
        pytest.skip("needs PyTorch with GNU OpenMP on Linux")
    preloaded = tmp_path / "libcopy.so.1"
    preloaded.write_bytes(Path(libraries[0]).read_bytes().replace(b"libgomp.so", b"libcopy.so"))
    run_python_script(
        f"""{FORK_SCRIPT}
import os
x = torch.randn(1, 400_000)  # a split row, which needs the OpenMP barrier
expected = x.exp() / x.exp().sum()
thread_ids = set(os.listdir("/proc/self/task"))
torch.testing.assert_close(fs.softmax(x, 1), expected, rtol=1e-5, atol=0)
assert set(os.listdir("/proc/self/task")) == thread_ids
with openmp.use_single_thread():
    assert torch.get_num_threads() == 1
check_results(), check_in_child()""",
        LD_PRELOAD=str(preloaded),
        OPENBLAS_NUM_THREADS="1",
    )


def make_import_hook_script(module, statement):
    """Returns a script that runs `statement` once, when Numba starts to import `module`."""
    return f"""
import sys
class ImportHook:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            sys.meta_path.remove(self)
            {statement}
sys.meta_path.insert(0, ImportHook())
"""


# Numba imports the first on startup, and the second when it loads or compiles a kernel.
each_numba_module = pytest.mark.parametrize(
    "module", ["numba.core.dispatcher", "numba.cpython.heapq"]
)


@each_numba_module
def test_fork_during_compilation_does_not_deadlock(module):
    run_python_script(f"""{FORK_SCRIPT}
import threading, time
import_started = threading.Event()
{make_import_hook_script(module, "import_started.set(), time.sleep(0.5)")}
thread = threading.Thread(target=check_results)
thread.start()
assert import_started.wait(120)
check_in_child()
thread.join()""")


@each_numba_module
def test_sigint_during_compilation_does_not_break_later_calls(module):
    run_python_script(f"""{FORK_SCRIPT}
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
{make_import_hook_script(module, "signal.raise_signal(signal.SIGINT)")}
try:
    check_results()
except KeyboardInterrupt:
    check_results()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
else:
    sys.exit("Ctrl-C was lost")""")


def test_truncated_cache_files_are_recompiled(tmp_path):
    run_python_script(
        f"""
import pathlib, pickle, torch, fused_softmax as fs
from fused_softmax.runtime import call_cache, launch_cache
from fused_softmax_kernels.cpu import launch

def count_cache_hits():
    call_cache.clear_caches(), launch._get_compiled_kernel.cache_clear()
    x = torch.randn(9000, 2)
    torch.testing.assert_close(fs.softmax(x, 1), x.softmax(1))
    (entry,) = launch_cache.cache_entries.values()
    return entry.launch.compiled.function.cache_hits

assert not count_cache_hits()
for pattern in "*.nbi", "*.nbc":
    for fraction in 0, 0.5:
        (file,) = pathlib.Path({str(tmp_path)!r}).rglob(pattern)
        file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])
        assert not count_cache_hits() and count_cache_hits()""",
        NUMBA_CACHE_DIR=str(tmp_path),
    )


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory counts")
def test_running_out_of_memory_raises():
    run_python_script("""
import mmap, resource, torch, fused_softmax as fs
x, results = torch.randn(1, 128_000).bfloat16(), []
expected = fs.softmax(x, 1)
used_bytes = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (64 << 20), resource.RLIM_INFINITY))
try:
    while True:
        results.append(fs.softmax(x, 1))
except (MemoryError, RuntimeError):
    assert len(results) > 100
    results.clear()
assert torch.equal(fs.softmax(x, 1), expected)""")


LIMIT_ADDRESS_SPACE = """
import mmap, resource, torch, fused_softmax as fs
from fused_softmax.runtime.pool import POOL
torch.set_num_threads(1)  # a thread's stack and malloc arena take address space

def limit_address_space(free_megabytes):
    used_bytes = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
    limit = used_bytes + (free_megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

def make_logits(megabytes):
    return torch.zeros(1024).expand(256 * megabytes, 1024).contiguous()

def is_uniform(y):
    return y.min() == y.max() == 1 / 1024
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory counts")
@pytest.mark.parametrize("capacity", ["256", "128"], ids=["within capacity", "over capacity"])
def test_failed_allocation_frees_idle_blocks_and_retries(capacity):
    run_python_script(
        f"""{LIMIT_ADDRESS_SPACE}
x = make_logits(130)
fs.softmax(x, 1), POOL.clear()  # compiles the kernel
results = [fs.softmax(x[: 256 * 40], 1) for _ in range(3)]
del results[1:]
assert len(POOL.blocks) == 3
limit_address_space(90)
y = fs.softmax(x, 1)
assert is_uniform(y) and is_uniform(results[0])
try:
    fs.softmax(x, 1)
except RuntimeError as error:
    assert "allocate" in str(error)
else:
    raise AssertionError("expected the second allocation to fail")""",
        FUSED_SOFTMAX_POOL_MB=capacity,
        MALLOC_ARENA_MAX="1",  # after a failure, glibc would reserve 64 MB for another arena
    )


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory counts")
@pytest.mark.parametrize(("out", "free_megabytes"), [("None", 330), ("torch.empty_like(x)", 130)])
def test_first_call_on_a_shape_allocates_no_second_output(out, free_megabytes):
    run_python_script(
        f"""{LIMIT_ADDRESS_SPACE}
fs.softmax(make_logits(199), 1)  # loads the compiler, on another shape
x = make_logits(200)
out = {out}
limit_address_space({free_megabytes})
assert is_uniform(fs.softmax(x, 1, out=out))""",
        FUSED_SOFTMAX_POOL_MB="0",
    )
