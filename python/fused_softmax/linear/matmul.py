"""Matmuls whose output may have another dtype than their operands."""

import torch
from torch import Tensor

MAX_TEMPORARY_NUMEL = 1 << 22  # where the device has no mixed-dtype matmul


def matmul(
    out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False, exact: bool = False
) -> None:
    """Computes `out = a @ b`, or `out += a @ b`. `out` may be wider than `a` and `b`.

    A 16-bit `out` or `a` is also allowed where the other two are wider, as for a float32 low-rank
    pair on a 16-bit layer. The matmul then runs in the widest dtype.

    A CPU's bfloat16 matmul accumulates in float32, but rounds its result to bfloat16. That error
    is smaller than the operands' own, so it is accepted unless `exact` is set.
    """
    if out.dtype == a.dtype == b.dtype:
        torch.addmm(out, a, b, beta=int(accumulate), out=out)
    elif out.dtype == torch.float32 and a.dtype == b.dtype and _supports_out_dtype(a):
        torch.addmm(out, a, b, out.dtype, beta=int(accumulate), out=out)
    elif a.dtype == b.dtype == torch.bfloat16 and not exact:
        _multiply_blocks(out, a, b, accumulate, torch.bfloat16)
    else:
        _multiply_blocks(out, a, b, accumulate, torch.promote_types(out.dtype, b.dtype))


def scaled_matmul(out: Tensor, a: Tensor, b: Tensor, factor: Tensor) -> None:
    """Computes `out = a @ b * factor`, where `a @ b` itself might overflow the dtype of `out`."""
    row_count = max(MAX_TEMPORARY_NUMEL // max(out.shape[1], 1), 1)
    for out_block, a_block in zip(out.split(row_count), a.split(row_count), strict=True):
        unscaled = torch.empty_like(out_block, dtype=torch.float32)
        matmul(unscaled, a_block, b)
        out_block.copy_(unscaled.mul_(factor))


def scale_into(out: Tensor, source: Tensor, factor: Tensor) -> Tensor:
    """Computes `out = source * factor` with one rounding, and returns `out`."""
    # To convert the dtype, a CPU would allocate a temporary of the full size.
    size = MAX_TEMPORARY_NUMEL if out.is_cpu and out.dtype != source.dtype else max(out.numel(), 1)
    for out_block, block in zip(out.view(-1).split(size), source.view(-1).split(size), strict=True):
        torch.mul(block, factor, out=out_block)
    return out


def _supports_out_dtype(a: Tensor) -> bool:
    """Returns whether `torch.addmm` accepts `out_dtype=torch.float32` for the operand `a`."""
    if not a.is_cuda:
        return False
    if a.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(a.device) >= (8, 0)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def _multiply_blocks(
    out: Tensor, a: Tensor, b: Tensor, accumulate: bool, dtype: torch.dtype
) -> None:
    """Multiplies in `dtype`, halving the longest dimension until the temporaries are small."""
    (row_count, reduction_size), column_count = a.shape, b.shape[1]
    if max(t.numel() for t in (out, a, b) if t is out or t.dtype != dtype) <= MAX_TEMPORARY_NUMEL:
        result = a.to(dtype) @ b.to(dtype)
        out.add_(result) if accumulate else out.copy_(result)
    elif reduction_size >= max(row_count, column_count) and a.dtype != dtype:
        half = reduction_size // 2
        _multiply_blocks(out, a[:, :half], b[:half], accumulate, dtype)
        _multiply_blocks(out, a[:, half:], b[half:], True, dtype)
    elif row_count >= column_count:
        for out_half, a_half in zip(out.chunk(2), a.chunk(2), strict=True):
            _multiply_blocks(out_half, a_half, b, accumulate, dtype)
    else:
        for out_half, b_half in zip(out.chunk(2, 1), b.chunk(2, 1), strict=True):
            _multiply_blocks(out_half, a, b_half, accumulate, dtype)
