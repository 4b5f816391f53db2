"""Compiles a kernel from its argument types, and launches it on a flat tuple of numbers.

Triton's JIT would look the compiled code up at every call, and its launcher would traverse the
nested records and query the driver for each tensor.
"""

import contextvars
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..compile_lock import defer_interrupts
from ..signatures import Kernel, Scalars
from .common.tiles import Operand, Sizes, Strides
from .disk_cache import check_cubin, remove_damaged_entries
from .plan import KernelConfig

type Grid = tuple[int, int, int]
type Launcher = Callable[[tuple[Any, ...]], None]

# Triton specializes on an integer that is 1, a multiple of 16, or under 32 bits. The plan says what
# a kernel may assume, so the compiler is shown a value that is none of those.
_UNSPECIALIZED_INTEGER = 2**40 + 1


class OperandType(NamedTuple):
    name: str
    dtype: torch.dtype
    has_row_strides: bool  # False where all rows share one value
    class_stride: int | None  # 0 or 1; None where it is passed at run time
    aligned: bool
    packed: bool


class Signature(NamedTuple):
    """The types of a launch's values. `nest_arguments` defines their order."""

    kernel: Kernel
    operands: tuple[OperandType, ...]
    scratch: tuple[tuple[str, torch.dtype], ...]  # by parameter name
    row_axis_count: int

    @property
    def pointer_dtypes(self) -> list[torch.dtype]:
        return [operand.dtype for operand in self.operands] + [dtype for _, dtype in self.scratch]


class Stage(NamedTuple):
    """One Triton launch."""

    function: Any
    config: KernelConfig
    num_warps: int
    num_ctas: int = 1
    has_assertions: bool = False
    enable_fp_fusion: bool = True
    maxnreg: int | None = None


class CompiledStage(NamedTuple):
    kernel: Any  # Triton's `CompiledKernel`, loaded, whose launcher takes flat arguments
    indices: tuple[int, ...]  # of those arguments in the flat values


def nest_arguments(stage: Stage, signature: Signature, flat_values: Iterator[Any]) -> list[Any]:
    """Returns the arguments of `stage.function`.

    `flat_values` has the pointers of the operands and of the workspaces, the `Scalars`, each
    operand's strides (by row axis from the innermost, then by class), the `Sizes` and the count of
    tiles.
    """

    def take_values(count: int) -> tuple[Any, ...]:
        return tuple(itertools.islice(flat_values, count))

    pointers = take_values(len(signature.operands))
    arguments = {name: next(flat_values) for name, _ in signature.scratch}
    arguments |= {name: next(flat_values) for name in Scalars._fields}
    operands = {}
    for operand, pointer in zip(signature.operands, pointers, strict=True):
        row_strides, class_stride = take_values(signature.row_axis_count), next(flat_values)
        strides = Strides(
            row_strides if operand.has_row_strides else (),
            class_stride if operand.class_stride is None else tl.constexpr(operand.class_stride),
            tl.constexpr(operand.aligned),
            tl.constexpr(operand.packed),
        )
        operands[operand.name] = Operand(pointer, strides)
    record: Any
    for name, record in signature.kernel.records.items():
        arguments[name] = record._make(operands.get(f"{name}.{field}") for field in record._fields)
    row_count, axis_sizes = next(flat_values), take_values(signature.row_axis_count - 1)
    class_count, split_count = take_values(2)
    arguments["sizes"] = Sizes(row_count, axis_sizes, class_count, split_count)
    arguments |= {"tile_count": next(flat_values), "CONFIG": stage.config}
    return [arguments.get(name) for name in stage.function.arg_names]


@dataclasses.dataclass
class _Pointer:
    """The attributes of a tensor that Triton specializes on."""

    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else 1


def _flatten_tuples(nested: Any) -> Iterator[Any]:
    for item in nested:
        yield from _flatten_tuples(item) if isinstance(item, tuple) else (item,)


def _compile_kernel(stage: Stage, arguments: Sequence[Any]) -> Any:
    # In an empty context, since under `triton.AsyncCompileMode` the result would be a future.
    compiled = contextvars.Context().run(
        stage.function.warmup,
        *arguments,
        grid=(1, 1, 1),
        num_warps=stage.num_warps,
        num_ctas=stage.num_ctas,
        maxnreg=stage.maxnreg,
        debug=stage.has_assertions,
        sanitize_overflow=False,
        enable_fp_fusion=stage.enable_fp_fusion,
    )
    check_cubin(compiled.kernel)
    return compiled


@functools.cache
@defer_interrupts()
def compile_stage(
    stage: Stage, signature: Signature, is_aligned: tuple[bool, ...], device: int
) -> CompiledStage:
    """`is_aligned` says which pointers are multiples of 16. `device` must be the current one."""
    pointers = map(_Pointer, signature.pointer_dtypes, is_aligned)
    examples = itertools.chain(pointers, Scalars(), itertools.repeat(_UNSPECIALIZED_INTEGER))
    arguments = nest_arguments(stage, signature, examples)
    try:
        compiled = _compile_kernel(stage, arguments)
    except ValueError:  # also what a truncated JSON file raises
        if not remove_damaged_entries(stage.function.__name__):
            raise
        stage.function.device_caches.clear()
        compiled = _compile_kernel(stage, arguments)
    # Triton builds its launcher from this signature, when the kernel is loaded below.
    types = [
        kind for kind in _flatten_tuples(compiled.src.signature.values()) if kind != "constexpr"
    ]
    compiled.src.signature = {f"value_{index}": kind for index, kind in enumerate(types)}
    indices = nest_arguments(stage, signature, itertools.count())
    indices = [index for index in indices if index is not stage.config]
    compiled.run  # noqa: B018 (this property loads the kernel)
    return CompiledStage(compiled, tuple(i for i in _flatten_tuples(indices) if type(i) is int))


def bind_stage(stage: CompiledStage, grid: Grid, constants: tuple[Any, ...]) -> Launcher:
    """Returns a function that launches `stage` on the current stream of the current device.

    It takes the leading flat values, and `constants` has the others.
    """
    kernel, driver, knobs = stage.kernel, triton.runtime.driver.active, triton.knobs.runtime
    run, get_stream, device = kernel.run, driver.get_current_stream, driver.get_current_device()
    select_arguments = operator.itemgetter(*stage.indices)
    # One C call selects all of the launcher's arguments, from the values, these and the stream.
    constants += (*grid, kernel.function, kernel.packed_metadata, None)
    x, y, z, function, metadata, none, stream = range(-7, 0)
    select_all = operator.itemgetter(
        x, y, z, stream, function, metadata, none, none, none, *stage.indices
    )

    def launch_kernel(values: tuple[Any, ...]) -> None:
        # A launch is described to profilers only while one has a hook. A hook is a chain of
        # functions, unless a profiler has replaced it with a function or None.
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            kernel[grid](*select_arguments(values + constants))
        else:
            run(*select_all(values + constants + (get_stream(device),)))

    return launch_kernel
