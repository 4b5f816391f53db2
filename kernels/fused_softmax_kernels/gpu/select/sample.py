"""Draws one class per row, by inverting the CDF of the kept classes in class order.

The CDF is summed in float64, so that no class is too rare to be drawn. In a wide row, the random
number selects a group, and its position within that group's mass selects the class.
"""

import triton
import triton.language as tl

from ...signatures import Filters, RandomSource, SampleOutput, SoftmaxInputs
from ..common.elementary import compute_log1p
from ..common.logits import Scaling, load_scaling
from ..common.memory import get_row_offsets, store_row
from ..common.tiles import INF, Sizes, make_tile, to_compute_dtype
from .candidates import WideRow
from .filters import compute_group_masses, filter_narrow_rows, filter_wide_row, load_settings
from .groups import gather_keys, get_workspace, load_group_maxima, store_group_stats
from .random import generate_uniform
from .rows import compute_weights, load_keys, make_narrow_span, make_rows, merge_vector_axis
from .search import get_indices, reduce_max, reduce_sum, sample_index


@triton.jit(do_not_specialize=["top_k", "seed", "offset"])
def sample(
    logits: SoftmaxInputs,
    filters: Filters,
    random: RandomSource,
    out: SampleOutput,
    workspace: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    top_k: tl.int64,
    top_p: tl.float64,
    min_p: tl.float64,
    seed: tl.int64,
    offset: tl.int64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    row_scale, row_softcap, cast = load_scaling(logits, tile, scale, softcap, logits.x, CONFIG)
    is_greedy = row_scale == INF
    rows = make_rows(logits, tile, Scaling(tl.where(is_greedy, 1, row_scale), row_softcap, cast))
    if CONFIG.is_split_stage:
        store_group_stats(logits, rows, get_workspace(workspace, CONFIG), CONFIG)
    else:
        if CONFIG.fits_in_registers:
            span = make_narrow_span(tile, CONFIG)
            keys = merge_vector_axis(load_keys(logits, rows, span, CONFIG))
        else:
            keys = load_group_maxima(get_workspace(workspace, CONFIG), tile, CONFIG)
        max_key = reduce_max(keys)
        row_scale += tl.zeros_like(max_key)  # broadcasts a scalar to the rows
        is_valid = (tl.abs(max_key) < INF) & (row_scale > 0)
        settings, in_range = load_settings(
            filters, tile, top_k, top_p, min_p, is_valid & (row_scale < INF), CONFIG
        )
        is_valid &= in_range
        tl.device_assert(
            is_valid | ~tile.valid,
            "sample: a row has NaN, +inf or nothing to draw, or a setting is out of range",
        )
        row_index = get_row_offsets(out.indices, tile)  # the output is contiguous
        # A greedy row keeps only its maximum, and 0 selects the first class that has it.
        uniform = generate_uniform(random, tile, row_index, seed, offset, CONFIG)
        uniform = tl.where(is_greedy, 0, uniform)

        if CONFIG.fits_in_registers:
            threshold = filter_narrow_rows(keys, max_key, rows, settings, CONFIG)
            threshold = tl.where(is_greedy, max_key, threshold)
            weights = compute_weights(keys, threshold, max_key, rows).to(tl.float64)
            index, total = sample_index(weights, uniform)
            key = _select_key(keys, index)
        else:
            row = WideRow(rows, get_workspace(workspace, CONFIG), keys, max_key)
            threshold = tl.where(is_greedy, max_key, filter_wide_row(logits, row, settings, CONFIG))
            index, key, total = _sample_wide_row(logits, row, threshold, uniform, CONFIG)
        log_total = compute_log1p(to_compute_dtype(total - 1, CONFIG))
        log_prob = (key - max_key) * rows.scale - log_total
        store_row(out.indices, tile, tl.where(is_valid, index, -1), CONFIG)
        store_row(out.log_probs, tile, tl.where(is_greedy, 0, log_prob), CONFIG)


@triton.jit
def _select_key(keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    return reduce_max(tl.where(get_indices(keys) == index, keys, -INF))


@triton.jit
def _sample_wide_row(
    logits: SoftmaxInputs,
    row: WideRow,
    threshold: tl.tensor,
    uniform: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the class, its key, and the mass of all kept classes."""
    masses = compute_group_masses(row, threshold)
    group, total = sample_index(masses, uniform)
    mass_before = reduce_sum(tl.where(get_indices(masses) < group, masses, 0))
    group_mass = reduce_sum(tl.where(get_indices(masses) == group, masses, 0))
    first_class = group * CONFIG.group_size
    classes = first_class + tl.arange(0, CONFIG.group_size)[None, :]
    keys = gather_keys(logits, row.rows, classes, CONFIG)
    weights = compute_weights(keys, threshold, row.max_key, row.rows).to(tl.float64)
    index, _ = sample_index(weights, (uniform * total - mass_before) / group_mass)
    return first_class + index, _select_key(keys, index), total
