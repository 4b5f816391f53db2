"""Every use of a PyTorch name that is not public.

Each has no public equivalent, or one that would add over a microsecond to a call. Each is looked up
when it is used, so a PyTorch that lacks one can still import this package.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


class Function(torch.autograd.Function):
    """Its `apply` skips PyTorch's wrapper, which handles only what the dispatch path excludes."""

    def __init_subclass__(cls) -> None:
        cls.apply = super(torch.autograd.Function, cls).apply  # type: ignore[misc]


def get_cpu_allocator() -> Callable[..., Tensor]:
    """Takes a shape, strides and a dtype. Inductor's code uses it, to bypass the dispatcher."""
    return torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def get_cuda_allocator() -> Callable[..., Tensor]:
    """As `get_cpu_allocator`, on the current CUDA device."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def make_tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns Dynamo's guard, which checks whether other tensors match `tensors`.

    It compares types, shapes, strides, dtypes, devices, `requires_grad` and dispatch keys. Those
    include the thread's, so autocast, `torch.func` and tracing all fail it. So does one
    tensor that is passed twice.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(t.shape) for t in tensors],
        dynamic_dims_strides=[list(t.stride()) for t in tensors],
    ).check


def is_unguarded_mode_active() -> bool:
    """Whether a mode is active that a tensor guard can miss: forward mode or a dispatch mode."""
    return forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack() > 0


def get_storage_use_count(storage: torch.UntypedStorage) -> int:
    """Counts each tensor that views `storage`, and its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_transform_active() -> bool:
    """Whether this is inside `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def get_saved_tensor_hooks() -> object:
    """Returns the innermost pair of hooks, such as a non-reentrant checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def get_version(t: Tensor) -> int:
    """Returns the counter that each in-place operation increments."""
    return 0 if t.is_inference() else t._version


def is_exporting() -> bool:
    # On PyTorch 2.11 the function is true under torch.compile too. The flag behind it is right.
    flag: bool = getattr(torch.compiler, "_is_exporting_flag", True)
    return flag and torch.compiler.is_exporting()


def has_plain_storage(t: Tensor) -> bool:
    """Autograd's batched gradients and zero gradients have no memory, and a view may be negated."""
    return torch._C._has_storage(t) and not (t._is_zerotensor() or t.is_neg())


def is_tracer(t: Tensor) -> bool:
    """Whether it is one of the tensors that PyTorch's compiler traces with."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return isinstance(t, FakeTensor | FunctionalTensor)


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def get_process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that receive the output of `module`, including global ones."""
    return [*module._forward_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    module_globals = nn.modules.module
    global_hooks = (
        module_globals._global_backward_hooks or module_globals._global_backward_pre_hooks
    )
    return bool(global_hooks or module._backward_hooks or module._backward_pre_hooks)


def is_inside_function_forward() -> bool:
    """An autograd Function's forward, unlike `no_grad`, also disables forward mode."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# The method by which nn.DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"
