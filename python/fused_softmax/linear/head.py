"""The records that describe a linear output layer."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import PerClass, PerRow

from ..runtime.dispatch import needs_grad
from ..runtime.dtypes import is_autocast_enabled


class HeadGrads(NamedTuple):
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    temperature: Tensor | None = None
    low_rank_input: Tensor | None = None
    low_rank_weight: Tensor | None = None


class HeadGradMask(NamedTuple):
    """Which fields of a `Head` need a gradient."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False
    temperature: bool = False
    low_rank_input: bool = False
    low_rank_weight: bool = False


class Head(NamedTuple):
    """The differentiable inputs of a linear function. A row of the logits is a token."""

    hidden: PerRow  # [..., features]
    weight: PerClass  # [classes, features]
    bias: PerClass | None = None
    temperature: PerRow | None = None
    # The logits include `F.linear(low_rank_input, low_rank_weight)`. Both or neither are None.
    low_rank_input: PerRow | None = None  # [..., rank]
    low_rank_weight: PerClass | None = None  # [classes, rank]

    def get_grad_mask(self) -> HeadGradMask:
        return HeadGradMask(*[needs_grad((t,)) for t in self])

    def allocate_grads(self, mask: Sequence[bool], dtype: torch.dtype | None = None) -> HeadGrads:
        """Returns an uninitialized, contiguous tensor for each field that `mask` selects."""

        def allocate_grad(t: Tensor | None, is_needed: bool) -> Tensor | None:
            return t.new_empty(t.shape, dtype=dtype) if is_needed and t is not None else None

        return HeadGrads(*map(allocate_grad, self, mask))

    def find_non_ignored(self, target: Tensor, ignore_index: int) -> Tensor:
        """Returns one boolean per token: whether any of its targets is not `ignore_index`."""
        non_ignored = target.long() != ignore_index
        return non_ignored.any(-1) if target.ndim == self.hidden.ndim else non_ignored

    def disable_autocast(self) -> contextlib.AbstractContextManager[object]:
        """For code that takes its dtypes from a `LinearSpec`, which already reflects autocast."""
        if not is_autocast_enabled(self.hidden):
            return contextlib.nullcontext()
        return torch.autocast(self.hidden.device.type, enabled=False)


class LinearSpec(NamedTuple):
    chunk_size: int  # in tokens
    is_default_chunk_size: bool  # the strategy may then exceed it to save memory
    matmul_dtype: torch.dtype  # of the matmuls' operands, after autocast
    low_rank_dtype: torch.dtype  # the same for the low-rank pair, which may be wider
    logits_dtype: torch.dtype
    allow_host_sync: bool  # to read which tokens are ignored
