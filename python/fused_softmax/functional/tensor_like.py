"""Dispatches a public function to a non-tensor argument that has `__torch_function__`.

`torch.fx.symbolic_trace` then records one node, and a patched model's deferred logits are computed.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


def has_tensor_like(*arguments: Any) -> bool:
    return has_torch_function(arguments) and any(map(_is_tensor_like, arguments))


def dispatch_tensor_like(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`arguments` is `locals()`, before `function` has assigned any variable."""
    bound = inspect.signature(function).bind(**arguments)
    tensor_likes = tuple(filter(_is_tensor_like, flatten_pairs(arguments.values())))
    return handle_torch_function(function, tensor_likes, *bound.args, **bound.kwargs)


def flatten_pairs(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if type(value) is tuple else (value,))]


def _is_tensor_like(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(type(value), "__torch_function__")
