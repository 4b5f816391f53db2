"""Replaces transformers' temperature, top-k, top-p and min-p warpers with one fused filter."""

import math
from collections.abc import Iterable
from typing import Any

import transformers
from torch import Tensor

from ..functional.softmax import log_softmax

# Each warper's attribute, which is also a keyword of `sample`, in the order of `sample`.
_SETTING_NAMES = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_SETTING_ORDER = list(_SETTING_NAMES.values())


class FusedWarper(transformers.LogitsProcessor):
    """Returns what the warpers it replaces do: `scores / temperature`, or -inf where filtered."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.min_tokens_to_keep = 1

    def can_append(self, name: str, min_tokens_to_keep: int) -> bool:
        if any(_SETTING_ORDER.index(name) <= _SETTING_ORDER.index(n) for n in self.settings):
            return False
        return not self._has_filter() or min_tokens_to_keep == self.min_tokens_to_keep

    def _has_filter(self) -> bool:
        return any(name != "temperature" for name in self.settings)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scaled = scores / self.settings.get("temperature", 1.0)
        if not self._has_filter():
            return scaled
        is_filtered = log_softmax(scores, -1, **self.settings).isneginf()
        if self.min_tokens_to_keep > 1:  # beam search needs a token that is not end-of-sequence
            top_indices = scores.topk(min(self.min_tokens_to_keep, scores.shape[-1])).indices
            is_filtered.scatter_(-1, top_indices, False)
        return scaled.masked_fill_(is_filtered, -math.inf)


def fuse_warpers(processors: Iterable[Any]) -> list[Any]:
    """Replaces each run of adjacent warpers that is in `sample`'s order with one `FusedWarper`."""
    fused: list[Any] = []
    warper = None
    for processor in processors:
        name = _SETTING_NAMES.get(type(processor))
        if name is None or getattr(processor, "filter_value", -math.inf) != -math.inf:
            fused.append(processor)
            warper = None
            continue
        min_tokens_to_keep = getattr(processor, "min_tokens_to_keep", 1)
        if warper is None or not warper.can_append(name, min_tokens_to_keep):
            fused.append(warper := FusedWarper())
        warper.settings[name] = getattr(processor, name)
        warper.min_tokens_to_keep = min_tokens_to_keep
    return fused
