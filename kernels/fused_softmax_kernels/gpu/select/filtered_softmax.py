"""The softmax over the classes that top-k, top-p and min-p keep.

A wide row takes three launches: the split stage, a combine stage that stores the threshold and the
normalizer, and a last stage that writes the row. That stage loads only the active groups.
"""

import triton
import triton.language as tl

from ...signatures import Filters, SoftmaxInputs, SoftmaxOutput
from ..common.logits import check_temperatures, load_scaling, normalize_exp
from ..common.memory import load_elements, store_span
from ..common.tiles import INF, Sizes, Span, make_tile, to_compute_dtype
from .candidates import WideRow
from .filters import compute_group_masses, filter_narrow_rows, filter_wide_row, load_settings
from .groups import (
    Workspace,
    get_block_indices,
    get_workspace,
    load_group_maxima,
    make_group_span,
    store_group_stats,
)
from .rows import (
    Rows,
    compute_weights,
    load_keys,
    make_narrow_span,
    make_rows,
    merge_vector_axis,
)
from .search import reduce_max, reduce_sum


@triton.jit(do_not_specialize=["top_k"])
def filtered_softmax(
    logits: SoftmaxInputs,
    filters: Filters,
    out: SoftmaxOutput,
    workspace: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    top_k: tl.int64,
    top_p: tl.float64,
    min_p: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    rows = make_rows(logits, tile, load_scaling(logits, tile, scale, softcap, out.y, CONFIG))
    if CONFIG.is_split_stage:
        store_group_stats(logits, rows, get_workspace(workspace, CONFIG), CONFIG)
    elif CONFIG.fits_in_registers or CONFIG.is_combine_stage:
        if CONFIG.fits_in_registers:
            span = make_narrow_span(tile, CONFIG)
            span_keys = load_keys(logits, rows, span, CONFIG)
            keys = merge_vector_axis(span_keys)
        else:
            keys = load_group_maxima(get_workspace(workspace, CONFIG), tile, CONFIG)
        max_key = reduce_max(keys)
        is_valid = tl.abs(max_key) < INF
        settings, in_range = load_settings(filters, tile, top_k, top_p, min_p, is_valid, CONFIG)
        check_temperatures(logits.temperature, tile, CONFIG)
        tl.device_assert(in_range, "top_k must be at least 0, and top_p and min_p in [0, 1]")
        is_valid &= in_range

        if CONFIG.fits_in_registers:
            threshold = filter_narrow_rows(keys, max_key, rows, settings, CONFIG)
            total = reduce_sum(compute_weights(keys, threshold, max_key, rows))
            result = max_key, threshold, tl.where(is_valid, total, float("nan"))
            y = _normalize_keys(logits, rows, span, span_keys, result, CONFIG)
            store_span(out.y, tile, span, y, CONFIG)
        else:
            row = WideRow(rows, get_workspace(workspace, CONFIG), keys, max_key)
            threshold = filter_wide_row(logits, row, settings, CONFIG)
            total = to_compute_dtype(reduce_sum(compute_group_masses(row, threshold)), CONFIG)
            # In a row of NaN, every group is active.
            result = (
                max_key,
                tl.where(is_valid, threshold, -INF),
                tl.where(is_valid, total, float("nan")),
            )
            for i in tl.static_range(3):
                tl.store(row.workspace.candidates + i, result[i])
    else:
        _store_block(logits, out, rows, get_workspace(workspace, CONFIG), CONFIG)


@triton.jit
def _normalize_keys(
    logits: SoftmaxInputs,
    rows: Rows,
    span: Span,
    keys: tl.tensor,
    result: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    CONFIG: tl.constexpr,
) -> tl.tensor:
    max_key, threshold, total = result
    d = tl.where(keys < threshold, -INF, (keys - max_key) * rows.scale)
    return normalize_exp(logits, rows.tile, span, d, tl.exp(d), total, CONFIG)


@triton.jit
def _store_block(
    logits: SoftmaxInputs,
    out: SoftmaxOutput,
    rows: Rows,
    workspace: Workspace,
    CONFIG: tl.constexpr,
) -> None:
    max_key, threshold = tl.load(workspace.candidates), tl.load(workspace.candidates + 1)
    result = max_key, threshold, tl.load(workspace.candidates + 2)
    tile, groups = rows.tile, get_block_indices(tl.program_id(1), CONFIG)
    is_active = load_elements(workspace.maxima + groups, tile.valid, 0, CONFIG) >= threshold
    active_span = make_group_span(tile, groups, is_active, CONFIG)
    keys = load_keys(logits, rows, active_span, CONFIG)
    y = _normalize_keys(logits, rows, active_span, keys, result, CONFIG)
    store_span(out.y, tile, make_group_span(tile, groups, tile.valid, CONFIG), y, CONFIG)
