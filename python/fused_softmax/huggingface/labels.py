"""Tracks which label each target of a model's loss comes from.

Models shift, pad, flatten and filter their labels before the loss. Repeating those operations on a
tensor of indices recovers the mapping, with no knowledge of the architecture.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

# Added to each index, to distinguish it from a token or `ignore_index` that the model inserts.
_INDEX_OFFSET = 1 << 24
# Functions that copy or rearrange the elements of their first argument, or replace some of them.
_REARRANGING_FUNCTIONS = {
    *("__getitem__", "__setitem__", "masked_select", "index_select", "gather", "narrow", "roll"),
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t"),
    *("pad", "cat", "stack", "split", "chunk", "unbind", "masked_fill", "where"),
    *("clamp", "to", "long", "contiguous", "clone", "detach"),
}


class TrackedLabels(Tensor):
    """Labels, or a rearrangement of them. Any other operation returns a plain tensor."""

    untracked: Tensor
    offset_indices: Tensor
    recorder: Any  # the `TokenStatsRecorder` of the call that received the labels

    def get_label_indices(self) -> Tensor:
        """Returns each element's index in the flattened labels. It is negative if there is none."""
        return self.offset_indices - _INDEX_OFFSET

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def call_with(attribute: str) -> Any:
            arguments: Any = args, kwargs or {}
            new_args, new_kwargs = map_aggregate(
                arguments, lambda a: getattr(a, attribute) if isinstance(a, TrackedLabels) else a
            )
            return function(*new_args, **new_kwargs)

        result, name = call_with("untracked"), getattr(function, "__name__", "")
        if name not in _REARRANGING_FUNCTIONS or not args:
            return result
        sources = args if name == "where" else args[0] if name in ("cat", "stack") else [args[0]]
        source = next((t for t in sources if isinstance(t, TrackedLabels)), None)
        if source is None:
            return result
        indices = source.offset_indices if name == "clamp" else call_with("offset_indices")
        if isinstance(result, tuple):
            return tuple(
                _attach_indices(*p, source.recorder) for p in zip(result, indices, strict=True)
            )
        if result is None or result.dtype not in (torch.int32, torch.int64):
            return result
        return _attach_indices(result, indices, source.recorder)


def track_labels(labels: Tensor, recorder: Any) -> TrackedLabels:
    indices = torch.arange(_INDEX_OFFSET, _INDEX_OFFSET + labels.numel(), device=labels.device)
    return _attach_indices(labels, indices.view(labels.shape), recorder)


def _attach_indices(labels: Tensor, offset_indices: Tensor, recorder: Any) -> TrackedLabels:
    tracked = labels.as_subclass(TrackedLabels)
    tracked.untracked, tracked.offset_indices, tracked.recorder = labels, offset_indices, recorder
    return tracked
