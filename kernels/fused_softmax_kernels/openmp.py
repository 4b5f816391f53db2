"""PyTorch's OpenMP threads, which the CPU kernels share: a second pool would compete for cores."""

import contextlib
import ctypes
import functools
import inspect
import os
import sys
from collections.abc import Iterator

import torch


def _find_runtime() -> ctypes.CDLL:
    """Returns a handle that resolves OpenMP's symbols as PyTorch's own calls do."""
    # Linux searches the global scope first, so a preloaded runtime replaces PyTorch's dependency.
    if sys.platform == "linux" and hasattr(global_scope := ctypes.CDLL(None), "GOMP_parallel"):
        return global_scope
    return ctypes.CDLL(inspect.getfile(torch.Generator))  # also searches its dependencies


_runtime = _find_runtime()
IS_AVAILABLE = hasattr(_runtime, "GOMP_parallel")
if IS_AVAILABLE:
    parallel = _runtime.GOMP_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    TEAM_FUNCTIONS = tuple(
        ctypes.cast(_runtime[name], ctypes.c_void_p).value
        for name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
    )

_SOFT_PAUSE = 1


def register_fork_handler() -> None:
    """Ends the threads before each fork: the child would deadlock waiting for them."""
    if IS_AVAILABLE and hasattr(_runtime, "omp_pause_resource_all"):  # from OpenMP 5.0
        os.register_at_fork(before=functools.partial(_runtime.omp_pause_resource_all, _SOFT_PAUSE))


@contextlib.contextmanager
def use_single_thread() -> Iterator[None]:
    """Affects only the calling thread, unlike `torch.set_num_threads`."""
    thread_count = torch.get_num_threads()
    try:
        _runtime.omp_set_num_threads(1)
        yield
    finally:
        _runtime.omp_set_num_threads(thread_count)
