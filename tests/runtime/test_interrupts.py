"""An exception from a signal handler, at any point, leaves no lock held and no backend forced."""

import contextlib
import itertools
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from fused_softmax.runtime import pool
from fused_softmax.runtime.backends import state
from fused_softmax_kernels import compile_lock

MB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the pool")


@pytest.fixture(autouse=True)
def default_sigint_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    """Like the handler of any other signal, which deferring SIGINT does not affect."""
    raise KeyboardInterrupt


def interrupt_at_each_event(function, interrupt=send_sigint):
    """Runs `function` once per call or return inside it, with an interrupt at that event.

    It yields while the traceback is alive, as it stays in an interactive session.
    """
    for event_index in itertools.count():
        events = itertools.count()

        def count_event(frame, event, argument, event_index=event_index, events=events):
            is_own_frame = frame.f_code is interrupt_at_each_event.__code__
            # The interpreter runs handlers after a call into C, but not before it.
            if event != "c_call" and not is_own_frame and next(events) == event_index:
                interrupt()

        try:
            sys.setprofile(count_event)
            function()
        except KeyboardInterrupt:
            sys.setprofile(None)
            yield
        else:
            sys.setprofile(None)
            assert 0 < next(events) <= event_index, "the interrupt was lost"
            return


def is_unlocked(lock):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lambda: lock.acquire(timeout=5) and not lock.release()).result()


def allocate_block(memory_pool, size=MB):
    return memory_pool.empty((size,), (1,), torch.uint8, size)


@pytest.fixture
def memory_pool():
    memory_pool = pool.Pool(4 * MB)
    yield memory_pool
    if is_unlocked(memory_pool._lock):
        memory_pool.clear()


@linux_only
@pytest.mark.parametrize("interrupt", [send_sigint, raise_interrupt])
@pytest.mark.parametrize("size", [MB, 8 * MB], ids=["reused", "over capacity"])
def test_interrupted_allocation_releases_the_lock(memory_pool, size, interrupt):
    allocate_block(memory_pool)
    for _ in interrupt_at_each_event(lambda: allocate_block(memory_pool, size), interrupt):
        assert is_unlocked(memory_pool._lock) and not memory_pool._busy


@linux_only
def test_interrupted_start_and_stop_leave_no_reclaim_thread(memory_pool):
    def start_and_stop():
        allocate_block(memory_pool)
        memory_pool.clear()

    threads = set(threading.enumerate())
    for _ in interrupt_at_each_event(start_and_stop):
        assert is_unlocked(memory_pool._lock)
        memory_pool.clear()
        assert set(threading.enumerate()) <= threads


@linux_only
def test_clear_returns_while_its_own_thread_holds_the_lock(memory_pool, monkeypatch):
    """As when a signal handler forks in the middle of an allocation."""
    monkeypatch.setattr(pool, "RECLAIM_INTERVAL_SECONDS", 0.01)
    lock, is_contended = memory_pool._lock, threading.Event()

    class ObservedLock:
        def acquire(self, **options):
            if lock.acquire(blocking=False):
                return True
            is_contended.set()
            return lock.acquire(**options)

        def release(self, *exception):
            lock.release()

        __enter__, __exit__ = acquire, release

    def clear_with_lock_held():
        with lock:
            allocate_block(memory_pool)
            assert is_contended.wait(30)
            memory_pool.clear()

    memory_pool._lock = ObservedLock()
    thread = threading.Thread(target=clear_with_lock_held, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive() and not memory_pool.blocks


@pytest.mark.parametrize("interrupt", [send_sigint, raise_interrupt])
def test_interrupted_compilation_releases_the_lock(interrupt):
    for _ in interrupt_at_each_event(compile_lock.defer_interrupts()(lambda: None), interrupt):
        assert is_unlocked(compile_lock._lock)
        if interrupt is send_sigint:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("outer", ["", "numba", "torch"])
@pytest.mark.parametrize("raises", [False, True])
def test_interrupted_with_statement_restores_the_backend(outer, raises):
    managers = {"": contextlib.nullcontext()} | {n: fs.backend(n) for n in ("numba", "torch")}

    def force_backend():
        try:
            with managers["torch"]:
                assert state.forced_backend == "torch"
                if raises:
                    raise ValueError
        except ValueError:
            pass

    with managers[outer]:
        for _ in interrupt_at_each_event(force_backend):
            assert state.forced_backend == outer
    assert state.forced_backend == ""


def test_backend_is_restored_without_a_with_statement():
    manager = fs.backend("torch")
    with fs.backend("numba"):
        manager.__enter__()
        assert hasattr(manager, "__exit__") and state.forced_backend == "torch"
        manager.__exit__(None, None, None)
        with contextlib.ExitStack() as stack:
            stack.enter_context(manager)
            assert state.forced_backend == "torch"
        assert state.forced_backend == "numba"
        unused_exit = manager.__exit__
    del unused_exit
    assert state.forced_backend == ""
    with manager:
        assert vars(pickle.loads(pickle.dumps(manager))) == {"name": "torch", "_outer": []}


@pytest.mark.parametrize("fullgraph", [True, False])
def test_backend_applies_in_compiled_code(launches, fullgraph):
    def compute_logsumexp(x):
        with fs.backend("torch"):
            if not fullgraph:
                torch._dynamo.graph_break()
            return fs.logsumexp(x, 0)

    torch.compiler.reset()
    x = torch.randn(5)
    compiled = torch.compile(compute_logsumexp, fullgraph=fullgraph, backend="aot_eager")
    assert_close(compiled(x), x.logsumexp(0))
    assert [module for module, _ in launches] == ["reference"] and state.forced_backend == ""
