"""Backpropagates each chunk's logit gradient to the head, and accumulates over the chunks."""

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import SavedStats, StatGrads, require_tensor

from ..ops.multi_target import compute_multi_target_grads
from ..ops.vocab_parallel import ClassShard
from .chunks import Chunk, Chunks
from .head import Head, HeadGradMask, HeadGrads
from .matmul import matmul, scaled_matmul


class GradAccumulator:
    """The gradients that `grad_mask` selects, by default in the compute dtype.

    A `weight_dtype` of float16 requires a single chunk. That gradient is divided by `loss_scale`
    as it is written, since it could overflow otherwise.
    """

    def __init__(
        self,
        head: Head,
        chunks: Chunks,
        grad_mask: HeadGradMask,
        hidden_dtype: torch.dtype | None = None,
        weight_dtype: torch.dtype | None = None,
        loss_scale: Tensor | None = None,
    ) -> None:
        def allocate_zeros(name: str, dtype: torch.dtype = chunks.spec.dtype) -> Tensor | None:
            t = getattr(head, name)
            return t.new_zeros(t.shape, dtype=dtype) if getattr(grad_mask, name) else None

        self.chunks, self.grad_mask, self.loss_scale = chunks, grad_mask, loss_scale
        self.hidden = allocate_zeros("hidden", hidden_dtype or chunks.spec.dtype)
        self.bias, self.temperature = allocate_zeros("bias"), allocate_zeros("temperature")
        self.low_rank_input = allocate_zeros("low_rank_input")
        self.low_rank_weight = allocate_zeros("low_rank_weight")
        self.weight: Tensor | None = None  # allocated at first use, to lower the peak memory
        self.weight_dtype = weight_dtype or chunks.spec.dtype
        self.buffer: Tensor | None = None

    def get_logit_grad_buffer(self, chunk: Chunk) -> Tensor:
        """Returns the chunk's logits themselves if they have the matmul dtype."""
        linear = self.chunks.linear
        if linear.logits_dtype == linear.matmul_dtype:
            return chunk.logits.x
        if self.buffer is None:
            self.buffer = self.chunks.allocate_buffer(linear.matmul_dtype)
        return self.buffer[: len(chunk.hidden)]

    def backpropagate_stats(
        self, chunk: Chunk, stats: SavedStats, upstream: StatGrads, shard: ClassShard
    ) -> None:
        """Accumulates the gradients of a chunk's row statistics. May overwrite its logits."""
        operands = chunk.logits, chunk.labels, stats, upstream, self.chunks.spec, shard
        buffer = self.get_logit_grad_buffer(chunk)
        grads = compute_multi_target_grads(*operands, self.grad_mask.temperature, buffer)
        self.backpropagate_chunk(chunk, grads.x, grads.temperature)

    def backpropagate_chunk(
        self, chunk: Chunk, d_logits: Tensor | None, d_temperature: Tensor | None = None
    ) -> None:
        if self.temperature is not None:
            self.temperature.view(-1)[chunk.token_index] = require_tensor(d_temperature)
        if d_logits is None:
            return
        if self.hidden is not None:
            self._write_input_grad(self.hidden, chunk, d_logits, self.chunks.weight)
        if self.bias is not None:
            ones = d_logits.new_ones((1, len(d_logits)))
            matmul(self.bias[None], ones, d_logits, accumulate=True)
        if self.low_rank_input is not None:
            weight = self.chunks.low_rank_weight
            self._write_input_grad(self.low_rank_input, chunk, d_logits, weight)
        if self.low_rank_weight is not None:
            low_rank_input = require_tensor(chunk.low_rank_input)
            matmul(self.low_rank_weight, d_logits.T, low_rank_input, accumulate=True)
        if self.grad_mask.weight:
            self._accumulate_weight_grad(chunk, d_logits)

    def get_grads(self) -> HeadGrads:
        if self.grad_mask.weight and self.weight is None:  # every token is ignored
            self.weight = self._allocate_weight_grad().zero_()
        return HeadGrads(*[getattr(self, name) for name in HeadGrads._fields])

    def _write_input_grad(
        self, grad: Tensor, chunk: Chunk, d_logits: Tensor, weight: Tensor
    ) -> None:
        """Writes `d_logits @ weight` to the chunk's tokens in `grad`."""
        grad = grad.view(self.chunks.token_shape.numel(), weight.shape[1])
        if isinstance(chunk.token_index, slice):
            matmul(grad[chunk.token_index], d_logits, weight)
        else:
            chunk_grad = grad.new_empty((len(d_logits), weight.shape[1]))
            matmul(chunk_grad, d_logits, weight)
            grad[chunk.token_index] = chunk_grad

    def _accumulate_weight_grad(self, chunk: Chunk, d_logits: Tensor) -> None:
        if self.weight is not None:
            return matmul(self.weight, d_logits.T, chunk.hidden, accumulate=True)
        if self.chunks.chunk_count == 1:
            self.chunks.release_weight()
        self.weight = self._allocate_weight_grad()
        if self.loss_scale is not None and self.weight_dtype == torch.float16:
            scaled_matmul(self.weight, d_logits.T, chunk.hidden, 1 / self.loss_scale)
        else:
            matmul(self.weight, d_logits.T, chunk.hidden)

    def _allocate_weight_grad(self) -> Tensor:
        weight = self.chunks.head.weight
        return weight.new_empty(weight.shape, dtype=self.weight_dtype)
