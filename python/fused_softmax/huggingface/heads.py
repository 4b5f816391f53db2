"""Decides whether a head's logits can be deferred, and defers them.

A head is an `nn.Linear`, or a PEFT adapter around one. Its own `forward` runs, so PEFT decides
which adapters are active, merged or disabled, and applies their dropout.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from ..runtime.torch_private import get_forward_hooks, has_backward_hooks
from .deferred import DeferredLogits, HeadCall, defer_linear, make_head_call
from .steps import LossOptions

_FSDP2_MODULE = "torch.distributed.fsdp"
# For each supported adapter class, its children whose outputs have one value per class.
_OUTPUT_LAYER_NAMES = {
    "peft.tuners.lora.layer.Linear": ("base_layer", "lora_B"),
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer": ("base_layer",),
    "peft.utils.other.ModulesToSaveWrapper": ("original_module", "modules_to_save"),
    "peft.utils.other.TrainableTokensWrapper": ("token_adapter",),
}


def get_head_path(model: Any) -> list[nn.Module]:
    """Returns the modules from a child of `model` down to its head."""
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[: i + 1])) for i in range(len(parts))]


def has_hooks(module: nn.Module) -> bool:
    """Excludes FSDP2's hooks, which skip any output that is not a tensor."""
    hook_modules = [getattr(hook, "__module__", None) or "" for hook in get_forward_hooks(module)]
    return has_backward_hooks(module) or not all(n.startswith(_FSDP2_MODULE) for n in hook_modules)


def get_forward_name(module: nn.Module) -> str:
    """Under `device_map`, Accelerate moves the input and the weight, then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def get_fallback_reason(head_path: list[nn.Module]) -> str:
    """Returns why the head's logits must be materialized, or an empty string."""
    head = head_path[-1]
    layers = list(_iterate_output_layers(head))
    for layer in layers:
        name, forward = _get_class_name(layer), getattr(layer, get_forward_name(layer))
        if type(layer).forward is not nn.Linear.forward and name not in _OUTPUT_LAYER_NAMES:
            return f"its head {'is' if layer is head else 'wraps'} a {name}, not an nn.Linear"
        if getattr(forward, "__func__", None) is not type(layer).forward:
            return "its head's forward has been replaced"
        for adapter, variant in vars(layer).get("lora_variant", {}).items():
            if adapter in layer.active_adapters and not (layer.merged or layer.disable_adapters):
                return f"its head's adapter is a {type(variant).__name__}, not plain LoRA"
    # FSDP2's hooks count inside the head: they free a weight before the adapter has added it.
    is_adapter_hooked = any(get_forward_hooks(m) or has_backward_hooks(m) for m in layers[1:])
    if is_adapter_hooked or any(map(has_hooks, head_path)):
        return "a hook on its head, or a global module hook, must see them"
    return ""


def defer_head(head: Any, forward: Callable[[], Any], options: LossOptions) -> Any:
    """Runs the head's `forward`. Returns a proxy, or a tensor if the logits were materialized."""
    layers = [m for m in _iterate_output_layers(head) if isinstance(m, nn.Linear)]
    with _DeferLinearMode({layer.weight.shape[0] for layer in layers}, options):
        output = forward()
    if isinstance(output, DeferredLogits) and not output.call.materialized_for:
        # The model cannot reach an adapter's intermediate proxies.
        output.call.pending = [weakref.ref(output)]
    return output


class _DeferLinearMode(TorchFunctionMode):
    """Makes `F.linear` return a proxy if its number of output features is in `class_counts`."""

    def __init__(self, class_counts: set[int], options: LossOptions) -> None:
        super().__init__()
        self.class_counts, self.options = class_counts, options
        self.call: HeadCall | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_materializing = self.call is not None and self.call.materialized_for
        if function is F.linear and not is_materializing:
            function = self._defer_linear
        return function(*args, **(kwargs or {}))

    def _defer_linear(self, input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
        is_plain = isinstance(input, Tensor) and type(weight) in (nn.Parameter, Tensor)
        if not is_plain or weight.shape[0] not in self.class_counts:
            return F.linear(input, weight, bias)
        self.call = self.call or make_head_call(input, self.options)
        return defer_linear(self.call, input, weight, bias)


def _get_class_name(module: nn.Module) -> str:
    """Skips the subclass that FSDP2 creates for a sharded module."""
    base = next(c for c in type(module).__mro__ if not issubclass(c, FSDPModule))
    return f"{base.__module__}.{base.__name__}"


def _iterate_output_layers(layer: Any) -> Iterator[Any]:
    """Yields `layer`, then each module inside it that would return a proxy."""
    yield layer
    for name in _OUTPUT_LAYER_NAMES.get(_get_class_name(layer), ()):
        child = getattr(layer, name)
        for module in child.values() if isinstance(child, nn.ModuleDict) else [child]:
            yield from _iterate_output_layers(module)
