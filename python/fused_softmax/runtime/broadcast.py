"""Views of arguments that broadcast, in the shapes that the kernels' records declare."""

from collections.abc import Sequence

from torch import Tensor

from fused_softmax_kernels.signatures import Kernel, Record, Role, require_tensor


def broadcast_to_rows(t: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Returns a view of `t` with `shape` minus `dim`.

    `t` has that shape already, or broadcasts to `shape` with size 1 in `dim`. Not for traced
    code, where comparing the shapes would add a guard.
    """
    before, after = tuple(shape[:dim]), tuple(shape[dim + 1 :])
    return t if t.shape == before + after else t.expand(*before, 1, *after).squeeze(dim)


def broadcast_operands(kernel: Kernel, dim: int, arguments: Record) -> Record:
    """Returns the leading operands of `kernel`, given `arguments` that broadcast to them."""
    shape, operands = require_tensor(arguments[0]).shape, []
    for t, role in zip(arguments, kernel.operands.values()):  # noqa: B905
        if t is not None and role is Role.ROW:
            t = broadcast_to_rows(t, shape, dim)
        elif t is not None and role is Role.ELEMENT and t.shape != shape:
            t = t.expand(shape)
        operands.append(t)
    return tuple(operands)
