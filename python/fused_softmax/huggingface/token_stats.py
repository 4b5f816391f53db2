"""Computes the `token_stats` of a patched model's call, where the model computes its loss."""

from typing import Any

import torch
from torch import Tensor

from ..functional import checks
from ..functional.token_stats import TokenStats, linear_token_stats, token_stats
from .labels import TrackedLabels, track_labels
from .steps import LogitsExpression, LossOptions, compute_fused_loss

_IGNORE_INDEX = -100
_OPTION_NAMES = "temperature", "entropy", "argmax"


class TokenStatsRecorder:
    """Validates a `token_stats` argument. Records the stats of each loss on the labels."""

    def __init__(self, request: Any, labels: Any) -> None:
        if request is not True and not isinstance(request, dict):
            raise TypeError(f"token_stats must be a bool or a dict, got {request!r}")
        self.options = {} if request is True else dict(request)
        if unknown := [key for key in self.options if key not in _OPTION_NAMES]:
            raise ValueError(f"token_stats takes the keys {_OPTION_NAMES}, got {unknown[0]!r}")
        if labels is None:
            raise ValueError("token_stats requires labels, got labels=None")
        checks.check_tensor("labels", labels)
        if labels.is_floating_point() or labels.ndim not in (2, 3) or 0 in labels.shape[2:]:
            raise ValueError(
                "token_stats requires integer labels of shape (batch, length) or "
                f"(batch, length, K), got {labels.dtype} of shape {tuple(labels.shape)}"
            )
        self.labels = labels
        self.temperature = _check_temperature(self.options.pop("temperature", 1.0), labels)
        self.records: list[tuple[Tensor, TokenStats]] = []  # label indices and stats, per loss

    def make_tracked_labels(self) -> TrackedLabels:
        """Returns the labels to pass to the model: of `K` per position, only the first."""
        labels = self.labels if self.labels.ndim == 2 else self.labels[..., 0].contiguous()
        return track_labels(labels, self)

    def compute_loss(
        self, logits: LogitsExpression, options: LossOptions, target: TrackedLabels, **settings: Any
    ) -> Tensor:
        """Returns `F.cross_entropy(logits / temperature, target, **settings)`, recording stats."""
        device = logits.input.device
        classes, indices = target.untracked.to(device), target.get_label_indices().to(device)
        non_ignored = classes != settings["ignore_index"]
        has_label = non_ignored & (indices >= 0)
        indices = indices.where(has_label, 0)
        targets = classes.where(non_ignored, _IGNORE_INDEX)
        if self.labels.ndim == 3:
            others = self.labels.to(device).flatten(0, 1)[indices, 1:]
            others = others.where(has_label[..., None], _IGNORE_INDEX)
            targets = torch.cat([targets[..., None], others], -1)
        temperature = self.temperature
        if isinstance(temperature, Tensor):
            temperature = temperature.to(device)[indices].where(has_label, 1)

        functions = token_stats, linear_token_stats
        stats = logits.evaluate(*functions, targets, temperature, **self.options)
        self.records.append((indices.where(has_label, -1).flatten(), stats))
        if any(options) or settings["label_smoothing"] or settings["weight"] is not None:
            return compute_fused_loss(logits, options, classes, temperature, **settings)
        loss = -(stats.log_probs[..., 0] if self.labels.ndim == 3 else stats.log_probs)
        if settings["reduction"] != "none":
            loss = loss.sum() / (non_ignored.sum() if settings["reduction"] == "mean" else 1)
        return logits.convert_loss(loss, classes)

    def collect_stats(self) -> TokenStats:
        """Returns the stats in the labels' shape. If two losses share a label, the first counts."""
        shape, device = self.labels.shape[:2], self.labels.device
        indices = torch.cat([indices for indices, _ in self.records]).to(device)
        # Index -1 goes to element 0, which is dropped. A label without a row reads `fill_value`.
        rows = indices.new_full((1 + shape.numel(),), len(indices))
        rows.scatter_reduce_(0, indices + 1, torch.arange(len(indices), device=device), "amin")

        def gather_rows(name: str, fill_value: int, row_shape: tuple[int, ...] = ()) -> Any:
            parts = [getattr(stats, name) for _, stats in self.records]
            if parts[0] is None:
                return None
            parts.append(parts[0].new_full((1, *row_shape), fill_value))
            values = torch.cat([part.reshape(-1, *row_shape) for part in parts])
            return values.to(device)[rows[1:].view(shape)]

        log_probs = gather_rows("log_probs", 0, self.labels.shape[2:])
        return TokenStats(
            log_probs, gather_rows("entropy", 0), gather_rows("argmax", _IGNORE_INDEX)
        )


def _check_temperature(temperature: Any, labels: Tensor) -> float | Tensor:
    """Returns a number, or a flat tensor with one value per position."""
    if not isinstance(temperature, Tensor):
        return checks.check_positive("temperature", temperature)
    shape = tuple(labels.shape[:2])
    sizes = zip(temperature.shape, shape, strict=False)
    if temperature.ndim not in (0, 2) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"temperature must have no dimensions, or two that broadcast to {shape}, "
            f"got shape {tuple(temperature.shape)}"
        )
    return temperature.expand(shape).flatten()
