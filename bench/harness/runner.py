"""Binds an implementation to its own copies of the inputs."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch

from .device import synchronize
from .workload import Inputs


def _clone_inputs(inputs: Inputs) -> Inputs:
    return {name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in inputs.items()}


class BenchmarkRunner:
    """Calls `function` on each of `copy_count` copies of `inputs` in rotation.

    With `copy_count=0` it uses `inputs` itself, which `function` must then not modify.
    """

    def __init__(self, function: Callable, inputs: Inputs, copy_count: int = 0) -> None:
        self._inputs = inputs
        self._copies = [_clone_inputs(inputs) for _ in range(copy_count)]
        calls = [partial(function, **arguments) for arguments in self._copies or [inputs]]
        rotation = itertools.cycle(calls)
        self._call = calls[0] if len(calls) == 1 else lambda: next(rotation)()
        self.is_in_place = False

    @property
    def max_batch_calls(self) -> float:
        """An in-place function can use each copy only once between restores."""
        return len(self._copies) if self.is_in_place else math.inf

    def warm_up[T](self, read_outputs: Callable[..., T] = lambda outputs: None) -> T:
        """Makes the first call and sets `is_in_place`. Returns `read_outputs(outputs)`."""
        result = read_outputs(self._call())
        self.is_in_place = any(
            not torch.equal(tensor, self._inputs[name])
            for copy in self._copies[:1]
            for name, tensor in copy.items()
        )
        self._restore_inputs()
        return result

    def measure_batch[T](self, measure: Callable[[Callable, int], T], call_count: int) -> T:
        """Returns `measure(call, call_count)`, and then restores any overwritten inputs."""
        result = measure(self._call, call_count)
        self._restore_inputs()
        return result

    def _restore_inputs(self) -> None:
        if self.is_in_place:
            for copy in self._copies:
                for name, tensor in copy.items():
                    tensor.detach().copy_(self._inputs[name].detach())
            synchronize()
