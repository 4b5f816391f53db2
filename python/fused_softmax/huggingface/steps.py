"""The operations between a head and its loss that the fused loss can absorb.

Each entry of `STEPS` takes a `LogitsExpression` and the arguments of the PyTorch function of that
name. It returns the new expression, or None if it does not support the arguments.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.cross_entropy import cross_entropy, linear_cross_entropy
from ..runtime.dtypes import FLOAT_DTYPES, is_autocast_enabled


class LossOptions(NamedTuple):
    label_smoothing: float = 0.0
    z_loss: float = 0.0


class LogitsExpression(NamedTuple):
    """`outer_scale * tanh(inner_scale * x)`, or `inner_scale * x` if `outer_scale` is None.

    `x` is `F.linear(input, weight, bias)`, or `input` itself if `weight` is None. A LoRA adapter
    adds `F.linear(*low_rank)` to `x`.
    """

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype  # `dtype` and `device` are those of the materialized logits
    device: torch.device
    inner_scale: float = 1.0
    outer_scale: float | None = None
    low_rank: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def from_logits(logits: Tensor) -> "LogitsExpression":
        return LogitsExpression(logits, None, None, logits.dtype, logits.device)

    def make_meta_tensor(self) -> Tensor:
        """Returns a tensor on the meta device with the logits' shape and dtype."""
        class_count = self.input.shape[-1] if self.weight is None else self.weight.shape[0]
        return torch.empty((*self.input.shape[:-1], class_count), dtype=self.dtype, device="meta")

    def map_inputs(self, function: Callable[[Tensor], Tensor]) -> "LogitsExpression":
        """Applies `function` to each operand that has one row per token."""
        low_rank = self.low_rank and (function(self.low_rank[0]), self.low_rank[1])
        return self._replace(input=function(self.input), low_rank=low_rank)

    def evaluate(
        self,
        function: Callable[..., Any],
        linear_function: Callable[..., Any],
        target: Tensor,
        temperature: float | Tensor,
        **keywords: Any,
    ) -> Any:
        """Calls `linear_function` on the head's operands, or `function` on materialized logits."""
        keywords["softcap"] = None if self.outer_scale is None else 1 / self.inner_scale
        if isinstance(temperature, Tensor):  # a 16-bit quotient would round the model's scale
            temperature = temperature.to(torch.promote_types(temperature.dtype, torch.float32))
        keywords["temperature"] = temperature / (self.inner_scale * (self.outer_scale or 1))
        if self.weight is None:
            return function(self.input, target, **keywords)
        keywords.update(linear_bias=self.bias, low_rank=self.low_rank)
        return linear_function(self.input, self.weight, target, **keywords)

    def convert_loss(self, loss: Tensor, target: Tensor) -> Tensor:
        """Returns `loss` with the dtype and device that `F.cross_entropy` would return."""
        if is_autocast_enabled(self.input):
            return loss.to(self.device)
        return loss.to(self.device, torch.promote_types(self.dtype, target.dtype))


def compute_fused_loss(
    logits: LogitsExpression,
    options: LossOptions,
    target: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    weight: Tensor | None,
    label_smoothing: float,
    **settings: Any,
) -> Tensor:
    """Returns `F.cross_entropy`. A nonzero `options.label_smoothing` overrides the argument."""
    device = logits.input.device
    loss = logits.evaluate(
        functools.partial(cross_entropy, dim=-1),
        linear_cross_entropy,
        target.to(device),
        temperature,
        weight=weight if weight is None else weight.to(device),
        label_smoothing=options.label_smoothing or label_smoothing,
        z_loss=options.z_loss,
        **settings,
    )
    return logits.convert_loss(loss, target)


def _is_scale(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _multiply_logits(
    logits: LogitsExpression, factor: Any, **kwargs: Any
) -> LogitsExpression | None:
    if kwargs or not _is_scale(factor):
        return None
    if logits.outer_scale is None:
        return logits._replace(inner_scale=logits.inner_scale * factor)
    return logits._replace(outer_scale=logits.outer_scale * factor)


def _divide_logits(
    logits: LogitsExpression, divisor: Any, **kwargs: Any
) -> LogitsExpression | None:
    return _multiply_logits(logits, 1 / divisor, **kwargs) if _is_scale(divisor) else None


def _apply_tanh(logits: LogitsExpression, **kwargs: Any) -> LogitsExpression | None:
    return logits._replace(outer_scale=1.0) if logits.outer_scale is None and not kwargs else None


def _add_bias(logits: LogitsExpression, bias: Any, **kwargs: Any) -> LogitsExpression | None:
    """Supports a `bias` with one value per class."""
    meta = logits.make_meta_tensor()
    is_linear = logits.weight is not None and logits.outer_scale is None
    if not is_linear or kwargs or not isinstance(bias, Tensor):
        return None
    if not (0 < bias.ndim <= meta.ndim and bias.numel() == bias.shape[-1] == meta.shape[-1]):
        return None
    scaled_bias = (bias.flatten() / logits.inner_scale).to(logits.weight)
    total = scaled_bias if logits.bias is None else logits.bias + scaled_bias
    return logits._replace(bias=total, dtype=torch.promote_types(logits.dtype, bias.dtype))


def add_low_rank_term(logits: LogitsExpression, term: LogitsExpression) -> LogitsExpression | None:
    """Returns `logits + term`, if both are linear. Low-rank terms are concatenated."""
    if logits.weight is None or term.weight is None or term.low_rank is not None:
        return None
    if logits.outer_scale is not None or term.outer_scale is not None:
        return None
    if logits.make_meta_tensor().shape != term.make_meta_tensor().shape:
        return None
    # The linear functions accept a float32 pair on a 16-bit head, which is how PEFT stores it.
    pair_dtype = torch.promote_types(logits.weight.dtype, term.weight.dtype)
    if pair_dtype not in (logits.weight.dtype, torch.float32):
        return None
    device, scale = logits.input.device, term.inner_scale / logits.inner_scale
    input, weight = term.input.to(device, pair_dtype) * scale, term.weight.to(device, pair_dtype)
    if logits.low_rank is not None:
        input = torch.cat([logits.low_rank[0], input], -1)
        weight = torch.cat([logits.low_rank[1], weight], -1)
    dtype = torch.promote_types(logits.dtype, term.dtype)
    logits = logits._replace(low_rank=(input, weight), dtype=dtype)
    return logits if term.bias is None else _add_bias(logits, term.bias * term.inner_scale)


def _convert_logits(
    method: str, logits: LogitsExpression, *args: Any, **kwargs: Any
) -> LogitsExpression | None:
    """Changes only the dtype, the device or the layout."""
    empty = torch.empty(0, dtype=logits.dtype, device=logits.device)
    result = getattr(empty, method)(*args, **kwargs)
    is_supported = result.dtype in FLOAT_DTYPES
    return logits._replace(dtype=result.dtype, device=result.device) if is_supported else None


def _reshape_logits(
    method: str, logits: LogitsExpression, *args: Any, **kwargs: Any
) -> LogitsExpression | None:
    meta = logits.make_meta_tensor()
    reshaped = getattr(meta, method)(*args, **kwargs)
    if reshaped.shape[-1:] != meta.shape[-1:] or reshaped.dtype != meta.dtype:
        return None
    return logits.map_inputs(lambda x: x.reshape(*reshaped.shape[:-1], x.shape[-1]))


def _count_indexed_dims(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return entry is not None and entry is not Ellipsis


def _index_logits(logits: LogitsExpression, index: Any) -> LogitsExpression | None:
    """Supports any index over tokens, and a slice over classes."""
    entries = index if isinstance(index, tuple) else (index,)
    if not all(e is None or e is ... or type(e) in (int, slice, Tensor) for e in entries):
        return None
    indexes_classes = sum(map(_count_indexed_dims, entries)) == logits.input.ndim or any(
        e is ... for e in entries[:-1]
    )
    if not indexes_classes:
        return logits.map_inputs(lambda x: x[entries])
    if not isinstance(classes := entries[-1], slice):
        return None
    if logits.weight is None:
        return logits.map_inputs(lambda x: x[entries])
    indexed = logits.map_inputs(lambda x: x[(*entries[:-1], slice(None))])
    if classes.indices(len(logits.weight)) == (0, len(logits.weight), 1):
        return indexed  # slicing the weight would copy its gradient
    bias = None if logits.bias is None else logits.bias[classes]
    low_rank = indexed.low_rank and (indexed.low_rank[0], indexed.low_rank[1][classes])
    return indexed._replace(weight=logits.weight[classes], bias=bias, low_rank=low_rank)


STEPS: dict[str, Callable[..., LogitsExpression | None]] = {
    **dict.fromkeys(("__mul__", "__rmul__", "mul"), _multiply_logits),
    **dict.fromkeys(("__truediv__", "div"), _divide_logits),
    **dict.fromkeys(("__add__", "__radd__", "add"), _add_bias),
    "tanh": _apply_tanh,
    "__getitem__": _index_logits,
    **{name: functools.partial(_convert_logits, name) for name in ("float", "to", "contiguous")},
    **{name: functools.partial(_reshape_logits, name) for name in ("view", "reshape", "flatten")},
}
