"""Compiles a kernel for each new config, and launches it with minimal Python overhead."""

import ctypes
import functools
import hashlib
import pickle
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

from .. import openmp, series, signatures
from ..compile_lock import defer_interrupts
from ..layout import make_layout
from ..signatures import Bits, CompileFlags, Kernel, Scalars
from ..targets import check_targets_on_host
from . import copy, divergence, row_stats, select, softmax, weighted_sum
from .common import system
from .common.tiles import Tile, TileType
from .plan import (
    CACHE_LINE_BYTES,
    HEADER_FIELDS,
    MIN_ELEMENTS_PER_THREAD,
    SCRATCH_BYTES,
    KernelConfig,
    make_launch_plan,
    should_copy_input,
)

FUNCTIONS: dict[str, Callable[[Tile], None]] = {
    function.__name__: function
    for function in (
        softmax.softmax_forward,
        softmax.softmax_forward_pipelined,
        softmax.filtered_softmax,
        softmax.softmax_backward,
        row_stats.row_stats_forward,
        row_stats.row_stats_backward,
        row_stats.loss_and_grads,
        divergence.divergence_and_grads,
        divergence.divergence_forward,
        divergence.divergence_backward,
        select.topk,
        select.sample,
        weighted_sum.weighted_sum,
        copy.copy,
    )
}
# Numba's disk cache tracks only a kernel's own file, but a kernel inlines code from all of these.
_SOURCES = [
    Path(signatures.__file__),
    Path(series.__file__),
    *sorted(Path(__file__).parent.rglob("*.py")),
]
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by itemsize
_HEADER_BYTES = 8 * len(HEADER_FIELDS)
_SCALARS_FORMAT = "".join("d" if t is float else "q" for t in Scalars.__annotations__.values())


@defer_interrupts()
def _compile_kernel(config: KernelConfig) -> Any:
    tile_type, source = TileType(config), FUNCTIONS[config.function_name]
    # A unique name gives each config its own cache files, so concurrent processes cannot conflict.
    kernel = FunctionType(source.__code__, source.__globals__)
    kernel.__qualname__ = f"{config.kernel.name}_{tile_type.name}_{_SOURCE_HASH}"
    compile_with_cache = numba.cfunc(numba.void(tile_type), cache=True)
    try:
        try:
            return compile_with_cache(kernel)
        except (EOFError, pickle.UnpicklingError):  # a cache file is truncated
            FunctionCache(kernel).flush()
            return compile_with_cache(kernel)
    except (RuntimeError, OSError):  # no cache directory is writable
        return numba.cfunc(numba.void(tile_type))(kernel)


class _Scratch(threading.local):
    """Scratch memory for a calling thread's team. Kernels cannot raise, so they do not allocate."""

    thread_count = 0

    def get_address(self, thread_count: int) -> int:
        if thread_count > self.thread_count:
            self.memory = np.empty(thread_count * SCRATCH_BYTES + CACHE_LINE_BYTES, np.uint8)
            self.address = (self.memory.ctypes.data + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
            self.thread_count = thread_count
        return self.address


_scratch, _get_address = _Scratch(), Tensor.data_ptr


class _CompiledKernel:
    """A config's C function, and the binary format of its job record."""

    def __init__(self, config: KernelConfig) -> None:
        self.config, self.function = config, _compile_kernel(config)
        self.address = self.function.address
        self.needs_scratch = config.needs_scratch
        self.run_serial = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
        geometry_field_count = config.list_job_fields().index("scratch") - len(HEADER_FIELDS)
        self.geometry_format = struct.Struct(f"{geometry_field_count}q")
        self.argument_format = struct.Struct(
            f"{self.geometry_format.size}sQ{_SCALARS_FORMAT}{len(config.operands)}Q"
        )
        self.job_factories: dict[int, Callable[[], Any]] = {}  # by thread count

    def add_job_factory(self, thread_count: int) -> Callable[[], Any]:
        """Returns a function that allocates a job record with its header filled in."""
        team_functions = openmp.TEAM_FUNCTIONS if thread_count > 1 else (0, 0, 0)
        buffer_bytes = thread_count * self.config.reduction_buffer_bytes if thread_count > 1 else 0
        header = struct.pack("8x3Q", *team_functions)
        template = header + bytes(self.argument_format.size + buffer_bytes)
        record_type = ctypes.c_int64 * (len(template) // 8)
        self.job_factories[thread_count] = functools.partial(record_type.from_buffer_copy, template)
        return self.job_factories[thread_count]


_get_compiled_kernel = functools.cache(_CompiledKernel)


class Launch:
    """Each run fills in a job record, and passes it to one C function on every thread."""

    checks_targets, checks_settings = True, False
    scratch: Sequence[tuple[int, torch.dtype]] = ()  # `_Scratch` replaces per-call workspaces

    def __init__(
        self, kernel: Kernel, dim: int, records: Sequence[Any], flags: CompileFlags
    ) -> None:
        layout = make_layout(kernel, dim, records)
        self.copy_launch = None  # makes the first operand contiguous
        if should_copy_input(kernel, layout):
            logits, out = records
            x, dense = logits.x, logits.x.new_empty(logits.x.shape, device="meta")
            bits = [Bits(t.view(_INTEGER_DTYPES[x.itemsize])) for t in (x, dense)]
            self.copy_launch = Launch(signatures.COPY, x.ndim - 1, bits, CompileFlags())
            layout = make_layout(kernel, dim, (logits._replace(x=dense), out))
        config, geometry = make_launch_plan(kernel, layout, flags, system.REGISTER_BYTES)
        self.kernel, self.class_count, self.operands = kernel, layout.classes.size, layout.operands
        self.compiled = _get_compiled_kernel(config)
        self.geometry = self.compiled.geometry_format.pack(*geometry)
        numel = layout.row_count * self.class_count
        self.is_parallel = openmp.IS_AVAILABLE and numel >= 2 * MIN_ELEMENTS_PER_THREAD

    def run(self, tensors: Sequence[Tensor], scalars: Scalars) -> None:
        if self.copy_launch is not None:
            x, *others = tensors
            dense = x.new_empty(x.shape)
            self.copy_launch.run((x, dense), scalars)
            tensors = [dense, *others]
        # Use all of PyTorch's threads: OpenMP would stop and restart threads to resize the team.
        thread_count, compiled = torch.get_num_threads() if self.is_parallel else 1, self.compiled
        job = (compiled.job_factories.get(thread_count) or compiled.add_job_factory(thread_count))()
        scratch = _scratch.get_address(thread_count) if compiled.needs_scratch else 0
        compiled.argument_format.pack_into(
            job, _HEADER_BYTES, self.geometry, scratch, *scalars, *map(_get_address, tensors)
        )
        if thread_count > 1:
            openmp.parallel(compiled.address, job, thread_count, 0)
        else:
            compiled.run_serial(job)
        if job[0]:  # "fault": a target is out of range
            target = tensors[list(self.operands.roles).index("labels.target")]
            check_targets_on_host(target, self.class_count, scalars.ignore_index)
