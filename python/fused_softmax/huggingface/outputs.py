"""Inspects and extends the output of a model's `forward`: a `ModelOutput`, a tuple or a tensor."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..functional.token_stats import TokenStats


def has_logits(output: Any, tuple_index: int) -> bool:
    """A tuple has its logits at `tuple_index`: 1 after a loss, and otherwise 0."""
    if isinstance(output, dict):
        output = output.get("logits")
    elif isinstance(output, tuple):
        output = output[tuple_index] if len(output) > tuple_index else None
    return isinstance(output, Tensor) and output.ndim > 1


def register_backward_hooks(output: Any, hook: Callable[[Tensor], None]) -> None:
    """Registers `hook` on each tensor in `output` that has a `grad_fn`."""
    if isinstance(output, TokenStats):
        output = output.log_probs, output.entropy
    if isinstance(output, (dict, list, tuple)):
        for item in output.values() if isinstance(output, dict) else output:
            register_backward_hooks(item, hook)
    elif isinstance(output, Tensor) and output.grad_fn is not None:
        output.register_hook(hook)


def add_token_stats(output: Any, stats: TokenStats) -> Any:
    """Returns `output` with `stats` as its last field, key or element."""
    if not isinstance(output, dict):
        return (*output, stats) if isinstance(output, (tuple, list)) else (output, stats)
    if dataclasses.is_dataclass(output):
        return _make_output_class(type(output))(**output, token_stats=stats)
    return output | {"token_stats": stats}


@functools.cache
def _make_output_class(base: type) -> type:
    """DDP rebuilds a `ModelOutput` by passing its keys to the class, so each must be a field."""

    def reduce_output(output: Any) -> tuple[Any, ...]:
        """Pickle cannot import a class that is created at run time."""
        fields = dict(output)
        stats = fields.pop("token_stats")
        return add_token_stats, (base(**fields), stats)

    return dataclasses.make_dataclass(
        f"{base.__name__}WithTokenStats",
        [("token_stats", TokenStats | None, dataclasses.field(default=None))],
        bases=(base,),
        namespace={"__reduce__": reduce_output, "__module__": base.__module__},
    )
