"""Ranks classes with PyTorch's operators, for a `k` or a row that is too large for the kernels."""

import math

import torch
from torch import Tensor

from fused_softmax_kernels.reference import select as reference

from .dtypes import get_compute_dtype

MIN_GROUP_SIZE = 32  # classes. PyTorch's maximum over fewer is not vectorized.
MAX_CHUNK_NUMEL = 1 << 18  # on a CPU, so that the temporaries stay in cache


def rank_classes(logits: Tensor, k: int) -> Tensor:
    """Returns the classes of the `k` largest `logits`, in order. NaN ranks as +inf.

    Ties go to the lower class, which `torch.topk` does not promise.
    """
    class_count = logits.shape[-1]
    if logits.numel() == 0:
        return logits.new_empty((*logits.shape[:-1], k), dtype=torch.int64)
    group_size = max(1 << math.isqrt(class_count // k).bit_length() - 1, MIN_GROUP_SIZE)
    group_count = class_count // group_size
    if group_count < 8 * k:
        return _rank_all(logits, k)
    # The `k` groups of adjacent classes that rank first by their maxima hold all of the result,
    # apart from the classes after the last group.
    groups = logits[..., : group_count * group_size].unflatten(-1, (group_count, group_size))
    first_classes = _rank_all(groups.amax(-1), k).sort().values[..., None] * group_size
    offsets = torch.arange(group_size, device=logits.device)
    remainder = offsets[: class_count % group_size] + group_count * group_size
    classes = torch.cat(
        [(first_classes + offsets).flatten(-2), remainder.expand(*logits.shape[:-1], -1)], -1
    )
    return classes.gather(-1, _rank_all(logits.gather(-1, classes), k))


def _rank_all(logits: Tensor, k: int) -> Tensor:
    if not logits.is_cpu:  # the count of candidates cannot be read without a synchronization
        return reference.rank_classes(logits, k)
    rows = logits.reshape(-1, logits.shape[-1])
    chunks = rows.split(max(MAX_CHUNK_NUMEL // rows.shape[1], torch.get_num_threads()))
    return torch.cat([_rank_rows(chunk, k) for chunk in chunks]).view(*logits.shape[:-1], k)


def _rank_rows(rows: Tensor, k: int) -> Tensor:
    """Lists the classes at or above each row's `k`th logit, and sorts them stably."""
    rows = rows.to(get_compute_dtype(rows.dtype)).nan_to_num(math.inf, math.inf, -math.inf)
    threshold = rows.topk(k, sorted=False).values.amin(1, keepdim=True)
    row_indices, classes = (rows >= threshold).nonzero().unbind(1)
    counts = row_indices.bincount()[:, None]
    is_listed = torch.arange(int(counts.max()), device="cpu") < counts
    classes = classes.new_zeros(is_listed.shape).masked_scatter_(is_listed, classes)
    candidates = rows.gather(1, classes).where(is_listed, -math.inf)
    return classes.gather(1, candidates.argsort(dim=1, descending=True, stable=True)[:, :k])
