"""Runs a kernel on one layout: in one Triton launch, or several if rows are split."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from .. import signatures
from ..layout import Layout, make_layout
from ..signatures import CompileFlags, Kernel, Scalars
from . import loss_sum, row_stats, softmax
from .common.memory import PARTIAL_FIELD_COUNT
from .compiled_launcher import (
    Grid,
    Launcher,
    OperandType,
    Signature,
    Stage,
    bind_stage,
    compile_stage,
    nest_arguments,
)
from .divergence import kernels as divergence
from .loss_and_grads import loss_and_grads
from .plan import LaunchPlan, Tuning, make_launch_plan
from .select.filtered_softmax import filtered_softmax
from .select.sample import sample
from .select.topk import topk

KERNEL_FUNCTIONS: dict[Kernel, Any] = {
    signatures.SOFTMAX_FORWARD: softmax.softmax_forward,
    signatures.SOFTMAX_BACKWARD: softmax.softmax_backward,
    signatures.ROW_STATS_FORWARD: row_stats.row_stats_forward,
    signatures.ROW_STATS_BACKWARD: row_stats.row_stats_backward,
    signatures.LOSS_AND_GRADS: loss_and_grads,
    signatures.DIVERGENCE_AND_GRADS: divergence.divergence_and_grads,
    signatures.DIVERGENCE_FORWARD: divergence.divergence_forward,
    signatures.DIVERGENCE_BACKWARD: divergence.divergence_backward,
    signatures.TOPK: topk,
    signatures.SAMPLE: sample,
    signatures.FILTERED_SOFTMAX: filtered_softmax,
}
INTERPRETED = triton.knobs.runtime.interpret
DEVICE_TYPES = {"cuda", "cpu"} if INTERPRETED else {"cuda"}
TUNING = Tuning()
DEFAULT_SM_COUNT = 132  # an H100's, for tensors that are not on a GPU
MAX_REGISTERS_PER_THREAD = 255
get_address = Tensor.data_ptr


@functools.cache
def _get_sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _split_stage(kernel: Kernel, stage: Stage, grid: Grid) -> list[tuple[Stage, Grid]]:
    """Returns the launches that replace `stage` if each row's reduction spans several programs."""

    def configure_stage(base: Stage, **fields: Any) -> Stage:
        return base._replace(config=base.config._replace(**fields))

    combine_stage, row_grid = configure_stage(stage, is_combine_stage=True), (grid[0], 1, 1)
    if kernel.selects:
        # Only the combine stage depends on the filters, so the others are compiled once for all.
        unfiltered = configure_stage(stage, has_top_k=False, has_top_p=False, has_min_p=False)
        stages = [
            (configure_stage(unfiltered, is_split_stage=True), grid),
            # Without this limit, ptxas spills to fit a second program on the SM.
            (combine_stage._replace(maxnreg=MAX_REGISTERS_PER_THREAD), row_grid),
        ]
        return [*stages, (unfiltered, grid)] if kernel.writes_elements else stages
    stages = [(configure_stage(stage, is_split_stage=True), grid)]
    if kernel.is_two_pass and not kernel.writes_elements:  # the second pass also reduces
        stages.append((configure_stage(combine_stage, is_split_stage=True), grid))
    return [*stages, (combine_stage, grid if kernel.writes_elements else row_grid)]


def _list_stages(kernel: Kernel, layout: Layout, plan: LaunchPlan) -> list[tuple[Stage, Grid]]:
    checks_values = not layout.dtypes.keys().isdisjoint(kernel.checked_operands)
    grid = plan.tile_count, plan.split_count, 1
    stage = Stage(
        KERNEL_FUNCTIONS[kernel],
        plan.config,
        plan.tiling.num_warps,
        plan.tiling.num_ctas,
        has_assertions=checks_values and not INTERPRETED,
        enable_fp_fusion=not kernel.selects,
    )
    stages = [(stage, grid)]
    if kernel.reduces and (plan.split_count > 1 or plan.config.group_size):
        stages = _split_stage(kernel, stage, grid)
    if "out.weight_sum" in layout.dtypes and plan.tile_count > loss_sum.MAX_FUSED_TILES.value:
        stages.append((Stage(loss_sum.sum_losses, plan.config, num_warps=32), (1, 1, 1)))
    return stages


def _list_scratch(
    kernel: Kernel, layout: Layout, plan: LaunchPlan
) -> dict[str, tuple[int, torch.dtype]]:
    """Returns each workspace's size and dtype, by the kernel's parameter."""
    scratch, tile_count, config = {}, plan.tile_count, plan.config
    if config.workspace_size:
        dtype = torch.float64 if layout.use_float64 else torch.float32
        scratch["workspace"] = tile_count * config.workspace_size, dtype
    elif plan.split_count > 1 and kernel.reduces:  # float64 holds a class index too
        row_size = PARTIAL_FIELD_COUNT.value * config.threads_per_row
        scratch["partials"] = tile_count * config.rows_per_program * row_size, torch.float64
    if "out.weight_sum" in layout.dtypes:
        size = loss_sum.HEADER_SIZE.value + 2 * tile_count
        scratch["tile_sums"] = size, layout.dtypes["out.weight_sum"]
    return scratch


class Launch:
    """Caches a layout's plan, strides and compiled kernels, so that a call only adds addresses."""

    checks_targets = checks_settings = not INTERPRETED  # by device-side asserts

    def __init__(
        self, kernel: Kernel, dim: int, records: Sequence[Any], flags: CompileFlags
    ) -> None:
        layout, primary_operand = make_layout(kernel, dim, records), records[0][0]
        device = primary_operand.device
        sm_count = _get_sm_count(device) if device.type == "cuda" else DEFAULT_SM_COUNT
        plan = make_launch_plan(kernel, layout, flags, sm_count, TUNING)
        scratch = _list_scratch(kernel, layout, plan)
        self.kernel = kernel
        self.scratch: Sequence[tuple[int, torch.dtype]] = list(scratch.values())
        self.stages = _list_stages(kernel, layout, plan)

        row_axes = layout.inner, *reversed(layout.outer)
        operands, integers = [], []
        tensors = layout.operands.select_tensors(sum(records, ()))
        for (name, dtype), tensor in zip(layout.dtypes.items(), tensors, strict=True):
            class_stride = layout.classes.strides[name]
            operands.append(
                OperandType(
                    name,
                    dtype,
                    has_row_strides=tensor.ndim > 0 or primary_operand.ndim == 1,
                    class_stride=class_stride if class_stride < 2 else None,
                    aligned=name in plan.aligned,
                    packed=name in plan.packed,
                )
            )
            integers += [*(axis.strides[name] for axis in row_axes), class_stride]
        sizes = layout.row_count, *(axis.size for axis in row_axes[:-1]), layout.classes.size
        self.integers = *integers, *sizes, plan.split_count, plan.tile_count
        scratch_dtypes = tuple((name, dtype) for name, (_, dtype) in scratch.items())
        self.signature = Signature(kernel, tuple(operands), scratch_dtypes, len(row_axes))
        # The key says which addresses are multiples of 16. It is () if all are.
        self.launchers: dict[tuple[bool, ...], list[Launcher]] = {}

    def run(self, tensors: Sequence[Tensor], scalars: Scalars) -> None:
        if INTERPRETED:
            return self._interpret_stages((*tensors, *scalars, *self.integers))
        addresses = tuple([get_address(t) for t in tensors])
        is_aligned: tuple[bool, ...] = ()
        if math.gcd(16, *addresses) < 16:
            is_aligned = tuple(address % 16 == 0 for address in addresses)
        for launch in self.launchers.get(is_aligned) or self._compile_stages(is_aligned):
            launch(addresses + scalars)

    def _interpret_stages(self, values: Sequence[Any]) -> None:
        for stage, grid in self.stages:
            stage.function[grid](*nest_arguments(stage, self.signature, iter(values)))

    def _compile_stages(self, key: tuple[bool, ...]) -> list[Launcher]:
        is_aligned = key or (True,) * len(self.signature.pointer_dtypes)
        device, signature = triton.runtime.driver.active.get_current_device(), self.signature
        if self.kernel.selects:
            # Triton would spread a misaligned vector over threads, which changes the order of sums.
            operands = tuple(
                operand._replace(aligned=operand.aligned and is_pointer_aligned)
                for operand, is_pointer_aligned in zip(signature.operands, is_aligned, strict=False)
            )
            signature = signature._replace(operands=operands)
        self.launchers[key] = [
            bind_stage(compile_stage(stage, signature, is_aligned, device), grid, self.integers)
            for stage, grid in self.stages
        ]
        return self.launchers[key]
