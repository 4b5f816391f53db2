"""A backward pass through an operation's decomposition, for double backward and transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import DECOMPOSITION, EAGER, DispatchPath, select_dispatch_path
from ..runtime.operand_checks import check_storages
from ..runtime.torch_private import Function

Tensors = Sequence[Tensor | None]


def needs_decomposition(dispatch_path: DispatchPath) -> bool:
    """For a backward pass, in which gradients are enabled only under `create_graph`."""
    return dispatch_path is DECOMPOSITION or torch.is_grad_enabled()


def differentiate_decomposition(
    decomposition: Callable[..., Tensors],
    inputs: Tensors,
    needs_input_grad: Sequence[bool],
    grads: Tensors,
    run_kernels: Callable[[], Tensors],
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `inputs`, given one or None for each result of `decomposition`.

    `run_kernels` returns the same values where gradients are disabled. In eager mode it provides
    them, and the decomposition's graph, which saves many tensors of the logits' size, is built only
    if they are differentiated.
    """
    if select_dispatch_path((*inputs, *grads)) is not EAGER:
        return _differentiate(decomposition, inputs, needs_input_grad, grads)

    def compute_gradients(*tensors: Tensor | None) -> Tensors:
        saved_inputs, saved_grads = tensors[:input_count], tensors[input_count:]
        return _differentiate(decomposition, saved_inputs, needs_input_grad, saved_grads)

    input_count = len(inputs)
    return GradientFunction.apply(run_kernels, compute_gradients, *inputs, *grads)


class GradientFunction(Function):
    """A backward pass on the kernels, whose own backward pass goes through the decomposition."""

    @staticmethod
    def forward(
        ctx: Any,
        run_kernels: Callable[[], Tensors],
        compute_gradients: Callable[..., Tensors],
        *tensors: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(*tensors)
        ctx.compute_gradients = compute_gradients
        ctx.set_materialize_grads(False)
        return tuple(run_kernels())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _, _, *needs_input_grad = ctx.needs_input_grad
        return (
            None,
            None,
            *_differentiate(ctx.compute_gradients, ctx.saved_tensors, needs_input_grad, grads),
        )


def _differentiate(
    decomposition: Callable[..., Tensors],
    inputs: Tensors,
    needs_input_grad: Sequence[bool],
    grads: Tensors,
) -> tuple[Tensor | None, ...]:
    check_storages(inputs)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without aliases, an input that was computed from another would add to its gradient twice.
        aliases = {
            i: t.view_as(t) for i, t in enumerate(inputs) if t is not None and needs_input_grad[i]
        }
        results = decomposition(*(aliases.get(i, t) for i, t in enumerate(inputs)))
        pairs = [
            (result, grad)
            for result, grad in zip(results, grads, strict=True)
            if result is not None and grad is not None and result.requires_grad
        ]
        if not pairs:
            return (None,) * len(inputs)
        input_grads = torch.autograd.grad(
            [result for result, _ in pairs],
            list(aliases.values()),
            [grad for _, grad in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    return tuple(map(dict(zip(aliases, input_grads, strict=True)).get, range(len(inputs))))
