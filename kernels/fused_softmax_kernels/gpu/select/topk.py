"""The `top_k` highest keys of each row, in descending order, with ties in class order.

A narrow row stays in registers, where each step extracts its maximum. A wide row's candidates are
collected once, and each one's rank is the count of the candidates that precede it.
"""

import triton
import triton.language as tl

from ...signatures import SoftmaxInputs, TopkOutput
from ..common.elementary import compute_log1p
from ..common.logits import apply_mask_and_bias_mask, check_temperatures, load_scaling
from ..common.memory import store_row, store_span
from ..common.online import OnlineState, get_lowest_finite
from ..common.tiles import (
    INF,
    Sizes,
    Span,
    get_class_index,
    get_thread_in_row,
    make_accumulator,
    make_thread_zeros,
    make_tile,
    reduce_row_max,
)
from .candidates import (
    Criterion,
    WideRow,
    bound_top_k,
    collect_candidates,
    get_candidate_classes,
    search_threshold,
)
from .groups import (
    THREAD_COUNT,
    Workspace,
    get_workspace,
    load_group_maxima,
    load_group_sums,
    make_scattered_span,
    store_group_stats,
)
from .rows import Rows, load_keys, make_narrow_span, make_rows, reduce_keys, reduce_states
from .search import get_next_float

# Ranking takes quadratic time, so beyond this count a threshold search discards candidates first.
MAX_RANKED_CANDIDATES = tl.constexpr(512)
COMPARISONS_PER_STEP = tl.constexpr(8)


@triton.jit(do_not_specialize=["top_k"])
def topk(
    logits: SoftmaxInputs,
    out: TopkOutput,
    workspace: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    top_k: tl.int64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    check_temperatures(logits.temperature, tile, CONFIG)
    rows = make_rows(logits, tile, load_scaling(logits, tile, scale, 0.0, logits.x, CONFIG))
    k = tl.cast(top_k, tl.int32)
    if CONFIG.fits_in_registers:
        _rank_narrow_rows(logits, out, rows, k, CONFIG)
    elif CONFIG.is_split_stage:
        store_group_stats(logits, rows, get_workspace(workspace, CONFIG), CONFIG)
    else:
        _rank_wide_row(logits, out, rows, get_workspace(workspace, CONFIG), k, CONFIG)


@triton.jit
def _store_results(
    logits: SoftmaxInputs,
    out: TopkOutput,
    rows: Rows,
    result_span: Span,
    classes: tl.tensor,
    log_probs: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """A masked class gets -inf even in a row of NaN."""
    class_span = Span((), classes, result_span.in_bounds)
    log_probs = apply_mask_and_bias_mask(logits, rows.tile, class_span, log_probs, -INF, CONFIG)
    store_span(out.indices, rows.tile, result_span, classes, CONFIG)
    store_span(out.log_probs, rows.tile, result_span, log_probs, CONFIG)


@triton.jit
def _store_normalizer(
    out: TopkOutput, rows: Rows, max_key: tl.tensor, sum_exp_m1: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the logarithm of the row's sum."""
    store_row(out.max_logit, rows.tile, max_key, CONFIG)
    store_row(out.sum_exp_m1, rows.tile, sum_exp_m1, CONFIG)
    return compute_log1p(sum_exp_m1)


@triton.jit
def _rank_narrow_rows(
    logits: SoftmaxInputs, out: TopkOutput, rows: Rows, k: tl.tensor, CONFIG: tl.constexpr
) -> None:
    span = make_narrow_span(rows.tile, CONFIG)
    keys = load_keys(logits, rows, span, CONFIG)
    max_key, sum_exp_m1 = reduce_keys(keys, rows, span, CONFIG)
    log_sum = _store_normalizer(out, rows, max_key, sum_exp_m1, CONFIG)
    negated_classes = -get_class_index(span, CONFIG)  # so that a maximum selects the lowest class
    # Each thread of a row takes one result, so that the stores are coalesced.
    for start in range(0, k, CONFIG.threads_per_row):
        k_index = start + get_thread_in_row(CONFIG)
        result_keys, result_classes = make_accumulator(CONFIG), make_thread_zeros(CONFIG)
        for i in range(start, tl.minimum(start + CONFIG.threads_per_row, k)):
            key = reduce_row_max((keys,), CONFIG)
            tied_classes = tl.where(keys == key, negated_classes, -CONFIG.block_size)
            negated_class = reduce_row_max((tied_classes,), CONFIG)
            # NaN removes a class, since a maximum ignores it. -inf is a valid key.
            keys = tl.where(negated_classes == negated_class, float("nan"), keys)
            result_keys = tl.where(k_index == i, key, result_keys)
            result_classes = tl.where(k_index == i, (-negated_class).to(tl.int32), result_classes)
        result_span = Span((), k_index, rows.tile.valid & (k_index < k))
        log_probs = (result_keys - max_key) * rows.scale - log_sum
        _store_results(logits, out, rows, result_span, result_classes, log_probs, CONFIG)


@triton.jit
def _collect_top_k(
    logits: SoftmaxInputs, row: WideRow, k: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Stores candidates that include the first `k` classes, and returns their count."""
    required_total = k.to(row.max_key.dtype)
    low = bound_top_k(row, required_total)
    high, tied_key = tl.full((), INF, low.dtype), tl.full((), -INF, low.dtype)
    count = tl.full((), 0, tl.int32)
    # Step 0 collects all keys from the bound upwards. If they are too many, step 1 collects only
    # those above the kth key. If they are too few, step 2 appends the keys that equal the kth.
    # As a loop, the pass is compiled only once. Hoisted addresses would waste registers.
    for step in tl.range(3, disable_licm=True):
        if tl.where(step == 1, count > MAX_RANKED_CANDIDATES, count < k):
            if step == 1:
                criterion = Criterion(required_total, False, low, required_total)
                tied_key = search_threshold(logits, row, low, criterion, CONFIG)
                low, count = get_next_float(tied_key), count * 0
            elif step == 2:
                low, high = tied_key, tied_key
            window = collect_candidates(logits, row, low, high, count, False, True, CONFIG)
            count = window.candidate_count
            if step == 2:  # ties are ordered by group, so the lowest classes are among these
                count = tl.minimum(count, k + CONFIG.group_size)
    return count


@triton.jit
def _load_candidates(
    workspace: Workspace, offsets: tl.tensor, count: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns keys and classes. The padding ranks after every candidate."""
    keys = tl.load(workspace.candidates + offsets, offsets < count, -INF)
    return keys, tl.load(get_candidate_classes(workspace, CONFIG) + offsets, offsets < count, INF)


@triton.jit
def _rank_wide_row(
    logits: SoftmaxInputs,
    out: TopkOutput,
    rows: Rows,
    workspace: Workspace,
    k: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    maxima = load_group_maxima(workspace, rows.tile, CONFIG)
    sums = load_group_sums(workspace, maxima, get_lowest_finite(maxima))
    shape: tl.constexpr = (1, 1, maxima.numel, 1)
    zeros = tl.zeros(shape, maxima.dtype)
    states = OnlineState(maxima.reshape(shape), sums.reshape(shape), zeros, zeros, zeros, 0)
    max_keys, row_sums = reduce_states(states, rows, CONFIG)
    max_key = tl.sum(max_keys)  # from shape [1, 1, 1, 1] to a scalar
    log_sum = _store_normalizer(out, rows, max_key, tl.sum(row_sums), CONFIG)

    count = _collect_top_k(logits, WideRow(rows, workspace, maxima, max_key), k, CONFIG)
    for start in range(0, count, THREAD_COUNT):
        offsets = start + tl.arange(0, THREAD_COUNT)
        keys, classes = _load_candidates(workspace, offsets, count, CONFIG)
        ranks = tl.zeros_like(offsets)
        for other_start in range(0, count, COMPARISONS_PER_STEP):
            others = other_start + tl.arange(0, COMPARISONS_PER_STEP)[:, None]
            other_keys, other_classes = _load_candidates(workspace, others, count, CONFIG)
            precedes = (other_keys > keys) | ((other_keys == keys) & (other_classes < classes))
            ranks += tl.sum(precedes.to(tl.int32), 0)
        span = make_scattered_span(ranks, (offsets < count) & (ranks < k), CONFIG)
        log_probs = ((keys - max_key) * rows.scale - log_sum).reshape(span.index.shape)
        result_classes = classes.to(tl.int32).reshape(span.index.shape)
        _store_results(logits, out, rows, span, result_classes, log_probs, CONFIG)
