"""The parts of forward and backward that all the linear Functions and operators share."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fused_softmax_kernels.signatures import Record

from ..ops.decomposition_gradients import differentiate_decomposition, needs_decomposition
from ..ops.vocab_parallel import check_decomposable
from ..runtime.dispatch import EAGER, select_dispatch_path
from ..runtime.operand_checks import check_shape, check_storages
from ..runtime.torch_private import Function
from .head import Head, HeadGradMask

# The public names of the fields, where they differ.
_PUBLIC_NAMES = {"hidden": "input", "weight": "linear_weight", "bias": "linear_bias"}
_HEAD_NAMES = tuple(_PUBLIC_NAMES.get(name, name) for name in Head._fields)
_LABEL_NAMES = "target", "target", "weight"


class HeadFunction(Function):
    """A subclass's `forward` calls `save_for_backward`.

    Its last arguments repeat the heads' fields, since autograd does not look inside a record.
    """

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Record:
        grads = run_backward(ctx, *upstream)
        return (None,) * (len(ctx.needs_input_grad) - len(grads)) + tuple(grads)


def save_for_backward(
    ctx: Any,
    inputs: Sequence[Any],
    intermediates: Sequence[Record | Tensor | None],
    settings: Any,
    decompose: Callable[..., Record],
    compute_grads: Callable[..., Record],
) -> None:
    """`inputs` is one or two `Head`s and the `Labels`. `settings` must have a field `shard`.

    `decompose(*inputs, settings)` returns the leading outputs from PyTorch operators.
    `compute_grads(ctx, dispatch_path, upstream, saved)` returns the heads' gradients from the
    kernels, where `saved` is the inputs and then the intermediates. In eager mode it may overwrite
    the latter, so `ctx.is_overwritten` is set for any later backward pass.
    """
    *heads, _ = inputs
    saved = *inputs, *intermediates
    ctx.save_for_backward(*flatten_records(saved))
    ctx.record_types = [type(value) if isinstance(value, tuple) else None for value in saved]
    ctx.shapes = [t is not None and t.shape for t in flatten_records(inputs)]
    ctx.grad_masks = [HeadGradMask(*[t is not None and t.requires_grad for t in h]) for h in heads]
    ctx.settings, ctx.decompose, ctx.compute_grads = settings, decompose, compute_grads
    ctx.is_overwritten = False
    ctx.set_materialize_grads(False)


def run_backward(ctx: Any, *upstream: Tensor | None) -> Record:
    """Returns the gradient of each field of each head, given that of each output."""
    needed, head_count = flatten_records(ctx.grad_masks), len(ctx.grad_masks)
    if all(grad is None for grad in upstream):
        return (None,) * len(needed)
    tensors, names = ctx.saved_tensors, _HEAD_NAMES * head_count + _LABEL_NAMES
    for name, t, shape in zip(names, tensors, ctx.shapes, strict=False):
        if t is not None:
            check_shape(name, t, shape)
    saved = _unflatten_records(tensors, ctx.record_types)
    heads, labels = saved[:head_count], saved[head_count]
    dispatch_path, output_count = select_dispatch_path(upstream), len(upstream)

    def run_kernels() -> Record:
        try:
            return ctx.compute_grads(ctx, dispatch_path, upstream, saved)
        finally:
            ctx.is_overwritten |= dispatch_path is EAGER

    def run_decomposition(*fields: Tensor | None) -> Record:
        aliases = _unflatten_records(fields, [Head] * head_count)
        outputs = ctx.decompose(*aliases, labels, ctx.settings)
        return tuple(outputs) + (None,) * (output_count - len(outputs))

    if not needs_decomposition(dispatch_path):
        return run_kernels()
    check_storages(labels)
    check_decomposable(ctx.settings.shard)
    inputs = flatten_records(heads)
    return differentiate_decomposition(run_decomposition, inputs, needed, upstream, run_kernels)


def flatten_records(values: Iterable[Any]) -> list[Any]:
    return [t for value in values for t in (value if isinstance(value, tuple) else (value,))]


def _unflatten_records(fields: Iterable[Any], record_types: Iterable[Any]) -> list[Any]:
    """A record type of None stands for a single tensor."""
    iterator = iter(fields)
    return [
        cls._make(itertools.islice(iterator, len(cls._fields))) if cls else next(iterator)
        for cls in record_types
    ]
