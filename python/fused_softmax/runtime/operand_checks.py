"""Checks that tensors fit a launch, since a kernel would read or write past one that does not.

The public functions check their arguments. But `.data` and `resize_` can change a saved tensor
without autograd detecting it, and FSDP and offloading libraries free storages that way.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Kernel, Record, Role, require_tensor

from .dispatch import EAGER, select_dispatch_path
from .dtypes import FLOAT_DTYPES, INTEGER_DTYPES

# By field. All others are floating point.
_DTYPES = {
    **dict.fromkeys(("mask", "non_ignored"), frozenset({torch.bool})),
    **dict.fromkeys(
        ("target", "argmax", "indices", "top_k", "seed", "offset", "bits"), INTEGER_DTYPES
    ),
}
Extent = tuple[int, int, int]  # a tensor's index, item size and `get_extent`
_HINT = "Was it changed between forward and backward?"


@functools.cache
def _list_requirements(kernel: Kernel) -> list[tuple[str, Role, frozenset[torch.dtype]]]:
    """Returns each operand's name, role and valid dtypes."""
    return [
        (name, role, _DTYPES.get(name.split(".")[1], FLOAT_DTYPES))
        for name, role in kernel.operands.items()
    ]


def check_operand_metadata(kernel: Kernel, dim: int, inputs: Record) -> None:
    """Checks each input's shape, dtype and device against its role and the first operand."""
    x = require_tensor(inputs[0])
    shape, device = tuple(x.shape), x.device
    if not 0 <= dim < len(shape):
        raise RuntimeError(f"{kernel.name} needs a dimension {dim}, got shape {shape}. {_HINT}")
    for t, (name, role, dtypes) in zip(inputs, _list_requirements(kernel)):  # noqa: B905
        if t is None:
            continue
        if role is Role.ELEMENT:
            is_valid = t is x or t.shape == shape
        elif role is Role.ROW:
            is_valid = t.shape in (shape[:dim] + shape[dim + 1 :], ())
        else:
            is_valid = t.shape == ((shape[dim],) if role is Role.CLASS else ())
        if not is_valid or t.dtype not in dtypes or t.device != device:
            raise RuntimeError(
                f"{name} does not match {kernel.name} of shape {shape} on {device}: it is "
                f"{t.dtype} of shape {tuple(t.shape)} on {t.device}. {_HINT}"
            )


def check_shape(name: str, t: Tensor, forward_shape: torch.Size) -> None:
    """Detects a change that is consistent with the other saved tensors, such as more classes."""
    if t.shape != forward_shape:
        raise RuntimeError(
            f"{name} had shape {tuple(forward_shape)} in forward, "
            f"and has {tuple(t.shape)} in backward"
        )


def get_extent(t: Tensor) -> int:
    """Returns the bytes from the start of its first element to the end of its last."""
    if t.is_contiguous():  # which includes every empty tensor
        return t.nbytes
    strides = t.stride()
    return (sum(map(operator.mul, t.shape, strides)) - sum(strides) + 1) * t.itemsize


def check_storage(t: Tensor) -> None:
    required_bytes, storage_bytes = (
        t.storage_offset() * t.itemsize + get_extent(t),
        t.untyped_storage().nbytes(),
    )
    if t.numel() and storage_bytes < required_bytes:
        raise RuntimeError(
            f"a {t.dtype} tensor of shape {tuple(t.shape)} needs a storage of {required_bytes} "
            f"bytes, and has one of {storage_bytes}. Was its memory freed while it was in use?"
        )


def check_extents(extents: Iterable[Extent], tensors: Sequence[Any]) -> None:
    """`check_storage` for tensors whose layouts are known."""
    for index, itemsize, size in extents:
        t = tensors[index]
        if t.untyped_storage().nbytes() < t.storage_offset() * itemsize + size:
            check_storage(t)


def get_extents(tensors: Sequence[Tensor | None]) -> list[Extent]:
    return [(index, t.itemsize, get_extent(t)) for index, t in enumerate(tensors) if t is not None]


def check_storages(tensors: Sequence[Tensor | None]) -> None:
    """For saved tensors that PyTorch's operators will read, since those do not check either."""
    for t in tensors:
        if t is not None and select_dispatch_path((t,)) is EAGER:
            check_storage(t)
