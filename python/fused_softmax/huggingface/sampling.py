"""Makes `generate(do_sample=True)` draw its tokens with `sample`.

`generate` has no hook for the draw: it calls `F.softmax` on the processed scores, and then
`torch.multinomial`. So the processors return a tensor that recognizes those two calls.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.fx.node import map_aggregate

from ..functional.sample import Sample, sample
from .warpers import FusedWarper, fuse_warpers


def make_processor_getter(model: Any) -> Callable[..., Any]:
    """Returns the replacement for `_get_logits_processor`. Pickles store this function's name."""

    def get_logits_processor(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        processors = type(self)._get_logits_processor(self, generation_config, *args, **kwargs)
        # Continuous batching passes only the config. It has its own warpers and its own draw.
        if not generation_config.do_sample or not (args or kwargs):
            return processors
        if (generation_config.num_beams or 1) > 1:  # beams are drawn without replacement
            return transformers.LogitsProcessorList(fuse_warpers(processors))
        fused = _SamplingProcessorList(fuse_warpers(processors))
        fused.output_scores = bool(generation_config.output_scores)
        return fused

    return get_logits_processor


class _SamplingProcessorList(transformers.LogitsProcessorList):
    """If a `FusedWarper` is last, `sample` applies its settings, and its scores may be skipped."""

    output_scores = True

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        processors, warper = transformers.LogitsProcessorList(self), None
        if self and isinstance(self[-1], FusedWarper) and self[-1].min_tokens_to_keep == 1:
            warper = processors.pop()
        scores = processors(input_ids, scores, **kwargs)
        draw = functools.partial(sample, scores, **(warper.settings if warper else {}))
        compute = functools.partial(warper, input_ids, scores) if warper else scores.detach
        deferred = _make_deferred(scores, compute)
        probabilities = _make_deferred(scores, lambda: compute().softmax(-1))
        deferred.probabilities, deferred.is_output = probabilities, self.output_scores
        probabilities.draw = draw
        return deferred


class _DeferredTensor(Tensor):
    """Scores or their softmax. Any use other than the draw turns it into a plain tensor."""

    compute: Callable[[], Tensor]
    probabilities: "_DeferredTensor | None" = None  # only scores have it
    is_output = False  # whether `generate` returns these scores to its caller
    draw: Callable[[], Sample] | None = None  # only probabilities have it

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) == 1 and isinstance(first := args[0], cls):
            is_plain_softmax = kwargs.get("dim") == -1 and kwargs.get("dtype") is None
            if function is F.softmax and is_plain_softmax and first.probabilities is not None:
                probabilities, first.probabilities = first.probabilities, None
                if first.is_output:
                    _materialize_tensor(first)
                return probabilities
            if function is torch.multinomial and kwargs == {"num_samples": 1} and first.draw:
                return first.draw().indices[..., None]
        arguments: Any = args, kwargs
        map_aggregate(arguments, _materialize_tensor)
        return function(*args, **kwargs)


def _make_deferred(like: Tensor, compute: Callable[[], Tensor]) -> _DeferredTensor:
    deferred = like.detach().as_subclass(_DeferredTensor)
    deferred.compute = compute
    return deferred


def _materialize_tensor(value: Any) -> None:
    """Converts a `_DeferredTensor` in place, because `generate` may already have stored it."""
    if isinstance(value, _DeferredTensor):
        values = value.compute()
        vars(value).clear()
        value.__class__ = Tensor  # type: ignore[assignment]
        value.data = values
