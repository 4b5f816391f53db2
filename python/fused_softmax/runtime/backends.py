"""Chooses the backend that runs a call, and imports it at first use."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import threading
import warnings
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from fused_softmax_kernels import openmp
from fused_softmax_kernels.compile_lock import defer_interrupts
from fused_softmax_kernels.reference import launch as reference
from fused_softmax_kernels.signatures import Launch

# At import, because a small call that falls back to PyTorch starts those threads too.
openmp.register_fork_handler()


class _State(threading.local):
    def __init__(self) -> None:
        self.forced_backend = ""  # compiled code would not see a change to a class-level default
        self.pending_scope: _Scope | None = None  # from the latest lookup of `backend.__exit__`


state = _State()


class _Scope:
    """One `with` statement on a `backend`, and the `forced_backend` that it must restore.

    Ctrl-C can end the statement before the first line of `__exit__`. The interpreter releases the
    bound `__exit__` in any case, and a weak reference to that then restores the value.
    """

    def __init__(self, manager: "backend", bound_exit: Callable[..., None]) -> None:
        self.manager = manager
        self.outer: str | None = None  # None unless the statement has entered
        self.thread_state = vars(state)  # the garbage collector may run in another thread
        self.exit_reference: object = weakref.ref(bound_exit, self.close)

    def close(self, _reference: object = None) -> None:
        if self.outer is not None:
            self.thread_state["forced_backend"] = self.outer
        self.outer = self.exit_reference = None
        if self.thread_state["pending_scope"] is self:
            self.thread_state["pending_scope"] = None


class _ScopedExit:
    """Wraps `backend.__exit__`, so that each lookup on an instance creates a `_Scope`."""

    # torch.compile traces a context manager only if `inspect.isfunction` accepts its methods.
    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __get__(self, manager: "backend | None", owner: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self.function
        # Not a method object: the interpreter would release that before the call, not after it.
        bound_exit: Any = functools.partial(self.function, manager)
        bound_exit.__func__, bound_exit.__self__ = self.function, manager
        state.pending_scope = bound_exit.keywords["_scope"] = _Scope(manager, bound_exit)
        return bound_exit


class backend:
    """A context manager that forces a backend for this thread's calls and their backward.

    Args:
        name: `"triton"`, `"numba"` or `"torch"`. A call raises if that backend cannot run it.

    Example::

        >>> with fs.backend("torch"):
        ...     fs.softmax(torch.zeros(2))
        tensor([0.5000, 0.5000])
    """

    def __init__(self, name: str) -> None:
        if name not in ("triton", "numba", "torch"):
            raise ValueError(f"backend must be 'triton', 'numba' or 'torch', got {name!r}")
        self.name = name
        self._outer: list[str] = []  # for entries without a `_Scope`: traced, or called directly

    def __enter__(self) -> None:
        scope = None if is_dynamo_compiling() else state.pending_scope
        if scope is not None and scope.manager is self:
            state.pending_scope, scope.outer = None, state.forced_backend
        else:
            self._outer.append(state.forced_backend)
        state.forced_backend = self.name

    @_ScopedExit
    def __exit__(self, *exception: object, _scope: _Scope | None = None) -> None:
        if _scope is None or _scope.outer is None:
            state.forced_backend = self._outer.pop()
        if _scope is not None:
            _scope.close()


@functools.cache
def _can_build_launcher() -> bool:
    """Triton builds its launcher as a C extension, with this compiler and include directory."""
    compiler = os.environ.get("CC", shutil.which("gcc") or "clang")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    command = [compiler, "-E", f"-I{sysconfig.get_path('include', scheme)}", "-"]
    try:
        subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except OSError:
        requirement = "a C compiler. Install gcc or clang, or set CC."
    except subprocess.CalledProcessError:
        requirement = (
            f"Python.h, which {compiler} cannot include. Install the development headers of "
            "Python and the C library (python3-dev on Debian and Ubuntu)."
        )
    else:
        return True
    warnings.warn(
        "fused_softmax is using PyTorch's operators on the GPU, which is slower: Triton needs "
        + requirement,
        stacklevel=1,
    )
    return False


def select_default_backend(device: torch.device) -> str:
    if device.type == "cpu" and importlib.util.find_spec("numba"):
        return "numba"
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        supported = torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0)
        return "triton" if supported and _can_build_launcher() else "torch"
    return "torch"


@functools.cache
@defer_interrupts()
def get_launch_class(forced: str, device: torch.device) -> type[Launch]:
    name = forced or select_default_backend(device)
    if name == "numba":
        from fused_softmax_kernels.cpu import launch as cpu

        if device.type != "cpu":
            raise RuntimeError(f"backend 'numba' needs a CPU tensor, got one on {device}")
        return cpu.Launch
    if name == "triton":
        from fused_softmax_kernels.gpu import launch as gpu

        if device.type not in gpu.DEVICE_TYPES:
            raise RuntimeError(
                f"backend 'triton' needs a CUDA tensor, or TRITON_INTERPRET=1, got one on {device}"
            )
        return gpu.Launch
    return reference.Launch
