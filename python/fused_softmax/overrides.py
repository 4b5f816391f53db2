"""Redirects PyTorch's softmax, log-softmax, logsumexp and cross-entropy to the kernels.

Each replacement has the parameters and the result dtypes of the function that it replaces.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .functional.cross_entropy import cross_entropy
from .functional.logsumexp import logsumexp
from .functional.softmax import log_softmax, softmax
from .runtime.dispatch import needs_grad
from .runtime.dtypes import is_autocast_enabled
from .runtime.torch_private import get_saved_tensor_hooks

Replacement = Callable[..., Tensor]
# A replacement raises these for unsupported arguments, before it has modified any tensor.
_UNSUPPORTED_CALL_ERRORS = TypeError, ValueError, IndexError, RuntimeError


class override(TorchFunctionMode):
    """A context manager that redirects this thread's calls of PyTorch's functions to the kernels.

    It covers softmax, softmin, log-softmax, logsumexp and cross-entropy: the functions, the tensor
    methods, the modules and the ATen operators. A call with arguments that the kernels do not
    support runs unchanged, so any error is PyTorch's.

    Returns:
        A `TorchFunctionMode`. Inside it, results have PyTorch's dtypes.

    Example::

        >>> logits, target = torch.tensor([[20.0, 0.0]]), torch.tensor([0])
        >>> torch.nn.functional.cross_entropy(logits, target).item() == 0  # rounds to 0
        True
        >>> with fs.override():
        ...     torch.nn.functional.cross_entropy(logits, target)
        tensor(2.0612e-09)
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(function)
        if replacement is not None and _can_replace((*args, *kwargs.values())):
            try:
                return replacement(*args, **kwargs)
            except _UNSUPPORTED_CALL_ERRORS:
                pass
        return function(*args, **kwargs)


def _can_replace(arguments: Sequence[Any]) -> bool:
    for argument in arguments:  # a tensor subclass can have its own implementation
        if hasattr(argument, "__torch_function__") and type(argument) not in (Tensor, nn.Parameter):
            return False
    # A checkpoint recomputes its block in backward, where no mode is active, and both runs must
    # save the same tensors.
    return torch.compiler.is_compiling() or get_saved_tensor_hooks() is None


def _call_functional_softmax(
    fused_op: Replacement,
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Replaces a softmax of `torch.nn.functional`, with its implicit `dim`."""
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
    return fused_op(input, dim, dtype)


def _compute_softmin(input: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return softmax(-input, dim, dtype)


def _call_aten_softmax(
    fused_op: Replacement, input: Tensor, dim: int, half_to_float: bool
) -> Tensor:
    """Replaces `aten._softmax` and `aten._log_softmax`, to which autocast does not apply."""
    return fused_op(input, dim, torch.float32 if half_to_float else input.dtype)


def _call_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if size_average is not None or reduce is not None:
        raise ValueError(f"size_average and reduce must be None, got {size_average} and {reduce}")
    # PyTorch's backward does not read the logits, so the caller may overwrite them. Save a copy:
    # unlike a saved gradient, it also supports double backward and float16 loss scaling.
    tensors = [t for t in (input, target, weight) if isinstance(t, Tensor)]
    # Under `torch.compile`, the partitioner decides what to save.
    is_saved = needs_grad(tensors) and not torch.compiler.is_compiling()
    loss = cross_entropy(
        input.clone() if is_saved and isinstance(input, Tensor) else input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if loss.dtype == input.dtype or is_autocast_enabled(input):
        return loss
    dtypes = [t.dtype for t in (input, target, weight) if t is not None]
    return loss.to(functools.reduce(torch.promote_types, dtypes))


def _call_aten_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Replaces `aten.cross_entropy_loss`, which exported programs call."""
    reduction_name = ("none", "mean", "sum")[reduction]
    return _call_cross_entropy(
        input, target, weight, None, ignore_index, None, reduction_name, label_smoothing
    )


def _make_replacements() -> dict[Any, Replacement]:
    aten = torch.ops.aten
    replacements: dict[Any, Replacement] = {
        F.softmin: functools.partial(_call_functional_softmax, _compute_softmin),
        F.cross_entropy: _call_cross_entropy,
        aten.cross_entropy_loss: _call_aten_cross_entropy,
        aten.cross_entropy_loss.default: _call_aten_cross_entropy,
    }
    fused_ops: list[Replacement] = [softmax, log_softmax, logsumexp]
    for fused_op in fused_ops:
        name = fused_op.__name__
        aliases = [getattr(namespace, name) for namespace in (torch, Tensor, torch.special)]
        for operator in getattr(aten, name), getattr(aten, f"special_{name}"):
            overloads = [getattr(operator, overload) for overload in operator.overloads()]
            aliases += [operator, *overloads]
        replacements |= dict.fromkeys(aliases, fused_op)
    for fused_op in softmax, log_softmax:
        replacements[getattr(F, fused_op.__name__)] = functools.partial(
            _call_functional_softmax, fused_op
        )
        operator = getattr(aten, f"_{fused_op.__name__}")
        replacements |= dict.fromkeys(
            (operator, operator.default), functools.partial(_call_aten_softmax, fused_op)
        )
    return replacements


_REPLACEMENTS = _make_replacements()
