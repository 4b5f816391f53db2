"""Selects the cheapest of three dispatch paths that PyTorch's current mode supports.

A custom operator alone would cost several times as much per call, and silently return zeros under
`torch.func.jvp`.
"""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from . import torch_private


class DispatchPath(enum.Enum):
    EAGER = enum.auto()  # an autograd Function, or the bare launch
    CUSTOM_OP = enum.auto()  # for torch.compile, fake tensors and dispatch modes
    DECOMPOSITION = (
        enum.auto()
    )  # plain PyTorch, for torch.func, forward mode, export and subclasses


EAGER, CUSTOM_OP, DECOMPOSITION = (
    DispatchPath.EAGER,
    DispatchPath.CUSTOM_OP,
    DispatchPath.DECOMPOSITION,
)
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


def select_dispatch_path(tensors: Sequence[Tensor | None]) -> DispatchPath:
    if torch_private.is_transform_active():
        return DECOMPOSITION
    if torch.compiler.is_compiling():
        return DECOMPOSITION if torch_private.is_exporting() else CUSTOM_OP
    if torch.jit.is_tracing():
        return DECOMPOSITION
    for t in tensors:
        if t is None:
            continue
        if type(t) not in ORDINARY_TYPES:
            return CUSTOM_OP if torch_private.is_tracer(t) else DECOMPOSITION
        if not torch_private.has_plain_storage(t):
            return DECOMPOSITION
    return CUSTOM_OP if torch_private.is_dispatch_mode_active() else EAGER


def is_traced() -> bool:
    """Shapes may then be symbolic, and no cache may be used."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for t in tensors:
            if t is not None and t.requires_grad:
                return True
    return False
