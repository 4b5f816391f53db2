"""Reuses the memory of large CPU results, since mapping new pages costs more than a softmax.

The pool keeps a reference to the storage of each result that it allocates. When that is the only
reference left, the block is idle, and the next result of the same size reuses it.
"""

import atexit
import collections
import contextlib
import ctypes
import dataclasses
import mmap
import os
import sys
import threading
import time
import weakref

import torch
from torch import Tensor

from fused_softmax_kernels.compile_lock import call_with_lock, defer_sigint

from . import torch_private

MIN_POOLED_BYTES = 1 << 21  # malloc usually keeps smaller allocations mapped
RECLAIM_INTERVAL_SECONDS = 1.0
EVICTION_TIMEOUT_SECONDS = 300.0  # since a block's last use

_IS_LINUX = sys.platform == "linux"
_MADV_DONTNEED, _MADV_FREE, _MADV_HUGEPAGE = 4, 8, 14  # many builds of Python lack these names
# PyTorch's switch for huge pages, which is off by default. "0" also disables the pool's.
_USE_HUGE_PAGES = os.environ.get("THP_MEM_ALLOC_ENABLE") != "0"
_libc = ctypes.CDLL(None) if _IS_LINUX else None


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    storage: torch.UntypedStorage
    address: int
    nbytes: int
    last_use_time: float
    is_reclaimable: bool = False  # after MADV_FREE: Linux may take its pages

    def is_idle(self) -> bool:
        """Returns whether `self.storage` is the only reference to the storage."""
        return (
            sys.getrefcount(self.storage) == 2  # this field, and the argument
            and torch_private.get_storage_use_count(self.storage) == 1
            and not weakref.getweakrefcount(self.storage)
        )

    def has_moved(self) -> bool:
        """Returns whether the storage was reallocated, as by `resize_` or `share_memory_`."""
        storage = self.storage
        extent = storage.data_ptr(), storage.nbytes()
        return extent != (self.address, self.nbytes) or storage.is_shared()

    def is_reusable(self) -> bool:
        """Returns whether the storage is in place and resizable, which `.numpy()` disables."""
        return self.storage.resizable() and not self.has_moved()

    def discard_pages(self) -> None:
        """Returns an idle block's pages to Linux. After `free` alone, they can stay resident."""
        if self.is_idle() and not self.has_moved():
            self.advise_pages(_MADV_DONTNEED)

    def advise_pages(self, advice: int) -> None:
        """Calls `madvise` on the pages that lie entirely inside the block."""
        assert _libc is not None
        start, end = self.address + -self.address % mmap.PAGESIZE, self.address + self.nbytes
        length = end - end % mmap.PAGESIZE - start
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


class Pool:
    """Blocks, idle or live, of at most `capacity` bytes in total, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reset()

    def reset(self) -> None:
        self.blocks: list[Block] = []
        self._missed_sizes: collections.deque[int] = collections.deque(maxlen=32)  # recent misses
        self._lock = threading.RLock()
        self._busy = False  # a signal handler or a finalizer can re-enter `empty`
        self._stop_event = threading.Event()
        self._reclaim_thread: threading.Thread | None = None

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, nbytes: int
    ) -> Tensor:
        """Returns an uninitialized, non-overlapping and dense tensor of `nbytes` bytes."""
        lock = self._lock
        try:  # `call_with_lock`, inlined: its call would add 0.1 us to every large result
            lock.acquire()
            return self._allocate(shape, strides, dtype, nbytes)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass

    @defer_sigint  # an interrupt can leave the locks inside `threading` held
    def clear(self) -> None:
        """Frees the idle blocks, stops tracking the live ones, and joins the reclaim thread."""
        if thread := call_with_lock(self._lock, self._detach_reclaim_thread):
            thread.join()

    def _detach_reclaim_thread(self) -> threading.Thread | None:
        """Drops all blocks, signals the reclaim thread to stop, and returns that thread."""
        if self._busy:
            return None
        blocks, thread, stop_event = self.blocks, self._reclaim_thread, self._stop_event
        self.blocks, self._reclaim_thread, self._stop_event = [], None, threading.Event()
        stop_event.set()
        for block in blocks:
            block.discard_pages()
        return thread

    def _allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, nbytes: int
    ) -> Tensor:
        allocate = torch_private.get_cpu_allocator()
        if self._busy:
            return allocate(shape, strides, dtype)
        try:
            self._busy = True
            if block := self._reuse_block(nbytes):
                return allocate((0,), (1,), dtype).set_(block.storage, 0, shape, strides)
            fits = nbytes <= self.capacity and self._evict_to_fit(nbytes)
            try:
                tensor = allocate(shape, strides, dtype)
            except RuntimeError:  # out of memory
                self.blocks = [block for block in self.blocks if not block.is_idle()]
                tensor = allocate(shape, strides, dtype)
            if fits:
                self._add_block(tensor.untyped_storage())
            return tensor
        finally:
            self._busy = False

    def _reuse_block(self, nbytes: int) -> Block | None:
        for block in reversed(self.blocks):
            if block.nbytes == nbytes and block.is_idle() and block.is_reusable():
                self.blocks.remove(block)
                self.blocks.append(block)
                block.last_use_time, block.is_reclaimable = time.monotonic(), False
                return block
        return None

    def _evict_to_fit(self, nbytes: int) -> bool:
        """Evicts idle blocks, and returns whether a new block of `nbytes` fits in `capacity`."""
        idle = [block for block in self.blocks if block.is_idle()]
        # When shapes keep changing, the previous result of a similar size will not be reused.
        # Evicting it first lets malloc reuse its pages for the new block.
        is_new = nbytes not in self._missed_sizes
        self._missed_sizes.append(nbytes)
        similar = [block for block in idle if nbytes <= 2 * block.nbytes <= 4 * nbytes]
        if stale := [block for block in similar if is_new or not block.is_reusable()]:
            nearest = min(stale, key=lambda block: abs(block.nbytes - nbytes))
            idle.remove(nearest)
            self._evict_block(nearest)

        excess_bytes = nbytes + sum(block.nbytes for block in self.blocks) - self.capacity
        if excess_bytes > sum(block.nbytes for block in idle):
            return False
        while excess_bytes > 0:
            excess_bytes -= idle[0].nbytes
            self._evict_block(idle.pop(0))
        return True

    def _evict_block(self, block: Block) -> None:
        self.blocks.remove(block)
        # malloc keeps the gaps between live blocks resident, and they can total more than those
        # blocks. Well under `capacity` that is harmless, and saves the next result's page faults.
        if sum(other.nbytes for other in self.blocks) > self.capacity // 4:
            block.discard_pages()

    def _add_block(self, storage: torch.UntypedStorage) -> None:
        if self._reclaim_thread is None:
            self._start_reclaim_thread()
        if self._reclaim_thread is not None:
            block = Block(storage, storage.data_ptr(), storage.nbytes(), time.monotonic())
            self.blocks.append(block)
            # Pooled blocks only: a virtual machine can stall on huge pages that are not reused.
            if _USE_HUGE_PAGES:
                block.advise_pages(_MADV_HUGEPAGE)

    @defer_sigint  # as in `clear`
    def _start_reclaim_thread(self) -> None:
        thread = threading.Thread(
            target=self._run_reclaim_loop,
            args=(self._stop_event,),
            name="fused_softmax pool",
            daemon=True,
        )
        with contextlib.suppress(RuntimeError):  # at exit, or at a limit on threads or memory
            thread.start()
            self._reclaim_thread = thread

    def _run_reclaim_loop(self, stop_event: threading.Event) -> None:
        """Polls for idle blocks until the pool is empty: freeing a result triggers no callback."""
        while not stop_event.wait(RECLAIM_INTERVAL_SECONDS):
            # The thread that holds the lock may be joining this one, so the wait has a timeout.
            if not self._lock.acquire(timeout=RECLAIM_INTERVAL_SECONDS):
                continue
            try:
                if self._reclaim_thread is not threading.current_thread():
                    return
                self._reclaim_idle_blocks()
                if not self.blocks:
                    self._reclaim_thread = None
                    return
            finally:
                self._lock.release()

    def _reclaim_idle_blocks(self) -> None:
        """Evicts expired blocks, and marks idle ones with MADV_FREE.

        Linux reclaims such pages only under memory pressure, and the next write cancels the mark.
        """
        for block in self.blocks.copy():
            # Read `is_idle` once: a live block could be reallocated between two reads.
            age, is_idle = time.monotonic() - block.last_use_time, block.is_idle()
            if age > EVICTION_TIMEOUT_SECONDS or (is_idle and block.has_moved()):
                self.blocks.remove(block)
                block.discard_pages()
            elif is_idle and age > RECLAIM_INTERVAL_SECONDS and not block.is_reclaimable:
                block.advise_pages(_MADV_FREE)
                block.is_reclaimable = True


def _read_capacity() -> int:
    megabytes = os.environ.get("FUSED_SOFTMAX_POOL_MB", "256")
    if not megabytes.isdecimal():
        raise ValueError(f"FUSED_SOFTMAX_POOL_MB must be an integer >= 0, got {megabytes!r}")
    return int(megabytes) << 20 if _IS_LINUX else 0


POOL = Pool(_read_capacity())
if _IS_LINUX:
    atexit.register(POOL.clear)
    # After a fork, each write to a pooled block would copy its page, in the parent or the child.
    os.register_at_fork(before=POOL.clear, after_in_child=POOL.reset)
