"""Large CPU results reuse freed memory, and behave as ordinary tensors."""

import copy
import io
import pickle
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from fused_softmax.runtime import allocate, pool
from fused_softmax.runtime.pool import POOL
from support.processes import run_python_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the pool")
MB = 1 << 20


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch, empty_launch_cache):
    monkeypatch.setattr(allocate, "MIN_POOLED_BYTES", MB)
    POOL.clear(), POOL.reset()
    yield
    POOL.clear()


def compute_result(row_count=256):
    """Returns a softmax result, of 1 MB by default, and its expected values."""
    x = torch.randn(row_count, 1024)
    return fs.softmax(x, 1), x.softmax(1)


def get_block_megabytes():
    return sorted(block.nbytes / MB for block in POOL.blocks)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_training_loop_reuses_two_blocks():
    for _ in range(4):
        x, grad = torch.randn(256, 1024, requires_grad=True), torch.randn(256, 1024)
        actual, expected = (torch.autograd.grad(m.softmax(x, 1), x, grad) for m in (fs, torch))
        assert_close(actual, expected)
        assert [block.address for block in POOL.blocks][1:] == [actual[0].data_ptr()]
        del actual


def wrap_storage(storage):
    return torch.empty(0).set_(storage).view(256, 1024)


# Each entry makes a reference to a result's memory, and reads the values back through it.
REFERENCE_KINDS = {
    "view": (lambda y: y.T, lambda handle: handle.T),
    "detached": (torch.detach, torch.as_tensor),
    "array": (lambda y: y.numpy(), torch.from_numpy),
    "DLPack": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": (lambda y: y.untyped_storage(), wrap_storage),
    "weak reference": (lambda y: weakref.ref(y.untyped_storage()), lambda r: wrap_storage(r())),
    "lazy clone": (torch._lazy_clone, torch.as_tensor),
    "saved for backward": (
        lambda y: (y * torch.ones((), requires_grad=True)).grad_fn,
        lambda node: node._saved_self,
    ),
}


@pytest.mark.parametrize("name", REFERENCE_KINDS)
def test_reachable_memory_is_not_reused(name):
    (make_handle, read_values), (y, expected) = REFERENCE_KINDS[name], compute_result()
    handle = make_handle(y)
    del y
    for _ in range(3):
        assert_close(*compute_result())
    assert_close(read_values(handle), expected)


@pytest.mark.parametrize("name", [name for name in REFERENCE_KINDS if name != "weak reference"])
@pytest.mark.parametrize("cause", ["clear", "eviction"])
def test_reachable_memory_is_not_discarded(monkeypatch, name, cause):
    monkeypatch.setattr(POOL, "capacity", 4 * MB)
    (make_handle, read_values), (y, expected), live = (
        REFERENCE_KINDS[name],
        compute_result(),
        compute_result(512),
    )
    handle = make_handle(y)
    del y
    POOL.clear() if cause == "clear" else compute_result(300)
    assert_close(read_values(handle), expected)
    assert_close(*live)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.numpy(),
        lambda y: y.share_memory_(),
        lambda y: y.resize_(300, 1024),
        lambda y: y.untyped_storage().resize_(0),
        lambda y: y.requires_grad_().add(1),
        lambda y: None,
    ],
    ids=["array", "shared", "grown", "freed", "leaf", "unused"],
)
def test_result_is_unaffected_by_previous_use_of_block(use):
    for _ in range(3):
        use(compute_result()[0])
    y, expected = compute_result()
    assert get_block_megabytes() == [1]
    assert not (y.is_shared() or y.requires_grad or y._is_view())
    assert y.untyped_storage().nbytes() == y.nbytes
    torch.save(y, saved := io.BytesIO())
    saved.seek(0)
    for restored in y, copy.deepcopy(y), pickle.loads(pickle.dumps(y)), torch.load(saved):
        assert_close(restored, expected)
    assert_close(y.resize_(257, 1024)[:256].share_memory_(), expected)


def test_block_is_reused_across_dtypes_layouts_and_modes():
    with torch.inference_mode():
        address = compute_result()[0].data_ptr()
    x = torch.randn(1024, 512, dtype=torch.bfloat16).T.requires_grad_()
    (grad,) = torch.autograd.grad(fs.logsumexp(x, 1).sum(), x)
    assert (grad.data_ptr(), grad.stride(), grad.is_inference()) == (address, x.stride(), False)
    assert_close(grad, x.softmax(1))


def test_capacity_counts_idle_and_live_blocks(monkeypatch):
    monkeypatch.setattr(POOL, "capacity", 6 * MB)
    live_results = [compute_result(512)[0] for _ in range(5)]
    compute_result(2048)
    assert get_block_megabytes() == [2, 2, 2]
    del live_results
    compute_result(1280)
    assert get_block_megabytes() == [5]


def test_unique_sizes_are_evicted_and_recurring_sizes_are_retained():
    for row_count in range(256, 300):
        compute_result(row_count)
    assert len(POOL.blocks) == 1
    for row_count in [512, 768] * 3:
        compute_result(row_count)
    assert get_block_megabytes() == [2, 3]


def get_lazy_free_bytes():
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(text.split("LazyFree:")[1].split()[0]) * 1024


def test_idle_blocks_become_reclaimable_and_are_then_evicted(monkeypatch):
    monkeypatch.setattr(pool, "RECLAIM_INTERVAL_SECONDS", 0.01)
    initial_bytes, (live_result, expected) = get_lazy_free_bytes(), compute_result(9000)
    compute_result(9000)
    wait_until(lambda: POOL.blocks[1].is_reclaimable)
    assert 0.8 < (get_lazy_free_bytes() - initial_bytes) / live_result.nbytes < 1.2
    assert not POOL.blocks[0].is_reclaimable
    assert_close(*compute_result(9000))

    monkeypatch.setattr(pool, "EVICTION_TIMEOUT_SECONDS", 0)
    wait_until(lambda: "fused_softmax pool" not in [t.name for t in threading.enumerate()])
    assert not POOL.blocks
    assert_close(live_result, expected)


def test_shared_memory_is_evicted_and_never_reclaimable(monkeypatch):
    monkeypatch.setattr(pool, "RECLAIM_INTERVAL_SECONDS", 0.01)
    y, _ = compute_result()
    block = POOL.blocks[0]
    y.share_memory_()
    del y
    wait_until(lambda: not POOL.blocks)
    assert not block.is_reclaimable


def test_threads_never_share_a_block():
    def check_results(_):
        for _ in range(10):
            y, expected = compute_result()
            time.sleep(0.001)
            assert_close(y, expected)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(check_results, range(8)))
    assert len(POOL.blocks) <= 2 * 8  # `y` is still alive while the next is allocated


def test_reentrant_call_during_allocation_is_correct(monkeypatch):
    compute_result()
    inner_results, is_reusable = [], pool.Block.is_reusable
    monkeypatch.setattr(
        pool.Block,
        "is_reusable",
        lambda b: inner_results.append((compute_result(), POOL.clear())) or is_reusable(b),
    )
    assert_close(*compute_result())
    assert_close(*inner_results[0][0])


SCRIPT = """
import os, threading, torch, fused_softmax as fs
from fused_softmax.runtime.pool import POOL
x = torch.randn(1024, 1024)
live_result = fs.softmax(x, 1)
fs.softmax(-x, 1)
"""


def test_fork_stops_reclaim_thread_and_preserves_live_results():
    run_python_script(f"""{SCRIPT}
os.register_at_fork(after_in_parent=lambda: thread_counts.append(threading.active_count()))
thread_counts = [threading.active_count()]
child = os.fork()
is_correct = torch.allclose(fs.softmax(2 * x, 1), (2 * x).softmax(1)) and len(POOL.blocks) == 1
is_correct = is_correct and torch.allclose(live_result, x.softmax(1))
if not child:
    os._exit(not is_correct)
assert is_correct and os.waitpid(child, 0)[1] == 0 and thread_counts == [2, 1]""")


@pytest.mark.parametrize("row_step", [1, 128], ids=["new sizes", "recurring sizes"])
def test_resident_memory_stays_near_capacity_as_shapes_change(row_step):
    run_python_script(f"""
import mmap, random, torch, fused_softmax as fs
from fused_softmax.runtime.pool import POOL

def get_resident_bytes():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

x = torch.randn(8000, 1024)
out = torch.zeros_like(x)
random.seed(0)
row_counts = [random.randrange(512, 8000, {row_step}) for _ in range(400)]
for row_count in sorted(row_counts)[::20]:  # compiles the kernels
    fs.softmax(x[:row_count], 1, out=out[:row_count])
baseline = get_resident_bytes()
for row_count in row_counts:
    y = fs.softmax(x[:row_count], 1)
growth = get_resident_bytes() - baseline
assert growth < POOL.capacity + x.nbytes, growth >> 20
POOL.clear()
growth = get_resident_bytes() - baseline
assert growth < POOL.capacity // 2, growth >> 20""")


def test_zero_capacity_disables_pool():
    assertion = "assert not POOL.blocks and threading.active_count() == 1"
    run_python_script(SCRIPT + assertion, FUSED_SOFTMAX_POOL_MB="0")


def test_invalid_capacity_raises(monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_POOL_MB", "-1")
    with pytest.raises(ValueError, match="FUSED_SOFTMAX_POOL_MB must be an integer >= 0"):
        pool._read_capacity()
