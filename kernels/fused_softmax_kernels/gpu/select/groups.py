"""The groups of a wide row: ranges of `group_size` adjacent classes.

The split stage stores each group's maximum key and `sum_exp_m1`. A later pass over the row loads
only its active groups, those whose maximum reaches a threshold. It processes a block of them at a
time, as `[vectors_per_thread, groups, threads, vector]`, so each group is reduced as a row is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...signatures import SoftmaxInputs
from .. import plan
from ..common.memory import load_elements, store_elements
from ..common.tiles import INF, Span, Tile, expand_to_axis, get_thread_in_row
from .rows import Rows, load_keys, make_vector_span, reduce_keys
from .search import compute_prefix_sums, get_indices

THREAD_COUNT = tl.constexpr(plan.GROUPED_THREAD_COUNT)


class Workspace(NamedTuple):
    """Pointers to one row's scratch memory, in the compute dtype. Indices are exact in it."""

    maxima: tl.tensor  # [padded_group_count]
    sums: tl.tensor  # [padded_group_count]: `sum_exp_m1`, relative to the group's maximum
    active_groups: tl.tensor  # [padded_group_count]
    candidates: tl.tensor  # [max_candidates]


@triton.jit
def get_workspace(pointer: tl.tensor, CONFIG: tl.constexpr) -> Workspace:
    size: tl.constexpr = CONFIG.padded_group_count
    pointer += tl.program_id(0).to(tl.int64) * CONFIG.workspace_size
    return Workspace(pointer, pointer + size, pointer + 2 * size, pointer + 3 * size)


@triton.jit
def count_groups(tile: Tile, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tile.class_count, CONFIG.group_size)


@triton.jit
def get_block_indices(block: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the indices of the groups, or of the list entries, in one block."""
    count: tl.constexpr = THREAD_COUNT // CONFIG.threads_per_row
    return block * count + expand_to_axis(tl.arange(0, count), 1)


@triton.jit
def count_blocks(group_count: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.cdiv(group_count, THREAD_COUNT // CONFIG.threads_per_row)


@triton.jit
def make_group_span(tile: Tile, groups: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr) -> Span:
    step = expand_to_axis(tl.arange(0, CONFIG.vectors_per_thread), 0)
    vector = step * CONFIG.threads_per_row + get_thread_in_row(CONFIG)
    index = groups * CONFIG.group_size + vector * CONFIG.classes_per_vector
    return make_vector_span(tile, index, mask, CONFIG)


@triton.jit
def make_scattered_span(index: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr) -> Span:
    """Returns a span of arbitrary classes, given as a tensor of any shape."""
    threads: tl.constexpr = CONFIG.threads_per_row
    shape: tl.constexpr = (1, index.numel // threads, threads, 1)
    return Span((), index.reshape(shape), mask.reshape(shape))


@triton.jit
def gather_keys(
    logits: SoftmaxInputs, rows: Rows, classes: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    span = make_scattered_span(classes, classes < rows.tile.class_count, CONFIG)
    return load_keys(logits, rows, span, CONFIG).reshape(classes.shape)


@triton.jit
def store_group_stats(
    logits: SoftmaxInputs, rows: Rows, workspace: Workspace, CONFIG: tl.constexpr
) -> None:
    """The split stage, in which each program loads one block of the row."""
    groups = get_block_indices(tl.program_id(1), CONFIG)
    span = make_group_span(rows.tile, groups, rows.tile.valid, CONFIG)
    maxima, sums = reduce_keys(load_keys(logits, rows, span, CONFIG), rows, span, CONFIG)
    is_writer = get_thread_in_row(CONFIG) == 0
    store_elements(workspace.maxima + groups, maxima, is_writer, CONFIG)
    store_elements(workspace.sums + groups, sums, is_writer, CONFIG)


@triton.jit
def _load_per_group(pointer: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """The load is flattened to fix its layout, as in `common/memory.py`."""
    pointers = (pointer + get_indices(mask)).reshape(mask.numel)
    return tl.load(pointers, mask.reshape(mask.numel), other).reshape(mask.shape)


@triton.jit
def load_group_maxima(workspace: Workspace, tile: Tile, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns `[groups_per_thread, THREAD_COUNT]`, padded with -inf."""
    like = tl.zeros((CONFIG.padded_group_count // THREAD_COUNT, THREAD_COUNT), tl.int32)
    return _load_per_group(workspace.maxima, get_indices(like) < count_groups(tile, CONFIG), -INF)


@triton.jit
def load_group_sums(workspace: Workspace, maxima: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Returns `sum_exp_m1`, or 0 for a group whose maximum is below the finite `threshold`."""
    return _load_per_group(workspace.sums, maxima >= threshold, 0)


@triton.jit
def append_selected(
    pointer: tl.tensor,
    values: tl.tensor,
    is_selected: tl.tensor,
    count: tl.tensor,
    capacity: tl.constexpr,
) -> tl.tensor:
    """Appends to a list of `count` entries, in thread order. Returns the new count.

    Entries beyond `capacity` are counted but not stored.
    """
    ends, selected_count = compute_prefix_sums(is_selected.to(tl.int32))
    offsets = (ends + (count - 1)).reshape(values.numel)
    mask = is_selected.reshape(values.numel) & (offsets < capacity)
    tl.store(pointer + offsets, values.reshape(values.numel), mask)
    return count + selected_count


@triton.jit
def list_active_groups(workspace: Workspace, maxima: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Stores the indices of the active groups in ascending order, and returns their count."""
    tl.debug_barrier()  # every thread has finished with the previous list
    groups, is_active = get_indices(maxima), maxima >= threshold
    active_count = append_selected(workspace.active_groups, groups, is_active, 0, maxima.numel)
    tl.debug_barrier()
    return active_count


@triton.jit
def load_active_groups(
    workspace: Workspace, block: tl.tensor, active_count: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns one block of the list, and a mask of the entries that exist."""
    entries = get_block_indices(block, CONFIG)
    mask = entries < active_count
    return load_elements(workspace.active_groups + entries, mask, 0, CONFIG).to(tl.int32), mask


@triton.jit
def restrict_group_sums(
    logits: SoftmaxInputs,
    rows: Rows,
    workspace: Workspace,
    maxima: tl.tensor,
    threshold: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Recomputes each active group's sum over only the keys at or above `threshold`."""
    active_count = list_active_groups(workspace, maxima, threshold)
    for block in range(0, count_blocks(active_count, CONFIG)):
        groups, mask = load_active_groups(workspace, block, active_count, CONFIG)
        span = make_group_span(rows.tile, groups, mask, CONFIG)
        keys = load_keys(logits, rows, span, CONFIG)
        _, sums = reduce_keys(tl.where(keys < threshold, -INF, keys), rows, span, CONFIG)
        is_writer = mask & (get_thread_in_row(CONFIG) == 0)
        store_elements(workspace.sums + groups, sums, is_writer, CONFIG)
    tl.debug_barrier()
