"""logsumexp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Logits, RequestedStats, require_tensor

from ..ops.row_stats import run_row_stats
from ..runtime.backends import state
from ..runtime.call_cache import lookup_call
from ..runtime.dtypes import get_compute_dtype, get_softmax_dtype
from ..runtime.row_stats import StatsSpec
from . import checks
from .row_stats import NO_LABELS, compute_logit_stats
from .tensor_like import dispatch_tensor_like, has_tensor_like

_REQUESTED_STATS = RequestedStats(lse=True)


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """Computes `torch.logsumexp` in one read of `input`.

    Args:
        input: A tensor of any shape. Integers are converted to the default floating-point dtype.
        dim: The dimension or dimensions to reduce.
        keepdim: Whether the result keeps those dimensions, with size 1.

    Returns:
        `log(sum(exp(input), dim))`, computed without overflow.

    Example::

        >>> fs.logsumexp(torch.tensor([[100.0, 100.0], [0.0, -torch.inf]]), 1)
        tensor([100.6931,   0.0000])
    """
    if has_tensor_like(input):
        return dispatch_tensor_like(logsumexp, locals())
    if not isinstance(keepdim, bool):
        raise TypeError(f"keepdim must be a bool, got {keepdim!r}")
    arguments = input, None, None, None, None, None
    key = (logsumexp, dim, type(dim)), arguments
    if call := lookup_call(key):
        spec, _ = call.spec
        dims, stats = [spec.dim], run_row_stats(call, arguments)
    else:
        checks.check_tensor("input", input)
        if not (input.is_floating_point() or input.is_complex()):
            input = input.to(torch.get_default_dtype())
        checks.check_float_dtype("input", input.dtype)
        dims = _check_dims(dim, input.ndim)
        x, first, last = input, dims[0], dims[0] + len(dims) - 1
        if len(dims) > 1 or x.ndim == 0:
            x = x.movedim(dims, list(range(first, last + 1))).flatten(first, last)
        spec = StatsSpec(first, state.forced_backend, get_compute_dtype(x.dtype))
        stats = compute_logit_stats(
            Logits(x), NO_LABELS, spec, _REQUESTED_STATS, key if x is input else None
        )
    result = require_tensor(stats.lse)
    if result.dtype != (dtype := get_softmax_dtype(input)):
        result = result.to(dtype)
    if keepdim:
        return result.reshape([1 if d in dims else size for d, size in enumerate(input.shape)])
    return result


def _check_dims(dim: int | Sequence[int], ndim: int) -> list[int]:
    if not isinstance(dim, (tuple, list)):
        return [checks.check_dim(checks.check_integer("dim", dim), ndim)]
    dims = sorted(checks.check_dim(checks.check_integer("dim", d), ndim) for d in dim)
    if not dims or len(set(dims)) < len(dims):
        raise RuntimeError(f"dim must name one or more dimensions, each once, got {dim}")
    return dims
