"""A proxy for a head's logits, which defers computing them.

It records the operations that a model applies between its head and its loss, and `F.cross_entropy`
consumes it. Any other operation materializes the logits and replays the recorded ones.
"""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate

from ..runtime.dtypes import get_matmul_dtype, is_autocast_enabled
from ..runtime.torch_private import get_version, is_inside_function_forward
from .labels import TrackedLabels
from .steps import STEPS, LogitsExpression, LossOptions, add_low_rank_term, compute_fused_loss

# The attributes that a proxy provides without materializing the logits.
_METADATA_ATTRIBUTES = {"shape", "ndim", "dtype", "size", "dim", "numel", "is_floating_point"}
_IN_PLACE_STEPS = {"__imul__": "mul", "__itruediv__": "div", "__iadd__": "add"}
_CROSS_ENTROPY_SIGNATURE = inspect.signature(F.cross_entropy)


@dataclasses.dataclass
class HeadCall:
    """The state that all proxies from one call of a head share."""

    options: LossOptions
    autocast: torch.autocast
    grad_enabled: bool
    pending: list[weakref.ref["DeferredLogits"]] = dataclasses.field(default_factory=list)
    reached_loss: bool = False
    materialized_for: str = ""  # the first operation that needed the logits' values

    @contextlib.contextmanager
    def restore_modes(self) -> Iterator[None]:
        """Enters the head's autocast and grad modes: the first reader may be under `no_grad`."""
        with self.autocast, torch.set_grad_enabled(self.grad_enabled):
            yield


def make_head_call(input: Tensor, options: LossOptions) -> HeadCall:
    device_type = input.device.type
    autocast = torch.autocast(
        device_type, torch.get_autocast_dtype(device_type), is_autocast_enabled(input)
    )
    return HeadCall(options, autocast, torch.is_grad_enabled())


def defer_linear(call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Returns a proxy for `F.linear(hidden, weight, bias)`."""
    expression = LogitsExpression(hidden, weight, bias, get_matmul_dtype(hidden), hidden.device)
    versions = get_version(hidden), get_version(weight)

    def compute_logits() -> Tensor:
        if (get_version(hidden), get_version(weight)) != versions:
            raise RuntimeError(
                "a patched model's logits were first read after its head or hidden states had "
                "changed: pass skip_logits=False to keep them"
            )
        return F.linear(hidden, weight, bias)

    return DeferredLogits(call, expression, compute_logits)


def wrap_logits(logits: Tensor, options: LossOptions) -> Any:
    """Returns a proxy for materialized logits, so that their loss is fused and uses `options`."""
    return _make_proxy(make_head_call(logits, options), logits)


def _make_proxy(call: HeadCall, logits: Tensor) -> "DeferredLogits":
    return DeferredLogits(call, LogitsExpression.from_logits(logits), lambda: logits)


class DeferredLogits:
    """The fused loss reads `expression`. `compute` runs the model's original operations."""

    def __init__(
        self, call: HeadCall, expression: LogitsExpression, compute: Callable[[], Tensor]
    ) -> None:
        self.call, self.expression, self.device = call, expression, expression.device
        self._value: Tensor | Callable[[], Tensor] = compute
        call.pending.append(weakref.ref(self))

    @property
    def is_fully_fused(self) -> bool:
        return self.call.reached_loss and self.expression.weight is not None

    def materialize(self, use: str) -> Tensor:
        """Materializes all live proxies in creation order, because `use` may write in place."""
        if self.call.grad_enabled and is_inside_function_forward():
            raise RuntimeError(
                "a patched model's logits cannot go to a custom autograd Function, which would not "
                "see their gradient: unpatch the model, or use F.cross_entropy"
            )
        call = self.call
        call.materialized_for = call.materialized_for or use
        with call.restore_modes():
            while call.pending:
                if (other := call.pending.pop(0)()) is not None:
                    other._compute_once()
        return self._compute_once()

    def _compute_once(self) -> Tensor:
        if not isinstance(self._value, Tensor):
            self._value = self._value()
            self.expression = LogitsExpression.from_logits(self._value)
        return self._value

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA_ATTRIBUTES:
            return getattr(self.expression.make_meta_tensor(), name)
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.materialize(f"`.{name}`"), name)
        return lambda *args, **kwargs: _apply_function(method, name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply_function(
            function, getattr(function, "__name__", str(function)), args, kwargs or {}
        )

    def __len__(self) -> int:
        return self.expression.make_meta_tensor().shape[0]


@torch.compiler.disable
def _apply_function(
    function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Returns `function(*args, **kwargs)`, where at least one argument is a proxy."""
    if function is F.cross_entropy and (loss := _fuse_cross_entropy(args, kwargs)) is not None:
        return loss
    if args and isinstance(args[0], DeferredLogits):
        logits, *operands = args
        if name in _IN_PLACE_STEPS and _defer_in_place(function, _IN_PLACE_STEPS[name], *args):
            return logits
        if (expression := _extend_expression(logits, name, operands, kwargs)) is not None:

            def replay_step() -> Tensor:
                values = [a._compute_once() if isinstance(a, DeferredLogits) else a for a in args]
                return function(*values, **kwargs)

            return DeferredLogits(logits.call, expression, replay_step)

    source = _find_proxies((args, kwargs))[0]
    args, kwargs = _materialize_proxies((args, kwargs), f"`{name}`")
    result = function(*args, **kwargs)
    class_count = source.expression.make_meta_tensor().shape[-1]

    def wrap_result(t: Any) -> Any:
        """A result with the class dimension, or a slice of it, may still reach the loss."""
        is_logits = isinstance(t, Tensor) and t.is_floating_point() and t.ndim > 0
        keeps_classes = is_logits and (
            class_count in t.shape or (name == "__getitem__" and t.ndim > 1)
        )
        return _make_proxy(source.call, t) if keeps_classes else t

    if name == "__iter__":
        return map(wrap_result, result)
    return (
        type(result)(map(wrap_result, result))
        if type(result) in (tuple, list)
        else wrap_result(result)
    )


def _extend_expression(
    logits: DeferredLogits, name: str, operands: list[Any], kwargs: dict[str, Any]
) -> LogitsExpression | None:
    """Returns the expression after the function `name`, or None if that cannot be deferred."""
    call, others = logits.call, _find_proxies((operands, kwargs))
    # Materialized logits may be modified in place later, so their steps cannot be deferred.
    if call.materialized_for or torch.is_grad_enabled() != call.grad_enabled:
        return None
    if name == "__add__" and others and others[0].call is call:
        return add_low_rank_term(logits.expression, others[0].expression)
    if name in STEPS and not others:
        return STEPS[name](logits.expression, *operands, **kwargs)
    return None


def _defer_in_place(function: Callable[..., Any], step: str, logits: Any, other: Any) -> bool:
    """Defers an in-place `step` if `logits` is the only proxy, so that no view of it exists."""
    if len(logits.call.pending) != 1 or logits.expression.weight is None:
        return False
    if (expression := STEPS[step](logits.expression, other)) is not None:
        compute = logits._value
        logits.expression, logits._value = expression, lambda: function(compute(), other)
    return expression is not None


def _find_proxies(arguments: Any) -> list[DeferredLogits]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return [a for a in leaves if isinstance(a, DeferredLogits)]


def _materialize_proxies(arguments: Any, use: str) -> Any:
    return map_aggregate(
        arguments, lambda a: a.materialize(use) if isinstance(a, DeferredLogits) else a
    )


def _fuse_cross_entropy(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the fused loss, or None if the call must fall back to PyTorch."""
    bound = _CROSS_ENTROPY_SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    logits = arguments.pop("input")
    legacy_options = arguments.pop("size_average"), arguments.pop("reduce")
    if not isinstance(logits, DeferredLogits) or legacy_options != (None, None):
        return None
    arguments = dict(_materialize_proxies(arguments, "a loss"))
    expression, target = logits.expression, arguments.pop("target")
    if expression.input.ndim > 2:  # the classes are then not the last dimension
        values = logits.materialize("a loss over their second dimension")
        expression = LogitsExpression.from_logits(values.movedim(1, -1))
        target = target.movedim(1, -1) if target.ndim == values.ndim else target
    logits.call.reached_loss = True
    is_tracked = isinstance(target, TrackedLabels)
    compute_loss = target.recorder.compute_loss if is_tracked else compute_fused_loss
    with logits.call.autocast:
        return compute_loss(expression, logits.call.options, target, **arguments)


def _make_operator(name: str) -> Callable[..., Any]:
    return lambda *args: _apply_function(getattr(Tensor, name), name, args, {})


# Python looks operators up on the class, where __getattr__ does not see them.
for _name in (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul"),
    *("iadd", "isub", "imul", "itruediv", "rpow"),
    *("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "iter"),
):
    setattr(DeferredLogits, f"__{_name}__", _make_operator(f"__{_name}__"))
