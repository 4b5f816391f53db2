"""Backward for a sum whose gradients forward has computed: it only scales them."""

from torch import Tensor

from ..ops.registration import register_operator
from ..runtime.dispatch import EAGER, DispatchPath
from .head import Head, HeadGrads
from .matmul import scale_into


def get_saved_grads(output: object, prefix: str = "d_") -> HeadGrads:
    """Returns the gradients in an operator's flat `output`, such as its field `d_hidden`."""
    return HeadGrads(*[getattr(output, prefix + name) for name in HeadGrads._fields])


def scale_grads(
    head: Head, grads: HeadGrads, factor: Tensor, dispatch_path: DispatchPath
) -> HeadGrads:
    """Returns `grads * factor` in the dtypes of `head`.

    In eager mode, overwrites each tensor of `grads` that already has that dtype.
    """
    if dispatch_path is not EAGER:
        return HeadGrads(*_SCALE_OPERATOR(*head, *grads, factor))

    def scale_grad(t: Tensor | None, grad: Tensor | None) -> Tensor | None:
        if t is not None and grad is not None and grad.dtype == t.dtype:
            return grad.data.mul_(factor)  # without `.data`, a second backward pass would raise
        return _copy_scaled(t, grad, factor)

    return HeadGrads(*map(scale_grad, head, grads))


def _copy_scaled_grads(head: Head, grads: HeadGrads, factor: Tensor) -> HeadGrads:
    return HeadGrads(*[_copy_scaled(t, grad, factor) for t, grad in zip(head, grads, strict=True)])


def _copy_scaled(t: Tensor | None, grad: Tensor | None, factor: Tensor) -> Tensor | None:
    return None if t is None or grad is None else scale_into(t.new_empty(t.shape), grad, factor)


_SCALE_OPERATOR = register_operator(
    "scale_head_gradients",
    _copy_scaled_grads,
    lambda head, grads, factor: head.allocate_grads([grad is not None for grad in grads]),
)
