"""Selects what a linear function saves for backward, from its shapes and dtypes."""

import enum
import math

import torch

from fused_softmax_kernels.signatures import Labels

from ..runtime.backends import state
from ..runtime.dispatch import (
    CUSTOM_OP,
    DECOMPOSITION,
    DispatchPath,
    is_traced,
    needs_grad,
    select_dispatch_path,
)
from ..runtime.torch_private import get_saved_tensor_hooks
from .head import Head, LinearSpec

# In tokens. Smaller chunks make the matmuls memory-bound on the weight and its gradient.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 1024, 4096
GPU_LOW_RANK_CHUNK_SIZE = 2048  # for an adapter on a frozen weight, which has no gradient
# Up to this many multiplications, a matmul takes less time than the chunk loop's Python. A matmul
# on fewer than the minimum tokens is memory-bound, and no faster. The GPU's values are estimates.
CPU_MAX_UNFUSED_MULTIPLICATIONS, CPU_MIN_MATMUL_TOKENS = 1 << 27, 16
GPU_MAX_UNFUSED_MULTIPLICATIONS, GPU_MIN_MATMUL_TOKENS = 1 << 35, 128


class Strategy(enum.Enum):
    UNFUSED = enum.auto()  # `F.linear`, then `cross_entropy`
    SAVE_LOGITS = enum.auto()  # one chunk, which backward overwrites with its gradient
    SAVE_GRADS = enum.auto()  # forward accumulates the gradients, and backward scales them
    RECOMPUTE_LOGITS = enum.auto()  # forward saves row statistics, and backward repeats its matmul


def get_default_chunk_size(head: Head) -> int:
    if head.hidden.is_cpu:
        return CPU_CHUNK_SIZE
    is_adapted = head.low_rank_weight is not None and not head.weight.requires_grad
    return GPU_LOW_RANK_CHUNK_SIZE if is_adapted else GPU_CHUNK_SIZE


def select_strategy(
    head: Head, labels: Labels, linear: LinearSpec, reduction: str | None
) -> tuple[Strategy, LinearSpec]:
    """Returns the strategy, and `linear` with its chunk size. `reduction` is None except in a loss.

    DTensors are judged by their global shapes, so that all ranks run the same collectives.
    """
    dispatch_path = select_dispatch_path((*head, *labels))
    # The chunk loop supports neither output features nor gradients of the labels.
    needs_all_logits = head.weight.ndim > 2 or needs_grad(labels)
    if reduction and (needs_all_logits or _is_unfused_cheaper(head, linear, dispatch_path)):
        return Strategy.UNFUSED, linear
    # A custom operator may not overwrite saved logits.
    can_overwrite = dispatch_path is not CUSTOM_OP and not is_traced()
    if can_overwrite and needs_grad(head) and _should_save_logits(head, linear):
        return Strategy.SAVE_LOGITS, linear._replace(chunk_size=max(_count_tokens(head), 1))
    is_summed = reduction in ("mean", "sum")
    return Strategy.SAVE_GRADS if is_summed else Strategy.RECOMPUTE_LOGITS, linear


def _count_tokens(head: Head) -> int:
    return math.prod(head.hidden.shape[:-1])


def _is_unfused_cheaper(head: Head, linear: LinearSpec, dispatch_path: DispatchPath) -> bool:
    """Returns False for float16, whose small gradients need the chunk loop's loss scale."""
    if linear.matmul_dtype == torch.float16 or dispatch_path is DECOMPOSITION:
        return False
    token_count, (class_count, feature_count) = _count_tokens(head), head.weight.shape
    if dispatch_path is CUSTOM_OP:
        saves_memory = linear.is_default_chunk_size and needs_grad((head.weight,))
        return token_count < feature_count and (saves_memory or token_count <= linear.chunk_size)
    max_multiplications, min_tokens = (
        (CPU_MAX_UNFUSED_MULTIPLICATIONS, CPU_MIN_MATMUL_TOKENS)
        if head.hidden.is_cpu
        else (GPU_MAX_UNFUSED_MULTIPLICATIONS, GPU_MIN_MATMUL_TOKENS)
    )
    is_small = max(token_count, min_tokens) * class_count * feature_count <= max_multiplications
    # A checkpoint's recomputation must select the same strategy, even outside `fs.backend`.
    is_backend_forced = state.forced_backend and get_saved_tensor_hooks() is None
    return is_small and token_count <= linear.chunk_size and not is_backend_forced


def _should_save_logits(head: Head, linear: LinearSpec) -> bool:
    """Returns whether the logits fit one chunk, or take less memory than chunking would."""
    token_count, (class_count, feature_count) = _count_tokens(head), head.weight.shape
    if token_count <= linear.chunk_size or not linear.is_default_chunk_size:
        return token_count <= linear.chunk_size

    bytes_per_token = class_count * linear.logits_dtype.itemsize
    if linear.logits_dtype != linear.matmul_dtype:  # the logits' gradient has its own buffer
        bytes_per_token += class_count * linear.matmul_dtype.itemsize
    trainable = [t for t in (head.hidden, head.weight) if t.requires_grad]
    grad_bytes = sum(t.numel() * t.itemsize for t in trainable)
    # Chunking accumulates in float32 or wider, and frees the chunk before it downcasts.
    accumulator_bytes = sum(t.numel() * max(t.itemsize, 4) for t in trainable)
    downcast_bytes = sum(t.numel() * t.itemsize for t in trainable if t.itemsize < 4)
    hidden_grad_bytes = 4 * feature_count * head.hidden.requires_grad
    chunk_bytes = linear.chunk_size * (bytes_per_token + hidden_grad_bytes)
    chunked_bytes = accumulator_bytes + max(chunk_bytes, downcast_bytes)
    return token_count * bytes_per_token + grad_bytes <= chunked_bytes
