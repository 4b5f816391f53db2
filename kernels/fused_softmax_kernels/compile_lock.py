"""Guards work that must not be interrupted, such as importing a compiler or compiling a kernel."""

import functools
import os
import signal
import threading
from _thread import RLock
from collections.abc import Callable
from types import FrameType

# A child that is forked during such work would deadlock on locks held by a thread that it lacks.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def call_with_lock[R](lock: RLock, function: Callable[..., R], *arguments: object) -> R:
    """Calls `function` with `lock` held, and releases it even if a signal handler raises.

    Python 3.14 runs signal handlers between `with lock:` acquiring the lock and protecting its
    block. Handlers also run on entry to any Python function, so `finally` calls only C code.
    """
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # interrupted while another thread held the lock
            pass


def defer_sigint[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorates `function` so that the handler of Ctrl-C runs only after it ends."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            return function(*arguments, **keywords)  # no KeyboardInterrupt can be raised here
        frames: list[FrameType | None] = []
        try:
            signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
            return function(*arguments, **keywords)
        finally:
            signal.signal(signal.SIGINT, handler)
            if frames:
                handler(signal.SIGINT, frames[0])

    return call


def defer_interrupts[**P, R]() -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Returns a decorator. A fork waits for the decorated function to end, and so does Ctrl-C."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @defer_sigint
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return call_with_lock(_lock, functools.partial(function, *arguments, **keywords))

        return call

    return decorate
