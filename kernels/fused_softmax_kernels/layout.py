"""Views tensors of any rank and strides as rows of classes, without copying them.

An operand is named by its record's parameter and its field, such as "logits.x". This code runs for
each new shape, so `Operands` caches all that depends only on the dtypes.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from .signatures import FIELD_NAMES, Kernel, Record, Role


@dataclasses.dataclass(frozen=True, eq=False)
class Operands:
    """The operands of a call that are not None, in order. The first defines the shape."""

    roles: dict[str, Role]
    dtypes: dict[str, torch.dtype]
    elementwise: tuple[str, ...]  # those with one value per element
    select_tensors: Callable[[Record], tuple[Tensor, ...]]  # from the concatenated records

    @property
    def use_float64(self) -> bool:
        """Whether the compute dtype is float64 rather than float32."""
        return torch.float64 in self.dtypes.values()


class Axis(NamedTuple):
    size: int
    strides: dict[str, int]  # by operand, in elements


class Layout(NamedTuple):
    """A row is identified by one index on `inner` and one on each of the `outer` axes."""

    outer: tuple[Axis, ...]
    inner: Axis
    classes: Axis
    row_count: int
    operands: Operands
    in_place: bool

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return self.operands.dtypes

    @property
    def elementwise(self) -> tuple[str, ...]:
        return self.operands.elementwise

    @property
    def use_float64(self) -> bool:
        return self.operands.use_float64

    @property
    def primary_operand(self) -> str:
        return self.operands.elementwise[0]

    @property
    def is_column_major(self) -> bool:
        """Whether rows, not classes, are adjacent in memory, as on an inner dimension."""
        name = self.primary_operand
        return self.inner.strides[name] == 1 and self.classes.strides[name] != 1

    def has_field(self, field: str) -> bool:
        """Whether this field is present in any record. Raises if no kernel declares it."""
        if field not in FIELD_NAMES:
            raise KeyError(f"no kernel has a field {field!r}")
        return any(name.endswith(f".{field}") for name in self.dtypes)


@functools.cache
def _make_operands(kernel: Kernel, *dtypes: torch.dtype | None) -> Operands:
    present_dtypes = {name: d for name, d in zip(kernel.operands, dtypes, strict=True) if d}
    return Operands(
        {name: kernel.operands[name] for name in present_dtypes},
        present_dtypes,
        tuple(name for name in present_dtypes if kernel.operands[name] is Role.ELEMENT),
        operator.itemgetter(*(index for index, dtype in enumerate(dtypes) if dtype)),
    )


def _get_expanded_strides(t: Tensor, role: Role, dim: int, ndim: int) -> tuple[int, ...]:
    """Returns the strides that `t` would have if it were expanded to the logits' shape."""
    strides = t.stride()
    if role is Role.ELEMENT or role is Role.TOP_K:
        return strides
    if role is Role.CLASS:
        return (0,) * dim + strides + (0,) * (ndim - dim - 1)
    return (*strides[:dim], 0, *strides[dim:]) if strides else (0,) * ndim


def _get_memory_order(axis: tuple[int, tuple[int, ...]]) -> float:
    return -(axis[1][0] or math.inf)


def make_layout(kernel: Kernel, dim: int, records: Sequence[Record]) -> Layout:
    """Sorts the row dimensions by the first operand's strides, and merges contiguous ones."""
    fields = sum(records, ())
    operands = _make_operands(kernel, *[None if t is None else t.dtype for t in fields])
    tensors = operands.select_tensors(fields)
    shape, roles, zero_strides = tensors[0].shape, operands.roles, (0,) * len(tensors)
    expanded = map(_get_expanded_strides, tensors, roles.values(), repeat(dim), repeat(len(shape)))
    axes = list(zip(shape, zip(*expanded)))  # noqa: B905
    class_count, class_strides = axes.pop(dim)

    row_axes: list[tuple[int, tuple[int, ...]]] = []
    row_count = 1
    for size, strides in sorted([axis for axis in axes if axis[0] > 1], key=_get_memory_order):
        row_count *= size
        if row_axes and row_axes[-1][1] == tuple(map(size.__mul__, strides)):
            size *= row_axes.pop()[0]
        row_axes.append((size, strides))
    class_axis = class_count, class_strides if class_count > 1 else zero_strides
    *outer, inner, classes = [
        Axis(size, dict(zip(roles, strides)))  # noqa: B905
        for size, strides in (*(row_axes or [(1, zero_strides)]), class_axis)
    ]
    in_place = not {*map(id, records[0])}.isdisjoint([id(t) for t in records[-1] if t is not None])
    return Layout(tuple(outer), inner, classes, row_count, operands, in_place)
