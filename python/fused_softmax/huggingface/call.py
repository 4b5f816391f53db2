"""One call of a patched model with labels, during which the head returns a proxy for its logits."""

import contextlib
import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..runtime.torch_private import (
    get_saved_tensor_hooks,
    has_backward_hooks,
    is_inside_function_forward,
)
from .deferred import DeferredLogits, HeadCall, wrap_logits
from .heads import defer_head, get_fallback_reason, get_forward_name, get_head_path, has_hooks
from .outputs import add_token_stats, has_logits, register_backward_hooks
from .steps import LossOptions
from .token_stats import TokenStatsRecorder


class LabeledCall:
    """Created before `forward`. `finish` takes its output, and `close` must always follow."""

    def __init__(
        self, model: Any, fuse: bool, options: LossOptions, recorder: TokenStatsRecorder | None
    ) -> None:
        self.options, self.recorder, self.thread_id = options, recorder, threading.get_ident()
        self.unsharded_unit: FSDPModule | None = None
        self.checkpoint, self.head_is_checkpointed = _get_checkpoint_state(), False
        self.head_calls: list[HeadCall] = []
        self.head_path = get_head_path(model)
        head = self.head_path[-1]
        self.fuse, self.fallback_reason = fuse, get_fallback_reason(self.head_path)
        self._exit_stack = contextlib.ExitStack()
        self.close = self._exit_stack.close
        if fuse and not self.fallback_reason:
            self._exit_stack.enter_context(_replace_forward(head, self._defer_head))
        # No other hook may receive a proxy, and backward hooks are set up after all forward hooks.
        self.head_is_hooked = not any(map(has_backward_hooks, self.head_path))
        self.head_was_called = False
        if self.head_is_hooked:
            outermost = next((m for m in self.head_path if has_hooks(m)), head)
            self._exit_stack.enter_context(outermost.register_forward_hook(self._wrap_head_output))

    def _should_bypass(self) -> bool:
        """Whether another thread calls the head, or backward will recompute it unpatched."""
        if threading.get_ident() != self.thread_id:
            return True
        is_checkpointed = _get_checkpoint_state() != self.checkpoint
        self.head_is_checkpointed |= is_checkpointed
        return is_checkpointed

    def _defer_head(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(original, *args, **kwargs)
        if self._should_bypass():
            return forward()
        return defer_head(self.head_path[-1], forward, self.options)

    @torch.compiler.disable
    def _wrap_head_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        self.head_was_called |= threading.get_ident() == self.thread_id
        if self._should_bypass():
            return None
        if isinstance(output, DeferredLogits):
            self._unshard_head()
        elif type(output) is Tensor:
            output = wrap_logits(output, self.options)
        else:
            return None
        self.head_calls.append(output.call)
        return output

    def _unshard_head(self) -> None:
        """Gathers the head's weights again if FSDP2 has freed them. Backward reshards them."""
        unit = next((m for m in reversed(self.head_path) if isinstance(m, FSDPModule)), None)
        if unit is not None and any(
            isinstance(p, DTensor) for p in self.head_path[-1].parameters()
        ):
            unit.unshard()
            self.unsharded_unit = unit
            if not torch.is_grad_enabled():
                self._exit_stack.callback(unit.reshard)

    def finish(self, output: Any) -> tuple[Any, str]:
        """Returns the output without proxies, and the reason if fusion was requested but failed."""
        output = _resolve_proxies(output)
        uses = [call.materialized_for for call in self.head_calls if call.materialized_for]
        reason = f"its forward needs them for {uses[0]}" if uses else ""
        is_applied = any(call.reached_loss for call in self.head_calls)
        if self.head_is_checkpointed:
            is_applied, reason = False, "its head runs inside a checkpoint"
        elif not is_applied:
            reason = "its loss is not F.cross_entropy of its head's logits"
        reason = self.fallback_reason or reason
        if self.head_is_hooked and not self.head_was_called:
            reason = "its forward does not call its head"
        if any(self.options) and not is_applied:
            raise RuntimeError(f"cannot apply label_smoothing or z_loss here: {reason}")
        if self.recorder is not None:
            if not self.recorder.records:
                reason = reason if not is_applied else "its loss's targets are not its labels"
                raise RuntimeError(f"cannot compute token_stats for this model: {reason}")
            output = add_token_stats(output, self.recorder.collect_stats())
        if (unit := self.unsharded_unit) is not None:  # another call may reshard it before backward
            register_backward_hooks(output, lambda grad: cast(None, unit.unshard()))
        # A forward that bypasses the head may have a chunked loss of its own, as TRL's does.
        computed_logits = self.head_was_called or has_logits(output, tuple_index=1)
        return output, reason if self.fuse and computed_logits else ""


def _get_checkpoint_state() -> object:
    """Returns a value that changes inside a reentrant or non-reentrant checkpoint."""
    return get_saved_tensor_hooks(), is_inside_function_forward()


@contextlib.contextmanager
def _replace_forward(head: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` receives the original `forward`, then the call's arguments."""
    name = get_forward_name(head)
    original, is_instance_attribute = getattr(head, name), name in vars(head)
    setattr(head, name, torch.compiler.disable(functools.partial(replacement, original)))
    try:
        yield
    finally:
        setattr(head, name, original) if is_instance_attribute else delattr(head, name)


def _resolve_proxies(value: Any) -> Any:
    """Replaces fully fused proxies with None and removes their keys. Materializes the others."""
    if isinstance(value, DeferredLogits):
        return None if value.is_fully_fused else value.materialize("its output")
    if isinstance(value, (tuple, list)):
        items = list(map(_resolve_proxies, value))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    # A ModelOutput keeps each field both as an item and as an attribute.
    has_fields = dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
    if has_fields:
        vars(value).update({name: _resolve_proxies(field) for name, field in vars(value).items()})
    if isinstance(value, dict):
        base_class: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        for key, item in list(value.items()):
            if (new := _resolve_proxies(item)) is None and item is not None:
                base_class.__delitem__(value, key)
            elif new is not item:
                base_class.__setitem__(value, key, new)
    return value
