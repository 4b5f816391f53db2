"""The loop that computes a linear layer's logits, one chunk of tokens at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Labels, Logits, Role, get_roles, require_tensor

from ..runtime.operand_checks import check_storages
from ..runtime.row_stats import StatsSpec
from .head import Head, LinearSpec
from .matmul import matmul

_TOKEN_ROLES = Role.ELEMENT, Role.ROW


class Chunk(NamedTuple):
    token_index: slice | Tensor  # into the flattened tokens
    hidden: Tensor
    low_rank_input: Tensor | None
    logits: Logits
    labels: Labels


class TokenSelection(NamedTuple):
    """The tokens whose logits are computed."""

    non_ignored: Tensor | None = None  # one boolean per token; None without class indices
    includes_ignored: bool = False  # the host cannot read `non_ignored`, so it is used as a mask
    indices: Tensor | None = None  # None selects every token


def _map_token_fields[AnyRecord: tuple[Any, ...]](
    record: AnyRecord, function: Callable[[Tensor], Tensor]
) -> AnyRecord:
    """Applies `function` to the fields that have a token dimension."""
    record_type: Any = type(record)
    fields = zip(record, get_roles(record_type).values(), strict=True)
    return record_type._make(
        [function(t) if t is not None and role in _TOKEN_ROLES else t for t, role in fields]
    )


def index_tokens[AnyRecord: tuple[Any, ...]](record: AnyRecord, index: slice | Tensor) -> AnyRecord:
    """Returns one chunk's part of a `record` from `Chunks.flatten_tokens`."""
    return _map_token_fields(record, lambda t: t[index])


def _can_sync_host(hidden: Tensor, linear: LinearSpec) -> bool:
    if hidden.is_cpu or hidden.is_meta:
        return hidden.is_cpu
    is_capturing = hidden.is_cuda and torch.cuda.is_current_stream_capturing()
    return linear.allow_host_sync and not is_capturing


class Chunks:
    """Splits the non-ignored tokens into chunks. Iterating computes each chunk's logits."""

    def __init__(
        self,
        head: Head,
        labels: Labels,
        spec: StatsSpec,
        linear: LinearSpec,
        selection: TokenSelection | None = None,  # of other `Chunks` with the same `labels`
    ) -> None:
        check_storages(head + labels)
        self.token_shape, self.linear = head.hidden.shape[:-1], linear
        self.spec = spec._replace(dim=1)  # a chunk's logits are [tokens, classes]
        self.head, self.labels = self.flatten_tokens(head), self.flatten_tokens(labels)
        self.selection = selection or self._select_tokens()

        indices = self.selection.indices
        self.token_count = len(self.head.hidden if indices is None else indices)
        # The chunks have equal sizes, since a short last one would be an inefficient matmul.
        self.chunk_count = max(math.ceil(self.token_count / linear.chunk_size), 1)
        self.chunk_size = math.ceil(self.token_count / self.chunk_count)

    def __iter__(self) -> Iterator[Chunk]:
        """Each chunk's logits overwrite those of the one before."""
        buffer, bias = self.allocate_buffer(self.linear.logits_dtype), self.head.bias
        for start in range(0, self.token_count, max(self.chunk_size, 1)):
            chunk = self.make_chunk(start, buffer)
            logits = chunk.logits.x
            if bias is not None:
                logits.copy_(bias.to(chunk.hidden.dtype))
            matmul(logits, chunk.hidden, self.weight.T, accumulate=bias is not None, exact=True)
            if chunk.low_rank_input is not None:
                low_rank = chunk.low_rank_input, self.low_rank_weight.T
                matmul(logits, *low_rank, accumulate=True, exact=True)
            yield chunk

    @functools.cached_property
    def weight(self) -> Tensor:
        return self.head.weight.to(self.linear.matmul_dtype)

    @functools.cached_property
    def low_rank_weight(self) -> Tensor:
        return require_tensor(self.head.low_rank_weight).to(self.linear.low_rank_dtype)

    def release_weight(self) -> None:
        """Frees the copy that `weight` is under autocast."""
        vars(self).pop("weight", None)

    def flatten_tokens[AnyRecord: tuple[Any, ...]](self, record: AnyRecord) -> AnyRecord:
        """Returns `record` with its token dimensions merged into one."""
        token_count, ndim = self.token_shape.numel(), len(self.token_shape)
        if ndim == 1:
            return record
        return _map_token_fields(record, lambda t: t.reshape(token_count, *t.shape[ndim:]))

    def allocate_buffer(self, dtype: torch.dtype) -> Tensor:
        """Returns `[chunk_size, classes]`, with its row stride aligned for the matmuls."""
        class_count = len(self.head.weight)
        padded_shape = self.chunk_size, math.ceil(class_count / 64) * 64
        return self.head.weight.new_empty(padded_shape, dtype=dtype)[:, :class_count]

    def make_chunk(self, start: int, buffer: Tensor) -> Chunk:
        """Returns the chunk that begins at selected token `start`, with `buffer` as its logits."""
        non_ignored, includes_ignored, indices = self.selection
        span = slice(start, start + self.chunk_size)
        index = span if indices is None else indices[span]

        def prepare_input(t: Tensor, dtype: torch.dtype) -> Tensor:
            if non_ignored is None or not includes_ignored:
                return t.to(dtype)
            # A NaN in an ignored token would propagate to the weight's gradient.
            return t.to(dtype).where(non_ignored[index, None], 0)

        head = index_tokens(self.head, index)
        hidden, low_rank_input = prepare_input(head.hidden, self.linear.matmul_dtype), None
        if head.low_rank_input is not None:
            low_rank_input = prepare_input(head.low_rank_input, self.linear.low_rank_dtype)
        logits = Logits(buffer[: len(hidden)], None, head.temperature)
        return Chunk(index, hidden, low_rank_input, logits, index_tokens(self.labels, index))

    def _select_tokens(self) -> TokenSelection:
        if self.labels.target is None:
            return TokenSelection()
        non_ignored = self.head.find_non_ignored(self.labels.target, self.spec.ignore_index)
        if not _can_sync_host(self.head.hidden, self.linear):
            return TokenSelection(non_ignored, includes_ignored=True)
        indices = non_ignored.nonzero()[:, 0]  # synchronizes
        has_ignored = len(indices) < len(non_ignored)
        return TokenSelection(non_ignored, indices=indices if has_ignored else None)
