"""Row statistics, and the gradients that follow from them."""

import torch
from torch import Tensor

from ..signatures import (
    CompileFlags,
    Labels,
    LogitGrads,
    Logits,
    RequestedStats,
    RowStats,
    SavedStats,
    Scalars,
    StatGrads,
    require_tensor,
)
from .rows import Rows, compute_mean, multiply_or_zero

_DEFAULT_FLAGS = CompileFlags()


def row_stats_forward(
    logits: Logits,
    labels: Labels,
    dim: int,
    scalars: Scalars,
    requested_stats: RequestedStats,
    flags: CompileFlags = _DEFAULT_FLAGS,
) -> RowStats:
    has_classes = logits.x.shape[dim] > 0
    if not has_classes:  # equivalent to one masked class
        x = logits.x.sum(dim, keepdim=True)
        logits = Logits(x, torch.zeros_like(x, dtype=torch.bool), logits.temperature)
        labels = Labels(labels.target)
        scalars = scalars._replace(soft_coefficient=1.0, uniform_coefficient=0.0)
    rows = Rows(dim, logits, scalars, labels)
    u = rows.compute_logits()
    max_logit, argmax = u.detach().max(dim, keepdim=True)
    safe_max, is_max = rows.get_safe_max(max_logit), rows.is_class(argmax)
    total = rows.sum(rows.apply_scale(u - safe_max).detach().exp())
    # On a confident row the maximum's gradient is most accurate as minus the sum of the others'.
    is_confident = (total > 0) & (total < 2)
    safe_max = torch.where(is_confident, u.gather(dim, argmax), safe_max)
    d = rows.apply_scale((u - safe_max).masked_fill(is_max & is_confident, 0))
    e = d.exp()
    sum_exp_m1 = rows.sum(torch.where(is_max, e - 1, e)).masked_fill(total == 0, 0)
    log_total = sum_exp_m1.log1p()

    def finish_row(t: Tensor, ignored: float = 0) -> Tensor:
        return rows.fill_ignored(t, ignored).squeeze(dim)

    lse = soft_loss = target_prob_sum = entropy = weight_sum = None
    if requested_stats.lse or flags.includes_z_loss:
        lse = finish_row(
            torch.where(max_logit.isfinite(), rows.apply_scale(safe_max) + log_total, max_logit)
        )
    if requested_stats.soft_loss or flags.includes_soft_loss:
        q = rows.compute_target_probs()
        soft_loss, target_prob_sum = (
            finish_row(rows.sum(multiply_or_zero(q, log_total - d))),
            rows.sum(q).squeeze(dim),
        )
    if requested_stats.entropy:
        entropy = finish_row(log_total - rows.sum(multiply_or_zero(e, d)) / (1 + sum_exp_m1))
    if rows.target is None:
        loss = (
            require_tensor(soft_loss)
            if flags.includes_soft_loss
            else finish_row(log_total - d.gather(dim, argmax))
        )
        if requested_stats.weight_sum:
            weight_sum = loss.new_full((), loss.numel() if has_classes else 0)
    else:
        weight = rows.gather_target_weights()
        loss = finish_row(weight * (log_total - d.gather(dim, rows.fill_ignored(rows.target))))
        if flags.includes_soft_loss:
            loss = require_tensor(soft_loss) + scalars.soft_coefficient * loss
        weight_sum = weight.sum() if requested_stats.weight_sum else None
    if flags.includes_z_loss:
        loss = loss + scalars.z_loss * require_tensor(lse).square()
    loss_mean = None
    if requested_stats.loss_mean:
        has_terms = flags.includes_soft_loss or flags.includes_z_loss
        loss_mean = (compute_mean if has_terms else torch.div)(
            loss.sum(), require_tensor(weight_sum)
        )
    return RowStats(
        max_logit.squeeze(dim),
        sum_exp_m1.squeeze(dim),
        loss if requested_stats.loss else None,
        lse if requested_stats.lse else None,
        soft_loss if requested_stats.soft_loss else None,
        target_prob_sum,
        entropy,
        finish_row(argmax, scalars.ignore_index) if requested_stats.argmax else None,
        loss.sum() if requested_stats.loss_sum else None,
        loss_mean,
        weight_sum,
    )


def row_stats_backward(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    grads: StatGrads,
    dim: int,
    scalars: Scalars,
    flags: CompileFlags = _DEFAULT_FLAGS,
) -> LogitGrads:
    rows = Rows(dim, logits, scalars, labels)
    sum_exp_m1 = rows.expand_row_values(stats.sum_exp_m1)
    d = rows.apply_scale(rows.compute_logits() - rows.expand_row_values(stats.max_logit))
    e = d.exp()
    # p - q is (e - q - q * sum_exp_m1) / total. At the maximum e - q is exactly 0: no cancellation.
    d_d = torch.zeros_like(e)
    d_loss, d_lse, d_soft_loss = (
        0.0 if grad is None else rows.expand_row_values(grad)
        for grad in (grads.loss, grads.lse, grads.soft_loss)
    )
    if stats.weight_sum is not None:
        d_loss = d_loss / stats.weight_sum
        if flags.includes_soft_loss or flags.includes_z_loss:
            d_loss = torch.where(stats.weight_sum == 0, 0, d_loss)
    if flags.includes_z_loss:
        lse = rows.apply_scale(rows.expand_row_values(stats.max_logit)) + sum_exp_m1.log1p()
        d_lse = d_lse + d_loss * (2 * scalars.z_loss) * lse
    if flags.includes_soft_loss:
        d_soft_loss, d_loss = d_soft_loss + d_loss, d_loss * scalars.soft_coefficient
    if grads.loss is not None and rows.target is not None and rows.shape[dim] > 0:
        is_target = rows.is_class(rows.target)
        d_d += d_loss * rows.gather_target_weights() * torch.where(is_target, e - 1 - sum_exp_m1, e)
    if grads.soft_loss is not None or flags.includes_soft_loss:
        q, target_prob_sum = (
            rows.compute_target_probs(),
            rows.expand_row_values(require_tensor(stats.target_prob_sum)),
        )
        d_d += d_soft_loss * (e * target_prob_sum - q - q * sum_exp_m1)
    if grads.lse is not None or flags.includes_z_loss:
        d_d += d_lse * e
    if grads.entropy is not None:
        mean_d = sum_exp_m1.log1p() - rows.expand_row_values(require_tensor(stats.entropy))
        d_d += rows.expand_row_values(grads.entropy) * multiply_or_zero(e, mean_d - d)
    d_d /= 1 + sum_exp_m1
    return LogitGrads(rows.compute_x_grad(d_d), rows.compute_temperature_grad(d_d, d))


def compute_label_grads(
    logits: Logits,
    labels: Labels,
    stats: SavedStats,
    d_soft_loss: Tensor,
    dim: int,
    scalars: Scalars,
    *,
    needs_soft_grad: bool,
    needs_weight_grad: bool,
) -> Labels:
    """Returns the gradients of soft targets and their class weights. No kernel computes these."""
    rows = Rows(dim, logits, scalars, labels)
    d = rows.apply_scale(rows.compute_logits() - rows.expand_row_values(stats.max_logit))
    log_p = d - rows.expand_row_values(stats.sum_exp_m1).log1p()
    log_p = log_p.masked_fill(log_p.isinf() & (rows.compute_target_probs() == 0), 0)
    d_q, soft = -d_soft_loss.unsqueeze(dim) * log_p, require_tensor(rows.soft)
    d_soft = d_weight = None
    if needs_soft_grad:
        d_soft = d_q * (scalars.soft_coefficient * (1 if rows.weight is None else rows.weight))
    if needs_weight_grad:
        terms = d_q * (scalars.soft_coefficient * soft + scalars.uniform_coefficient)
        d_weight = terms.sum_to_size(require_tensor(rows.weight).shape).flatten()
    return Labels(None, d_soft, d_weight)
