"""Cross-entropy with any options, in terms of the row statistics."""

from torch import Tensor

from fused_softmax_kernels.signatures import (
    Labels,
    RequestedStats,
    RowStats,
    StatGrads,
    require_tensor,
)


def get_loss_stats(
    labels: Labels, smoothing: float, z_loss: float, weight_sum: bool
) -> RequestedStats:
    """Returns the statistics from which the loss is computed."""
    has_indices = labels.target is not None
    return RequestedStats(
        loss=has_indices,
        lse=z_loss != 0,
        soft_loss=smoothing != 0 or not has_indices,
        weight_sum=weight_sum and has_indices,
    )


def compute_row_losses(stats: RowStats, smoothing: float, z_loss: float) -> Tensor:
    if stats.soft_loss is None:
        losses = require_tensor(stats.loss)
    elif stats.loss is None:
        losses = stats.soft_loss
    else:
        losses = stats.soft_loss.add(stats.loss, alpha=1 - smoothing)
    return losses + z_loss * require_tensor(stats.lse).square() if z_loss else losses


def compute_row_loss_gradients(
    requested_stats: RequestedStats, lse: Tensor, smoothing: float, z_loss: float
) -> StatGrads:
    """Returns the derivatives of `compute_row_losses`, for a caller that does not use autograd."""
    return StatGrads(
        loss=lse.new_full((), 1 - smoothing) if requested_stats.loss else None,
        lse=2 * z_loss * lse if requested_stats.lse else None,
        soft_loss=lse.new_ones(()) if requested_stats.soft_loss else None,
    )
