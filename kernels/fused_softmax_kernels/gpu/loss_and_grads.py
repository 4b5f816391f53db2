"""A row's loss and gradient in one kernel, which reads the row once if it fits in registers."""

import triton
import triton.language as tl

from ..signatures import Labels, Logits, LossAndGrads, StatGrads
from .common.logits import check_temperatures, load_logits, load_scaling
from .common.memory import load_row, store_row
from .common.online import merge_states
from .common.tiles import Sizes, make_accumulator, make_row_spans, make_tile, reduce_row_sum
from .loss_sum import add_tile_losses
from .row_stats import (
    SavedValues,
    compute_row_factors,
    compute_states,
    load_and_store_grads,
    load_target_logit,
    load_targets,
    make_loss_states,
    store_grad,
    store_stats,
)


@triton.jit(do_not_specialize=["ignore_index"])
def loss_and_grads(
    logits: Logits,
    labels: Labels,
    grads: StatGrads,
    out: LossAndGrads,
    tile_sums: tl.tensor,
    sizes: Sizes,
    scale: tl.float64,
    softcap: tl.float64,
    ignore_index: tl.int64,
    soft_coefficient: tl.float64,
    uniform_coefficient: tl.float64,
    z_loss: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    tile = make_tile(logits.x, sizes, CONFIG)
    check_temperatures(logits.temperature, tile, CONFIG)
    scaling = load_scaling(logits, tile, scale, softcap, logits.x, CONFIG)
    targets = load_targets(
        labels, tile, ignore_index, soft_coefficient, uniform_coefficient, CONFIG
    )
    if CONFIG.fits_in_registers:
        spans = make_row_spans(tile, tile.valid, CONFIG)
        loads = [(span, load_logits(logits, scaling, tile, span, CONFIG)) for span in spans]
        states = [
            make_loss_states(logits, labels, out, targets, tile, load[0], load[1], CONFIG)
            for load in loads
        ]
    else:
        states = compute_states(logits, labels, out, scaling, targets, tile, sizes, CONFIG)
    target_logit = load_target_logit(logits, labels, scaling, targets, tile, CONFIG)
    state = merge_states(states, tile, scaling.scale, True, CONFIG)
    result = store_stats(
        logits,
        labels,
        out,
        scaling,
        targets,
        tile,
        state,
        target_logit,
        ignore_index,
        z_loss,
        CONFIG,
    )

    saved = SavedValues(result.max_logit, result.sum_exp_m1, result.target_prob_sum, 0)
    d_loss = load_row(grads.loss, tile, CONFIG)
    row = compute_row_factors(labels, grads, scaling, targets, tile, saved, d_loss, z_loss, CONFIG)
    tl.debug_barrier()  # every thread has loaded the target's logit, which one will overwrite
    if CONFIG.fits_in_registers:
        temperature_grad_partial = make_accumulator(CONFIG)
        for i in tl.static_range(len(spans)):
            temperature_grad_partial += store_grad(
                logits,
                labels,
                grads,
                out,
                scaling,
                targets,
                row,
                tile,
                spans[i],
                loads[i][1],
                CONFIG,
            )
        d_temperature = -reduce_row_sum((temperature_grad_partial,), CONFIG) * scaling.scale
        store_row(out.temperature, tile, d_temperature, CONFIG)
    else:
        load_and_store_grads(
            logits, labels, grads, out, scaling, targets, row, tile, sizes, True, CONFIG
        )
    add_tile_losses(out, tile_sums, result.loss, result.weight, CONFIG)
