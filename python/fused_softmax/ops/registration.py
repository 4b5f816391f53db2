"""Registers a typed function as `torch.ops.fused_softmax.<name>`.

An operator's arguments are flat, so each record among the function's parameters becomes its fields.
Dynamo traces that operator, and the compiler then decomposes it into `<name>_launch`. That one has
no autograd layer, which makes a call from compiled code cheaper.
"""

import hashlib
import itertools
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels import reference

from ..runtime.call_cache import Call, cache_call, lookup_call
from ..runtime.dispatch import needs_grad

# The disk cache of torch.compile is keyed by the traced operators, not by their decompositions.
# So their overload name is a hash of the source, or an upgrade would load the old version's graphs.
_SOURCES = [
    path
    for package in (Path(__file__).parents[1], Path(reference.__file__).parent)
    for path in sorted(package.rglob("*.py"))
]
SOURCE_REVISION = "r" + hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]

_LIBRARY = torch.library.Library("fused_softmax", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


def register_operator(
    name: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    gradients: Callable[..., Sequence[Tensor | None]] | None = None,
    not_differentiable: Sequence[str] = (),
) -> Callable[..., Any]:
    """`compute` returns the result, or a `Call` that computes it from the flat tensor arguments.

    Such a call is cached, and its tensor parameters must come first. `fake` has the same parameters
    and only allocates the result.

    `save(ctx, result, *arguments)` and `gradients(ctx, *grads)` implement the autograd Function.
    The gradients are those of the leading flat arguments. `not_differentiable` names fields of the
    result.
    """
    parameter_types = typing.get_type_hints(compute)
    result_type = parameter_types.pop("return")
    if returns_call := result_type is Call:
        result_type = typing.get_type_hints(fake)["return"]
    schema, unflatten = _make_schema(parameter_types, result_type), _make_unflatten(parameter_types)
    launch = _define_operator(f"{name}_launch", "", schema)
    tensor_count = schema.partition("->")[0].count("Tensor")

    def run(*flat: Any) -> Any:
        if not returns_call:
            return compute(*unflatten(flat))
        tensors = flat[:tensor_count]
        key = (name, *flat[tensor_count:]), tensors
        if (call := lookup_call(key)) is None:
            call = compute(*unflatten(flat))
            cache_call(key, call, tensors)
        return call.run(tensors)[0] if result_type is Tensor else call.run(tensors)

    _LIBRARY.impl(launch, run, "CompositeExplicitAutograd")
    torch.library.register_fake(launch, lambda *flat: fake(*unflatten(flat)), lib=_LIBRARY)

    def forward(ctx: Any, *flat: Any) -> Any:
        assert save is not None
        outputs = launch(*flat)
        result = outputs if result_type is Tensor else result_type._make(outputs)
        save(ctx, result, *unflatten(flat))
        constants = [getattr(result, field) for field in not_differentiable]
        ctx.mark_non_differentiable(*[t for t in constants if t is not None])
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        assert gradients is not None
        input_grads = iter(gradients(ctx, *grads))
        return tuple(next(input_grads, None) for _ in ctx.needs_input_grad)

    # Users see this name as `grad_fn`, with the suffix "Backward".
    class_name = name.removesuffix("_forward").title().replace("_", "") + "Operator"
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(class_name, (torch.autograd.Function,), methods)

    def run_with_autograd(*flat: Any) -> Any:
        if save and needs_grad([t for t in flat if isinstance(t, Tensor)]):
            return function.apply(*flat)
        return launch(*flat)

    operator = _define_operator(name, SOURCE_REVISION, schema)
    _LIBRARY.impl(operator, run_with_autograd, "CompositeImplicitAutograd")
    return operator


def _list_fields(name: str, annotation: Any) -> dict[str, str]:
    """Returns the schema type of a parameter, or of each field if it is a record."""
    if annotation in _SCHEMA_TYPES:
        return {name: _SCHEMA_TYPES[annotation]}
    hints = typing.get_type_hints(annotation)
    return {f"{name}_{field}": _SCHEMA_TYPES[hint] for field, hint in hints.items()}


def _make_schema(parameter_types: dict[str, Any], result_type: Any) -> str:
    arguments = [
        f"{schema_type} {field}"
        for name, annotation in parameter_types.items()
        for field, schema_type in _list_fields(name, annotation).items()
    ]
    return f"({', '.join(arguments)}) -> ({', '.join(_list_fields('out', result_type).values())})"


def _make_unflatten(parameter_types: dict[str, Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function that builds the parameters' values from the flat arguments."""
    sizes = [len(_list_fields(*parameter)) for parameter in parameter_types.items()]
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    selectors = [
        (None, start) if annotation in _SCHEMA_TYPES else (annotation, slice(start, end))
        for annotation, (start, end) in zip(parameter_types.values(), bounds, strict=True)
    ]
    return lambda flat: [
        tuple.__new__(record, flat[index]) if record else flat[index] for record, index in selectors
    ]


def _define_operator(name: str, overload: str, schema: str) -> Any:
    _LIBRARY.define(f"{name}.{overload}{schema}" if overload else name + schema)
    return getattr(getattr(torch.ops.fused_softmax, name), overload or "default")
