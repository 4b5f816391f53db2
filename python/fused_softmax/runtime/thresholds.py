"""The sizes below which PyTorch's operator takes less time than the launch overhead."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .backends import state
from .dtypes import FLOAT_DTYPES, HALF_DTYPES

# In elements. The CPU's are measured, and keyed by (too few adjacent elements for PyTorch to
# vectorize, needs autograd). The GPU's are not measured.
CPU_THRESHOLDS = {
    (True, False): 1 << 10,
    (True, True): 1 << 11,
    (False, False): 1 << 15,
    (False, True): 200_000,
}
MAX_CPU_NATIVE_CLASSES = 1 << 16
_MIN_CPU_THRESHOLD, _MAX_CPU_THRESHOLD = min(CPU_THRESHOLDS.values()), max(CPU_THRESHOLDS.values())
GPU_THRESHOLD, GPU_THRESHOLD_INNER, MAX_GPU_NATIVE_CLASSES = 1 << 22, 1 << 18, 1 << 15
CPU_COMPILED_THRESHOLD = 1 << 13
# Below these, top-k's kernel is faster for k = 1 than the row statistics and their extra operators.
CPU_TOP_1_THRESHOLD, GPU_TOP_1_THRESHOLD = 1 << 13, 1 << 21


def should_use_native_softmax(x: Any, dim: Any, temperature: Any, log: bool) -> bool:
    """Whether a softmax with no mask, bias, `dtype` or `out` is valid, and faster in PyTorch.

    The arguments are unchecked. This function is all that such a call adds to PyTorch's time.
    """
    if type(x) is not Tensor or type(temperature) is not float or is_dynamo_compiling():
        return False
    numel, ndim = x.numel(), x.ndim
    if dim is None and ndim <= 2:
        dim = -1
    # `torch.jit.trace` makes `numel` a tensor.
    if type(numel) is not int or type(dim) is not int or not -ndim <= dim < ndim:
        return False
    if (
        temperature != 1.0
        or state.forced_backend
        or x.is_nested
        or x.is_sparse
        or x.dtype not in FLOAT_DTYPES
    ):
        return False
    if not x.is_cpu:
        if dim != -1 and dim != ndim - 1:
            return numel < GPU_THRESHOLD_INNER
        return numel < GPU_THRESHOLD and x.shape[dim] <= MAX_GPU_NATIVE_CLASSES
    if numel >= _MAX_CPU_THRESHOLD or (
        log and x.dtype in HALF_DTYPES
    ):  # PyTorch rounds the sum to 16 bits
        return False
    if numel < _MIN_CPU_THRESHOLD:
        return True
    shape = x.shape
    if shape[dim] > MAX_CPU_NATIVE_CLASSES:  # PyTorch would use one thread per row
        return False
    is_narrow = (shape[dim] if dim in (-1, ndim - 1) else shape[dim + 1 :].numel()) < 16
    return numel < CPU_THRESHOLDS[is_narrow, x.requires_grad and torch.is_grad_enabled()]


def should_decompose_in_compile(x: Tensor, temperature: Tensor | None, backend: str) -> bool:
    """Whether `torch.compile` should get the decomposition, which it can fuse, not an operator.

    Only the operator checks a tensor's temperatures. A size that varies adds no guard.
    """
    if backend or temperature is not None or not (x.is_cpu and torch.compiler.is_compiling()):
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(x.numel() < CPU_COMPILED_THRESHOLD)
