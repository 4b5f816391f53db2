"""A Triton driver that compiles for a real GPU, and runs the PTX on CPU tensors.

ptx.py decodes a kernel, arithmetic.py has one rule per opcode, and machine.c runs warps and checks
them. It needs gcc 12 or later. docs/testing.md says what it can and cannot show.
"""

import contextlib
import ctypes
import functools
import struct
from ctypes import c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from .arithmetic import Unsupported, compile_library
from .ptx import Program

__all__ = ["Fault", "PtxSimulator", "Unsupported", "install_simulator"]
MAX_TRACKED_NUMEL = 2**26  # elements. A larger storage is not checked for races.


class Fault(RuntimeError):
    """The kernel would trap on a GPU, or its result would be undefined."""


class Traffic(ctypes.Structure):
    """Global accesses. Sectors of 32 bytes and lines of 128 are counted once per warp request."""

    _fields_ = tuple(
        (name, c_uint64) for name in ("requests", "bytes", "distinct", "sectors", "lines")
    )

    def __str__(self):
        used = self.distinct / max(32 * self.sectors, 1)
        return f"{self.requests} requests, {self.bytes} B, {self.sectors} sectors ({used:.0%} used)"


class LaunchState(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("code", "values", "undefined", "regions")),
        *((name, c_uint32) for name in ("registers", "region_count", "warps", "shared", "local")),
        *(("grid", c_uint32 * 3), ("loads", Traffic), ("stores", Traffic)),
        *(("instructions", c_uint64), ("barriers", c_uint64)),  # per warp; per program
        ("shared_cycles", c_uint64),  # with bank conflicts
        *(("pc", c_uint32), ("thread", c_uint32), ("program", c_uint32 * 3)),
        ("message", ctypes.c_char * 512),
    )
    name, numel = "", 1  # the kernel, and the size of its largest tensor

    def __str__(self):
        return (
            f"{self.name}{list(self.grid)} x {self.warps} warps: loads {self.loads}; stores "
            f"{self.stores}; {self.barriers} barriers; {self.shared_cycles} shared cycles; "
            f"{32 * self.instructions / self.numel:.1f} instructions per element"
        )


class Address(int):
    """A tensor's address, from which the simulator finds the storage that a kernel may access."""

    def __new__(cls, tensor):
        address = super().__new__(cls, tensor.data_ptr())
        address.tensor = tensor
        return address


def _encode_argument(kind, value):
    if kind[0] == "*":
        return value.data_ptr()
    if kind in ("fp32", "fp64"):
        packed = ctypes.c_float(value) if kind == "fp32" else struct.pack("d", value)
        return int.from_bytes(bytes(packed), "little")
    if kind[0] in "iu":
        return int(value) % 2**64
    raise Unsupported(f"an argument of type {kind}")


def _list_regions(tensors, variables):
    """Returns the start, size and element size of each storage that a launch may access."""
    regions = {ctypes.addressof(v): (ctypes.sizeof(v), 0) for v in variables}
    for tensor in sorted(tensors, key=lambda t: -t.element_size()):
        storage, itemsize = tensor.untyped_storage(), tensor.element_size()
        regions[storage.data_ptr()] = (
            storage.nbytes(),
            itemsize * (storage.nbytes() <= itemsize * MAX_TRACKED_NUMEL),
        )
    return [number for start, sizes in regions.items() for number in (start, *sizes)]


class RecordedLaunch(NamedTuple):
    """A launch that was compiled and not run."""

    name: str
    grid: tuple[int, int, int]
    num_warps: int
    cubin: bytes
    shared_bytes: int
    config: Any  # the kernel's last argument


class PtxSimulator:
    """Its attributes may be changed between launches. `last` has the latest launch's counters.

    fma_contraction       contracts every mul and add that ptxas could contract
    approximation_error   adds an error of up to 1.5 ulp to approximate instructions
    counters              prints each launch's memory traffic, barriers and instructions
    """

    def __init__(
        self, fma_contraction=False, approximation_error=False, counters=False, capability=90
    ):
        self.fma_contraction, self.approximation_error = fma_contraction, approximation_error
        self.counters = counters
        self.capability, self.launches, self.last = capability, 0, None
        self._recorded = self._counted = None
        self.machine = compile_library(Path(__file__).with_name("machine.c").read_text())
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda name, cubin, shared, device: (name, cubin, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return self.capability  # Triton keeps one cache per device, so each target gets its own

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    @contextlib.contextmanager
    def record_launches(self):
        """Yields a list of the launches, which are compiled but not run. Tensors need no data."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @contextlib.contextmanager
    def record_counters(self):
        """Yields a list of the launches that run, each with its counters."""
        self._counted = []
        try:
            yield self._counted
        finally:
            self._counted = None

    def launcher_cls(self, source, metadata):
        path = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx"))
        decode = functools.cache(lambda *modes: Program(path.read_text(), *modes))

        def launch_kernel(
            x, y, z, stream, cubin, packed, launch_metadata, enter, leave, *arguments
        ):
            if self._recorded is not None:
                config = source.constants.get((len(source.fn.arg_names) - 1,))
                program = metadata.num_warps, cubin, metadata.shared, config
                self._recorded.append(RecordedLaunch(metadata.name, (x, y, z), *program))
                return
            program = decode(
                self.fma_contraction and metadata.enable_fp_fusion, self.approximation_error
            )
            arguments = [
                (kind, value.tensor if isinstance(value, Address) else value)
                for kind, value in zip(source.signature.values(), arguments, strict=True)
                if kind != "constexpr"
            ]
            self._run_program(program, metadata, (x, y, z), arguments, path)

        return launch_kernel

    def _run_program(self, program, metadata, grid, arguments, path):
        if grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
            raise Fault(f"the grid {grid} is too large")
        argument_bits = [_encode_argument(*argument) for argument in arguments] + [
            0,
            0,
        ]  # two scratch pointers
        start = program.values | dict(zip(program.parameters, argument_bits, strict=True))
        start |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", grid, strict=True)}
        tensors = [getattr(t, "base", t) for kind, t in arguments if kind[0] == "*"]
        regions = _list_regions(tensors, program.variables)
        arrays = (
            program.code,
            (c_uint64 * len(start))(*[-1 if v is None else v for v in start.values()]),
            (c_uint32 * len(start))(*[-(v is None) for v in start.values()]),
            (c_uint64 * len(regions))(*regions),
        )
        sizes = (
            len(start),
            len(regions) // 3,
            metadata.num_warps,
            metadata.shared,
            program.local_bytes,
        )
        self.last = launch = LaunchState(*map(ctypes.addressof, arrays), *sizes, grid)
        launch.name, launch.numel = metadata.name, max([1, *(t.numel() for t in tensors)])
        self.machine.run(ctypes.byref(launch))
        self.launches += 1
        if launch.message:
            raise Fault(
                f"{launch.message.decode()}\n  at {program.statements[launch.pc].text}\n"
                f"  in thread {launch.thread} of program {tuple(launch.program)} of {path}"
            )
        if self._counted is not None:
            self._counted.append(launch)
        if self.counters:
            print(launch)


def install_simulator(**modes):
    """Makes a `PtxSimulator` Triton's driver. Call it before any kernel is defined."""
    triton.knobs.runtime.interpret = False  # overrides TRITON_INTERPRET, even if that is set later
    simulator = PtxSimulator(**modes)
    triton.runtime.driver.set_active(simulator)

    from fused_softmax_kernels.gpu import launch

    launch.DEVICE_TYPES.add("cpu")
    launch.get_address = Address
    return simulator
