"""The CPU launch plan: the kernel function, its tile shape, and the layout of its job record."""

import functools
import math
from itertools import repeat
from typing import Any, NamedTuple

import torch

from ..layout import Axis, Layout, Operands
from ..signatures import CompileFlags, Kernel, Scalars

CACHE_LINE_BYTES = 64
MAX_ROW_BUFFER_BYTES = 1 << 20  # a tile is buffered between passes if it about fits in L2
SCRATCH_BYTES = MAX_ROW_BUFFER_BYTES + (1 << 16)  # per thread: plus padding, ranks or prefix sums
STEP_MAXIMA_OFFSET = MAX_ROW_BUFFER_BYTES // 2  # in scratch memory, after the list of steps
MAX_PREFETCH_BYTES = 1 << 15  # the next tile is prefetched if a tile fits in L1
MAX_PIPELINE_BYTES = 1 << 24  # a larger input of long rows is memory-bound, and slower pipelined
MIN_NONTEMPORAL_BYTES = 1 << 25  # an output of this size would not stay in cache
MIN_ELEMENTS_PER_THREAD = 1 << 13  # amortizes waking the threads
MIN_COPY_ELEMENTS = 1 << 15  # amortizes a second launch
MIN_SPLIT_ELEMENTS = 1 << 15  # per tile; amortizes the barriers of splitting it across threads
_MAX_DISTINCT_STRIDE = 5  # exceeds the class count of any row that one step covers

# The job record starts with these fields, which are the same for all calls.
HEADER_FIELDS = ("fault", "omp_get_thread_num", "omp_get_num_threads", "omp_barrier")
PIPELINED_SOFTMAX = "softmax_forward_pipelined"


class Access(NamedTuple):
    """How an operand is accessed. A stride is 0, 1, or None if it is known only at run time."""

    name: str
    dtype: torch.dtype
    row_stride: int | None
    class_stride: int | None
    is_packed: bool  # a tile is contiguous in memory


class KernelConfig(NamedTuple):
    """The compile-time parameters of a kernel."""

    kernel: Kernel
    function_name: str  # a key of `launch.FUNCTIONS`
    flags: CompileFlags
    operands: tuple[Access, ...]
    tile_shape: tuple[int, int]  # rows, classes
    outer_axis_count: int
    is_single_step: bool  # one step covers a row
    use_float64: bool
    use_float64_sums: bool  # a row has so many steps that float32 sums would lose accuracy
    use_int64_indices: bool
    use_prefetch: bool
    nontemporal_output: str  # the operand whose stores bypass the cache, or ""
    reads_output: bool  # the output is the input, or the row buffer (which saves space in L2)
    has_step_maxima: bool  # a threshold search stores the maximum of each step
    has_row_buffer: bool = False  # exponentials are saved between passes, not recomputed
    buffers_logits: bool = False  # so are the logits, if they are slow to load

    @property
    def is_buffer_in_output(self) -> bool:
        return self.reads_output and self.kernel.is_plain_softmax

    @property
    def needs_scratch(self) -> bool:
        """For a threshold search, or a row buffer that is neither on the stack nor the output."""
        is_buffer_elsewhere = self.is_single_step or self.is_buffer_in_output
        return self.kernel.selects or (self.has_row_buffer and not is_buffer_elsewhere)

    @property
    def reduction_buffer_bytes(self) -> int:
        """Per thread: two slots of one value per row, on separate cache lines."""
        return 2 * max(CACHE_LINE_BYTES, 8 * self.tile_shape[0])

    def list_job_fields(self) -> list[str]:
        """Each field has 8 bytes. The threads' reduction buffers follow the last one."""
        names, axes = [access.name for access in self.operands], range(self.outer_axis_count)
        return [
            *HEADER_FIELDS,
            *("is_split", "outer_size", "inner_size", "class_count"),
            *(f"size{axis}" for axis in axes),
            *(f"{name}.{axis}" for axis in (*axes, "row", "class") for name in names),
            "scratch",
            *Scalars._fields,
            *names,
        ]


class LaunchPlan(NamedTuple):
    config: KernelConfig
    geometry: list[int]  # the job record's fields from "is_split" to the last stride


class _Problem(NamedTuple):
    """The cache key of a config. Sizes are bucketed, so that most new shapes hit the cache."""

    kernel: Kernel
    operands: Operands
    flags: CompileFlags
    register_bytes: int
    outer_axis_count: int
    in_place: bool
    is_column_major: bool  # of the output if it has a value per element, and else of the input
    row_count: int
    inner_size: int
    class_count: int
    row_strides: tuple[int, ...]  # by operand, clamped to `_MAX_DISTINCT_STRIDE`
    class_strides: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return 8 if self.operands.use_float64 else 4

    @property
    def lanes_per_register(self) -> int:
        return self.register_bytes // self.itemsize

    def get_strides(self, name: str) -> tuple[int, int]:
        index = list(self.operands.roles).index(name)
        return self.row_strides[index], self.class_strides[index]


def _bucket_size(size: int) -> int:
    """Returns the top three bits of `size`, plus 1 if any lower bit is set.

    The result compares with any threshold of up to three significant bits as `size` does.
    """
    low_bits = size & ((1 << size.bit_length() >> 3 or 1) - 1)
    return size - low_bits + (low_bits > 0)


def _round_down_to_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def _needs_transpose(problem: _Problem) -> bool:
    """Whether one operand is row-major and another is column-major."""
    strides = [problem.get_strides(name) for name in problem.operands.elementwise]
    return any(r > 1 == c for r, c in strides) and any(c > 1 == r for r, c in strides)


def _can_pipeline(problem: _Problem) -> bool:
    """The pipeline is faster only if loads and stores are contiguous and need little arithmetic."""
    dtypes = problem.operands.dtypes
    return (
        problem.kernel.is_plain_softmax
        and problem.get_strides("logits.x")[1] == problem.get_strides("out.y")[1] == 1
        and dtypes["out.y"].itemsize == problem.itemsize
        and not (problem.flags.capped or "logits.bias" in dtypes)
    )


def _select_tile_shape(problem: _Problem) -> tuple[int, int]:
    """Returns the row count and class count of a tile.

    Four registers per step hide the latency of exp. At a boundary a tile is shifted back to overlap
    its predecessor, so it must fit inside the tensor, and the overlap is redundant work.
    """
    kernel, class_count, lanes = problem.kernel, problem.class_count, problem.lanes_per_register
    # In place, overlapping tiles would read overwritten rows. With several rows per tile, top-k
    # takes one pass per result.
    max_height = 1 if problem.in_place or problem.flags.has_large_k else problem.inner_size
    fits_step_list = not kernel.selects or 4 * class_count <= MAX_ROW_BUFFER_BYTES  # at width 1
    needs_transpose = not kernel.selects and _needs_transpose(problem)
    if max_height >= 4 and fits_step_list and (problem.is_column_major or needs_transpose):
        if max_height < lanes or (needs_transpose and class_count >= 4):  # transposed in registers
            height = _round_down_to_power_of_two(min(max_height, lanes))
            max_width = min(class_count, max(4 * lanes // height, lanes // 2))
            return height, _round_down_to_power_of_two(max_width)
        return _select_column_major_height(kernel, max_height, lanes), 1

    # In forward, many rows per tile hide the latency of two reductions. Backward needs wide loads.
    is_forward = kernel.reduces and kernel.exponentiates
    if class_count <= 4:
        height, width = lanes, class_count
    elif class_count >= (8 if _can_pipeline(problem) else 32) * lanes:
        height, width = 1, 4 * lanes
    elif not is_forward and class_count >= (4 if kernel.exponentiates else 2) * lanes:
        height, width = 1, 2 * lanes  # sequential access suits the hardware prefetcher
    elif class_count < 3 * lanes and (is_forward or class_count % lanes):
        width = 4 if class_count < 16 else 8
        height = lanes if is_forward else 4 * lanes // width
    elif max_height >= 4 or class_count < 4 * lanes:
        height, width = 4, lanes
    else:
        height, width = 1, 4 * lanes
    return next(h for h in (height, min(height, 4), 1) if h <= max_height), width


def _select_column_major_height(kernel: Kernel, max_height: int, lanes: int) -> int:
    """A taller tile makes longer contiguous accesses, until its accumulators spill."""
    register_count = 4
    if kernel.reduces and kernel.writes_elements:
        register_count = 8 if kernel.exponentiates else 16
    if max_height >= 8 * register_count * lanes:
        return register_count * lanes
    cost_per_row = {4 * lanes: 1.0, lanes: 1.5}
    heights = (h for h in cost_per_row if h <= max_height)
    return min(heights, key=lambda h: math.ceil(max_height / h) * h * cost_per_row[h])


def _select_nontemporal_output(problem: _Problem, height: int, width: int) -> str:
    """Returns the output's name if it is large and nearly all its stores fill whole cache lines."""
    name, class_count = problem.operands.elementwise[-1], problem.class_count
    itemsize = problem.operands.dtypes[name].itemsize
    row_stride, class_stride = problem.get_strides(name)
    is_large = problem.row_count * class_count * itemsize >= MIN_NONTEMPORAL_BYTES
    per_row_sums = "out.temperature", "out.divergence"
    sums_while_storing = any(map(problem.operands.dtypes.get, per_row_sums))  # see `align_steps`
    if sums_while_storing or problem.in_place or not (problem.kernel.writes_elements and is_large):
        return ""
    if height == 1:  # an unaligned row shares cache lines with adjacent rows, so it must be long
        run_length = width * (class_stride == 1 and (class_count >= 4096 or class_count % 32 == 0))
    else:
        run_length = height * (width == row_stride == 1)
    return name if run_length and run_length * itemsize % CACHE_LINE_BYTES == 0 else ""


def _configure_softmax(config: KernelConfig, problem: _Problem) -> KernelConfig:
    """Selects the function of softmax's forward, and where it buffers its exponentials."""
    (height, width), dtypes = config.tile_shape, problem.operands.dtypes
    tile_bytes = height * problem.class_count * problem.itemsize
    exceeds_scratch = tile_bytes > MAX_ROW_BUFFER_BYTES
    fits_output = (
        height == problem.get_strides("out.y")[1] == 1  # taller tiles can overlap each other
        and tile_bytes <= 4 * MAX_ROW_BUFFER_BYTES
        and dtypes["out.y"].itemsize == problem.itemsize
    )
    if fits_output and exceeds_scratch:  # as the row buffer, the output must stay in cache
        config = config._replace(nontemporal_output="", use_prefetch=False)
    fits_output = fits_output and not config.nontemporal_output
    if fits_output and width == 4 * problem.lanes_per_register and _can_pipeline(problem):
        is_short = problem.class_count < 32 * problem.lanes_per_register
        if is_short or 4 <= problem.row_count <= MAX_PIPELINE_BYTES // tile_bytes:
            return config._replace(
                function_name=PIPELINED_SOFTMAX,
                has_row_buffer=True,
                reads_output=exceeds_scratch,
                use_prefetch=False,
            )
    if fits_output and tile_bytes > MAX_PREFETCH_BYTES:
        return config._replace(has_row_buffer=True, reads_output=True)
    if exceeds_scratch:
        return config
    has_wide_loads = problem.get_strides("logits.x")[width > 1] == 1 and not 1 < width < 16
    has_options = problem.flags.capped or "logits.mask" in dtypes or "logits.bias" in dtypes
    # A skewed row's buffer is indexed by class, so an overlapping step would read exponentials.
    is_skewed = bool(config.nontemporal_output) and height == 1
    buffers_logits = (has_options or not has_wide_loads) and not is_skewed
    return config._replace(has_row_buffer=True, buffers_logits=buffers_logits)


@functools.lru_cache(maxsize=4096)
def _make_config(*fields: Any) -> KernelConfig:
    """Takes the fields of a `_Problem`: constructing one costs as much as the cache lookup."""
    problem = _Problem(*fields)
    kernel, class_count = problem.kernel, problem.class_count
    height, width = _select_tile_shape(problem)
    is_single_step = width == class_count <= 4
    tile_bytes = height * class_count * problem.itemsize
    fits_l1 = tile_bytes <= MAX_PREFETCH_BYTES
    needs_step_maxima = "filters" in kernel.records or problem.flags.has_large_k
    fits_step_maxima = class_count * problem.itemsize <= width * STEP_MAXIMA_OFFSET
    nontemporal_output = _select_nontemporal_output(problem, height, width)
    stores_fill_cache = kernel.writes_elements and not (nontemporal_output or problem.in_place)

    def make_access(name: str, dtype: torch.dtype) -> Access:
        row_stride, class_stride = problem.get_strides(name)
        strides = row_stride if height > 1 else 0, class_stride
        static_row, static_class = (stride if stride < 2 else None for stride in strides)
        is_packed = is_single_step and strides == (width, 1)
        return Access(name, dtype, static_row, static_class, is_packed)

    config = KernelConfig(
        kernel,
        function_name=kernel.name,
        # A disabled filter costs one branch per tile, which is not worth another compilation.
        flags=problem.flags._replace(has_top_k=False, has_top_p=False, has_min_p=False),
        operands=tuple(make_access(*item) for item in problem.operands.dtypes.items()),
        tile_shape=(height, width),
        outer_axis_count=problem.outer_axis_count,
        is_single_step=is_single_step,
        use_float64=problem.operands.use_float64,
        use_float64_sums=class_count > (4096 * width if width > 1 else 1024),
        use_int64_indices=class_count >= 2**30,
        # Prefetching a large tile would evict the current one, if stores also fill the cache.
        use_prefetch=fits_l1 or not stores_fill_cache,
        nontemporal_output=nontemporal_output,
        reads_output=problem.in_place,
        has_step_maxima=needs_step_maxima and height == 1 and fits_step_maxima,
    )
    if kernel.is_plain_softmax:
        return _configure_softmax(config, problem)
    buffer_bytes = kernel.reused_exp_count * tile_bytes
    return config._replace(has_row_buffer=0 < buffer_bytes <= MAX_ROW_BUFFER_BYTES)


def _select_inner_axis(layout: Layout, priority_operand: str) -> Layout:
    """A tile's rows lie along `inner`, so that axis should be long and contiguous in the output."""
    axes, class_strides = (layout.inner, *layout.outer), layout.classes.strides
    strided = [name for name in reversed(layout.elementwise) if class_strides[name] > 1]
    contiguous = [a for name in strided for a in axes if a.strides[name] == 1 and a.size >= 4]
    inner = contiguous[0] if contiguous else layout.inner
    if inner.size < 4:  # too short to fill a tile
        inner = min(axes, key=lambda axis: (-min(axis.size, 16), axis.strides[priority_operand]))
    if inner is layout.inner:
        return layout
    # The input's smallest stride goes last, so that successive outer indices reuse cache lines.
    outer = *(axis for axis in layout.outer if axis is not inner), layout.inner
    return layout._replace(outer=outer, inner=inner)


def should_copy_input(kernel: Kernel, layout: Layout) -> bool:
    """Whether the logits' unit stride is on neither axis of a tile.

    Each logit would then be a scalar load, which is slower than a contiguous copy.
    """
    if not kernel.is_plain_softmax or not layout.outer or layout.inner.size < 4:
        return False
    if layout.row_count * layout.classes.size < MIN_COPY_ELEMENTS or not layout.is_column_major:
        return False
    return _select_inner_axis(layout, "out.y").inner.strides["logits.x"] > 1


def make_launch_plan(
    kernel: Kernel, layout: Layout, flags: CompileFlags, register_bytes: int
) -> LaunchPlan:
    # Strided stores cost more than strided loads, so the output's strides have priority.
    priority_operand = layout.elementwise[-1 if kernel.writes_elements else 0]
    if layout.outer:
        layout = _select_inner_axis(layout, priority_operand)
    outer, inner, classes, row_count, operands, in_place = layout
    # Padded to two outer axes, nearly all layouts share one compiled kernel.
    outer = (Axis(1, classes.strides),) * (2 - len(outer)) + outer
    config = _make_config(
        kernel,
        operands,
        flags,
        register_bytes,
        len(outer),
        in_place,
        0 < inner.strides[priority_operand] < classes.strides[priority_operand],
        _bucket_size(row_count),
        _bucket_size(inner.size),
        _bucket_size(classes.size),
        tuple(map(min, inner.strides.values(), repeat(_MAX_DISTINCT_STRIDE))),
        tuple(map(min, classes.strides.values(), repeat(_MAX_DISTINCT_STRIDE))),
    )
    may_split = config.tile_shape[0] * classes.size >= MIN_SPLIT_ELEMENTS
    geometry = [may_split, row_count // inner.size, inner.size, classes.size]
    geometry += [axis.size for axis in outer]
    for axis in *outer, inner, classes:
        geometry += axis.strides.values()
    return LaunchPlan(config, geometry)
