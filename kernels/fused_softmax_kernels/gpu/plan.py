"""The GPU launch plan: a pure function of the layout and the device's SM count.

`common/tiles.py` describes how a tile is distributed over threads and vectors.
"""

import math
from typing import NamedTuple

from ..layout import Layout
from ..signatures import CompileFlags, Kernel

WARP_SIZE = 32
VECTOR_BYTES = 16  # the widest access
SECTOR_BYTES = 32  # the unit of transfer between L2 and an SM
MIN_PEELED_CLASSES = 256  # in a narrower row, the peel would be most of the work
MAX_PACKED_CLASSES = 64

# For the kernels that search for a threshold. A wider row is divided into groups of classes.
MAX_UNGROUPED_CLASSES = 4096
MAX_UNGROUPED_LARGE_K_CLASSES = 1024
MIN_GROUP_SIZE = 64
MAX_GROUP_COUNT = 2048
MIN_CANDIDATE_CAPACITY, MAX_CANDIDATE_CAPACITY = 2048, 4096
GROUPED_THREAD_COUNT, GROUPED_ELEMENTS_PER_THREAD = 256, 16


class Tuning(NamedTuple):
    """The plan's free parameters. `bench/scripts/tuning_sweep.py` times the alternatives."""

    min_specialized_numel: int = 1 << 25  # smaller inputs share kernels padded to powers of two
    base_elements_per_thread: int = 32  # of a float32 or 16-bit row, without options
    min_elements_per_thread: int = 16  # a thread takes several narrow rows to reach this
    num_warps: int = 4  # unless one row needs more
    max_elements_per_program: int = 32768  # in registers
    two_pass_num_warps: int = 32  # one program per SM, so that few rows compete for L2
    programs_per_sm: int = 2  # rows are split until the grid has this many
    num_ctas: int = 1  # the largest cluster that may hold one row; above 1, requires Triton 3.9


class Tiling(NamedTuple):
    """The distribution of a tile over a program's threads."""

    threads_per_row: int
    vectors_per_thread: int  # in one row and one block
    num_warps: int
    classes_per_vector: int = 1
    rows_per_vector: int = 1
    rows_per_thread: int = 1  # counted in vectors, if a vector holds rows
    fits_in_registers: bool = True
    has_peel: bool = False
    packed: bool = False
    num_ctas: int = 1
    # If not 0, a program has one row, and `threads_per_row` threads share each of its groups.
    group_size: int = 0

    @property
    def rows_per_program(self) -> int:
        if self.group_size:
            return 1
        thread_groups = max(WARP_SIZE * self.num_warps // self.threads_per_row, 1)
        return thread_groups * self.rows_per_thread * self.rows_per_vector

    @property
    def block_size(self) -> int:
        thread_count = WARP_SIZE * self.num_warps if self.group_size else self.threads_per_row
        return self.vectors_per_thread * thread_count * self.classes_per_vector


class KernelConfig(NamedTuple):
    """The constants that a kernel is compiled for."""

    rows_per_program: int
    block_size: int  # classes per tile
    threads_per_row: int
    thread_axis: int
    vectors_per_thread: int
    padded_vector_count: int  # the next power of two, as Triton's shapes require
    in_bounds_vector_count: int  # a thread's leading vectors that need no bounds check
    classes_per_vector: int
    rows_per_vector: int
    has_peel: bool  # rows have unaligned classes before and after their body
    fits_in_registers: bool  # one block covers the body
    is_split_stage: bool  # the first launch of a split row: each program stores a partial result
    is_combine_stage: bool  # the second launch, which reduces the partial results
    skips_ignored_rows: bool  # ignored rows are not loaded
    exact_sum_exp_m1: bool  # a small `sum_exp_m1` must keep its relative accuracy
    propagate_nan: bool  # `max_logit` must be NaN if any logit is
    use_float64: bool
    use_int64_indices: bool
    log: bool
    capped: bool
    teacher_capped: bool
    use_mixture: bool
    includes_soft_loss: bool
    includes_z_loss: bool
    has_top_k: bool
    has_top_p: bool
    has_min_p: bool
    has_partial_vector: bool = False  # the row ends inside a vector, and there is no peel
    # The others are 0 unless rows are divided into groups. See `select/groups.py`.
    group_size: int = 0
    padded_group_count: int = 0
    max_candidates: int = 0
    workspace_size: int = 0  # elements per row


class LaunchPlan(NamedTuple):
    config: KernelConfig
    tiling: Tiling
    tile_count: int
    split_count: int  # programs per row
    aligned: frozenset[str]  # the operands that are accessed one vector at a time
    packed: frozenset[str]  # the operands that are accessed one tile at a time


class _Problem(NamedTuple):
    kernel: Kernel
    layout: Layout
    tuning: Tuning
    itemsize: int  # of the widest elementwise operand
    registers_per_element: int  # an estimate
    shape_specialized: bool  # the block follows the row's width, rather than a power of two

    @property
    def class_count(self) -> int:
        return self.layout.classes.size

    @property
    def elements_per_thread(self) -> int:
        return max(self.tuning.base_elements_per_thread // self.registers_per_element, 4)

    @property
    def loop_num_warps(self) -> int:
        """For a row that does not fit in registers."""
        if self.kernel.is_two_pass:
            # Half as many threads may each use twice as many registers.
            needs_more_registers = self.layout.use_float64 or self.layout.has_field("teacher")
            return self.tuning.two_pass_num_warps >> needs_more_registers
        return self.tuning.num_warps

    def count_vectors(self, class_count: int, classes_per_step: int) -> int:
        """Returns the `vectors_per_thread` with which one block covers `class_count`."""
        count = class_count / classes_per_step
        return math.ceil(count) if self.shape_specialized else _round_up_to_power_of_two(count)

    def count_loop_vectors(self, class_count: int, classes_per_step: int, max_count: int) -> int:
        """Returns the `vectors_per_thread` over `max_count / 2` that pads the last block least."""
        if not self.shape_specialized or (
            self.kernel.is_two_pass and self.layout.has_field("teacher")
        ):
            return max_count  # with some other counts, Triton 3.6's divergence kernels spill
        counts = range(max_count, max_count // 2, -1)
        return min(counts, key=lambda count: -math.ceil(class_count / classes_per_step) % count)

    def count_rows_per_thread(self, elements_per_row: int) -> int:
        min_elements = self.tuning.min_elements_per_thread // self.registers_per_element
        return max(min_elements // _round_up_to_power_of_two(elements_per_row), 1)


def _round_up_to_power_of_two(value: float) -> int:
    return 1 << max(math.ceil(value) - 1, 0).bit_length()


def _estimate_registers_per_element(kernel: Kernel, layout: Layout, flags: CompileFlags) -> int:
    fields = "grad", "soft", "mask", "bias", "entropy", "argmax", "teacher"
    count = 1 + sum(map(layout.has_field, fields))
    count += flags.capped and kernel.writes_elements
    count += layout.has_field("target_prob_sum") and (
        layout.has_field("weight") or kernel.is_two_pass
    )
    count += flags.use_mixture and kernel.is_two_pass
    return min(_round_up_to_power_of_two(count), 4) * (1 + layout.use_float64)


def _get_row_strides(layout: Layout, name: str) -> list[int]:
    return [axis.strides[name] for axis in (layout.inner, *layout.outer)]


def _is_contiguous(layout: Layout, name: str) -> bool:
    is_dense = layout.classes.strides[name] == 1
    return is_dense and _get_row_strides(layout, name) == [layout.classes.size]


def _tile_column_major(problem: _Problem) -> Tiling:
    """Adjacent threads load adjacent rows, and each row has few threads."""
    kernel, layout, class_count = problem.kernel, problem.layout, problem.class_count
    itemsize, elements = problem.itemsize, problem.elements_per_thread
    strides = (axis.strides[layout.primary_operand] for axis in (layout.classes, *layout.outer))
    vector_size = math.gcd(VECTOR_BYTES // itemsize, layout.inner.size, *strides)
    while vector_size > 1 and vector_size * itemsize > 4 and vector_size * class_count > elements:
        vector_size //= 2
    max_vectors = max(min(elements * 3 // 2 // vector_size, elements), 2)
    threads_per_row = _round_up_to_power_of_two(class_count / max_vectors)
    lane_count = min(WARP_SIZE, _round_up_to_power_of_two(layout.row_count / vector_size))
    max_threads = 512 if kernel.is_two_pass else 256
    min_bytes = SECTOR_BYTES if kernel.is_two_pass else 4 * SECTOR_BYTES  # contiguous, per warp
    while (
        threads_per_row * lane_count > max_threads
        and lane_count * vector_size * itemsize > min_bytes
    ):
        lane_count //= 2
    if threads_per_row * lane_count <= max_threads:
        vector_count = problem.count_vectors(class_count, threads_per_row)
        return Tiling(
            threads_per_row,
            vector_count,
            num_warps=max(threads_per_row * lane_count // WARP_SIZE, problem.tuning.num_warps),
            rows_per_vector=vector_size,
            rows_per_thread=problem.count_rows_per_thread(vector_count * vector_size),
        )
    threads_per_row = WARP_SIZE * problem.loop_num_warps // lane_count
    max_vectors = elements // max(vector_size, 2)
    if kernel.writes_elements and kernel.exponentiates:  # more would spill
        max_vectors //= 2
    return Tiling(
        threads_per_row,
        problem.count_loop_vectors(class_count, threads_per_row, max(max_vectors, 1)),
        problem.loop_num_warps,
        rows_per_vector=vector_size,
        fits_in_registers=False,
    )


def _tile_row_major(problem: _Problem) -> Tiling:
    """Adjacent threads load adjacent classes."""
    kernel, layout, tuning = problem.kernel, problem.layout, problem.tuning
    class_count, max_vector_size = problem.class_count, VECTOR_BYTES // problem.itemsize
    is_dense = layout.classes.strides[layout.primary_operand] == 1
    row_strides = _get_row_strides(layout, layout.primary_operand)
    vector_size = math.gcd(max_vector_size, class_count, *row_strides) if is_dense else 1
    has_peel = is_dense and vector_size < max_vector_size and class_count >= MIN_PEELED_CLASSES
    if has_peel:
        vector_size = max_vector_size
    elif not problem.shape_specialized and (
        vector_size < max_vector_size or class_count <= WARP_SIZE
    ):
        vector_size = 1
    if (
        problem.shape_specialized
        and vector_size < min(max_vector_size, class_count)
        and class_count <= (MAX_PACKED_CLASSES if kernel.writes_elements else MIN_PEELED_CLASSES)
        and all(_is_contiguous(layout, name) for name in layout.elementwise)
    ):
        return _tile_packed(problem)

    body_size = class_count // vector_size * vector_size
    elements = problem.elements_per_thread  # per thread
    elements = max(elements if vector_size == max_vector_size else elements // 2, vector_size)
    if problem.shape_specialized and not (kernel.writes_elements or kernel.is_two_pass):
        elements = elements * 3 // 2  # with more vectors, a smaller fraction is padding
    threads_per_row = _round_up_to_power_of_two(body_size / elements)
    vectors_per_row = _round_up_to_power_of_two(body_size / vector_size)
    if has_peel:  # one thread per class of the peel
        threads_per_row = max(threads_per_row, 2 * vector_size)
    if kernel.writes_elements:  # stores cover whole sectors
        vectors_per_sector = SECTOR_BYTES // (vector_size * problem.itemsize)
        threads_per_row = max(threads_per_row, min(vectors_per_sector, vectors_per_row))
    max_threads = WARP_SIZE * tuning.num_warps
    if kernel.is_two_pass:
        max_threads = min(tuning.max_elements_per_program // tuning.base_elements_per_thread, 1024)
        max_threads >>= layout.use_float64 + layout.has_field("teacher")  # more would spill
    if threads_per_row <= max_threads:
        vector_count = problem.count_vectors(body_size, threads_per_row * vector_size)
        return Tiling(
            threads_per_row,
            vector_count,
            num_warps=max(threads_per_row // WARP_SIZE, tuning.num_warps),
            classes_per_vector=vector_size,
            rows_per_thread=problem.count_rows_per_thread(vector_count * vector_size),
            has_peel=has_peel,
        )
    if kernel.is_two_pass and threads_per_row <= max_threads * tuning.num_ctas:
        # Triton would distribute the first axis over the cluster, so that axis has size 1.
        num_warps, num_ctas = max_threads // WARP_SIZE // 2, threads_per_row // max_threads
        return Tiling(
            vectors_per_row, 1, num_warps, vector_size, has_peel=has_peel, num_ctas=num_ctas
        )

    if (
        kernel.is_two_pass
        and vector_size == max_vector_size
        and problem.registers_per_element <= 2
        and not (layout.use_float64 or layout.has_field("teacher"))
    ):
        elements = max(elements, 4 * vector_size)  # over 32 registers, so one program per SM
    threads_per_row = WARP_SIZE * problem.loop_num_warps
    classes_per_step = threads_per_row * vector_size
    return Tiling(
        threads_per_row,
        problem.count_loop_vectors(body_size, classes_per_step, elements // vector_size),
        problem.loop_num_warps,
        classes_per_vector=vector_size,
        fits_in_registers=False,
        has_peel=has_peel,
    )


def _tile_packed(problem: _Problem) -> Tiling:
    """For narrow, contiguous rows that are not aligned: the tile is loaded as one range."""
    class_count = problem.class_count
    threads_per_row = _round_up_to_power_of_two(class_count / problem.elements_per_thread / 2)
    vector_count = problem.count_vectors(class_count, threads_per_row)
    return Tiling(
        threads_per_row,
        vector_count,
        problem.tuning.num_warps,
        rows_per_thread=problem.count_rows_per_thread(vector_count),
        packed=True,
    )


def _tile_selection(problem: _Problem, is_column_major: bool, has_large_k: bool) -> Tiling:
    """Ignores the row count and the alignment, so that neither changes the order of a sum."""
    class_count, vector_size = problem.class_count, VECTOR_BYTES // problem.itemsize
    if class_count > (MAX_UNGROUPED_LARGE_K_CLASSES if has_large_k else MAX_UNGROUPED_CLASSES):
        group_size = max(_round_up_to_power_of_two(class_count / MAX_GROUP_COUNT), MIN_GROUP_SIZE)
        return Tiling(
            threads_per_row=group_size // GROUPED_ELEMENTS_PER_THREAD,
            vectors_per_thread=GROUPED_ELEMENTS_PER_THREAD // vector_size,
            num_warps=GROUPED_THREAD_COUNT // WARP_SIZE,
            classes_per_vector=vector_size,
            fits_in_registers=False,
            group_size=group_size,
        )
    threads_per_row = min(_round_up_to_power_of_two(class_count / 8), 256)
    elements = _round_up_to_power_of_two(class_count / threads_per_row)  # per thread
    vector_size = 1 if is_column_major else min(vector_size, elements)
    num_warps = max(threads_per_row // WARP_SIZE, problem.tuning.num_warps)
    return Tiling(threads_per_row, elements // vector_size, num_warps, vector_size)


def _add_groups(config: KernelConfig, class_count: int, group_size: int) -> KernelConfig:
    group_count = max(_round_up_to_power_of_two(class_count / group_size), GROUPED_THREAD_COUNT)
    capacity = _round_up_to_power_of_two(class_count / 8)
    capacity = min(max(capacity, MIN_CANDIDATE_CAPACITY), MAX_CANDIDATE_CAPACITY)
    return config._replace(
        thread_axis=2,
        group_size=group_size,
        padded_group_count=group_count,
        max_candidates=capacity,
        workspace_size=3 * group_count + capacity,
    )


def _split_rows(problem: _Problem, tiling: Tiling, sm_count: int) -> tuple[Tiling, int]:
    """Returns `(tiling, split_count)`, for a grid of about `programs_per_sm * sm_count`."""
    kernel, layout = problem.kernel, problem.layout
    min_program_count = problem.tuning.programs_per_sm * sm_count
    tile_count = math.ceil(layout.row_count / tiling.rows_per_program)
    # No stage combines the temperature's gradient, or starts from a shard's normalizers.
    needs_whole_row = {"out.temperature", "normalizers.max_logit"} & layout.dtypes.keys()
    if needs_whole_row or not kernel.may_split_rows:
        return tiling, 1
    if not kernel.reduces:  # the programs are independent, so any count is valid
        block_count = math.ceil(problem.class_count / tiling.block_size)
        split_count = max(block_count // 4, min_program_count // tile_count, 1)
        return tiling, min(split_count, block_count, 65535)
    if 2 * tile_count > min_program_count:
        return tiling, 1
    if not layout.is_column_major:  # smaller programs allow more of them
        num_warps = 2 * problem.tuning.num_warps
        tiling = tiling._replace(
            threads_per_row=WARP_SIZE * num_warps,
            vectors_per_thread=min(tiling.vectors_per_thread, 2),
            num_warps=num_warps,
        )
    # In the combine stage, each thread of a row loads the partial result of one program.
    max_count = min(tiling.threads_per_row, math.ceil(problem.class_count / tiling.block_size))
    return tiling, min(max_count, math.ceil(min_program_count / tile_count))


def _is_aligned(layout: Layout, tiling: Tiling, name: str) -> bool:
    """Whether this operand's vectors are contiguous, and start at multiples of their size."""
    row_strides, class_stride = _get_row_strides(layout, name), layout.classes.strides[name]
    if tiling.rows_per_vector > 1:
        inner_stride, *outer_strides = row_strides
        is_divisible = math.gcd(class_stride, *outer_strides) % tiling.rows_per_vector == 0
        return inner_stride == 1 and class_stride > 1 and is_divisible
    if tiling.has_peel:  # a body starts where the primary operand is aligned
        primary_strides = _get_row_strides(layout, layout.primary_operand)
        row_strides = [a - b for a, b in zip(row_strides, primary_strides, strict=True)]
    elif layout.classes.size % tiling.classes_per_vector:
        return False
    is_divisible = math.gcd(*row_strides) % tiling.classes_per_vector == 0
    return tiling.classes_per_vector > 1 and class_stride == 1 and is_divisible


def make_launch_plan(
    kernel: Kernel, layout: Layout, flags: CompileFlags, sm_count: int, tuning: Tuning
) -> LaunchPlan:
    class_count = layout.classes.size
    is_large = layout.row_count * class_count >= tuning.min_specialized_numel
    problem = _Problem(
        kernel,
        layout,
        tuning,
        itemsize=max(layout.dtypes[name].itemsize for name in layout.elementwise),
        registers_per_element=_estimate_registers_per_element(kernel, layout, flags),
        shape_specialized=is_large and not kernel.selects,
    )
    is_column_major = layout.is_column_major and not kernel.applies_filters
    if kernel.selects:
        tiling = _tile_selection(problem, is_column_major, flags.has_large_k)
        split_count = math.ceil(class_count / tiling.block_size)
    else:
        tile_rows = _tile_column_major if is_column_major else _tile_row_major
        tiling, split_count = tile_rows(problem), 1
        if not tiling.fits_in_registers:
            tiling, split_count = _split_rows(problem, tiling, sm_count)

    in_bounds_vector_count = 0
    if tiling.fits_in_registers and problem.shape_specialized:
        min_body_vectors = class_count // tiling.classes_per_vector - tiling.has_peel
        in_bounds_vector_count = min_body_vectors // tiling.threads_per_row
    config = KernelConfig(
        rows_per_program=tiling.rows_per_program,
        block_size=tiling.block_size,
        threads_per_row=tiling.threads_per_row,
        thread_axis=1 if is_column_major else 2,
        vectors_per_thread=tiling.vectors_per_thread,
        padded_vector_count=_round_up_to_power_of_two(tiling.vectors_per_thread),
        in_bounds_vector_count=in_bounds_vector_count,
        classes_per_vector=tiling.classes_per_vector,
        rows_per_vector=tiling.rows_per_vector,
        has_peel=tiling.has_peel,
        fits_in_registers=tiling.fits_in_registers,
        is_split_stage=False,
        is_combine_stage=False,
        skips_ignored_rows=not tiling.fits_in_registers and tiling.rows_per_vector == 1,
        exact_sum_exp_m1=kernel.exact_sum_exp_m1,
        propagate_nan=layout.has_field("lse") or layout.has_field("argmax"),
        use_float64=layout.use_float64,
        use_int64_indices=max(class_count, layout.row_count) >= 2**30,
        log=flags.log,
        capped=flags.capped,
        teacher_capped=flags.teacher_capped,
        use_mixture=flags.use_mixture,
        includes_soft_loss=flags.includes_soft_loss,
        includes_z_loss=flags.includes_z_loss,
        has_top_k=flags.has_top_k,
        has_top_p=flags.has_top_p,
        has_min_p=flags.has_min_p,
        has_partial_vector=not tiling.has_peel and class_count % tiling.classes_per_vector != 0,
    )
    if tiling.group_size:
        config = _add_groups(config, class_count, tiling.group_size)
    tile_count = math.ceil(layout.row_count / tiling.rows_per_program)
    aligned = frozenset(name for name in layout.dtypes if _is_aligned(layout, tiling, name))
    packed = frozenset(layout.elementwise if tiling.packed else ())
    return LaunchPlan(config, tiling, tile_count, split_count, aligned, packed)
