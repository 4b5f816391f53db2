"""Caches all that a kernel launch derives from its operands' shapes, strides and dtypes."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.reference import launch as reference
from fused_softmax_kernels.signatures import CompileFlags, Kernel, Record, Scalars, require_tensor

from .allocate import make_allocator
from .backends import get_launch_class
from .operand_checks import check_extents, check_operand_metadata, get_extents
from .value_checks import list_value_checks

MAX_CACHE_ENTRIES = 4096


class LaunchCacheEntry:
    """A kernel's launch for one layout, with its checks and allocators. It references no tensor."""

    def __init__(
        self, kernel: Kernel, dim: int, backend: str, records: Sequence[Record], flags: CompileFlags
    ) -> None:
        """The last of `records` describes the outputs, and may be on the meta device."""
        inputs, outputs = sum(records[:-1], ()), records[-1]
        check_operand_metadata(kernel, dim, inputs)
        x = require_tensor(inputs[0])
        self.kernel, self.dim, device = kernel, dim, x.device
        launch_type = get_launch_class(backend, device)
        if x.numel() == 0:  # there is nothing for a kernel to read
            launch_type = reference.Launch
        self.is_reference = launch_type is reference.Launch
        self.launch = launch_type(kernel, dim, records, flags)
        self._extents = get_extents(inputs)
        self._value_checks = list_value_checks(self.launch, dim, inputs)
        self._allocators = [
            None if t is None else make_allocator(tuple(t.shape), t.stride(), t.dtype, device)
            for t in outputs
        ]
        self._scratch_allocators = [
            make_allocator((size,), (1,), dtype, device) for size, dtype in self.launch.scratch
        ]
        indices = [index for index, t in enumerate(inputs + outputs) if t is not None]
        self._select_operands = operator.itemgetter(*indices)
        self._may_switch_device = x.is_cuda and torch.cuda.device_count() > 1
        self._device_index = device.index

    def run(self, scalars: Scalars, inputs: Record, into: Record = ()) -> tuple[Any, ...]:
        """Returns the fields of the kernel's last record, given those of the others.

        The leading outputs are written to `into`, and the others to new tensors.
        """
        if self._may_switch_device and torch.cuda.current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                return self.run(scalars, inputs, into)
        check_extents(self._extents, inputs)
        for check_values in self._value_checks:
            check_values(inputs, scalars)
        allocators = self._allocators[len(into) :] if into else self._allocators
        outputs = into + tuple([allocate and allocate() for allocate in allocators])
        tensors = self._select_operands(inputs + outputs)
        for allocate in self._scratch_allocators:
            tensors += (allocate(),)
        self.launch.run(tensors, scalars)
        return outputs


cache_entries: OrderedDict[Hashable, LaunchCacheEntry] = OrderedDict()


def get_output_key(into: Tensor | None, x: Tensor) -> Hashable:
    """Returns what a launch depends on, of an output that the caller provides. It may be `x`."""
    return None if into is None else (into is x, into.shape, into.stride(), into.dtype)


def get_entry(
    kernel: Kernel,
    dim: int,
    backend: str,
    flags: CompileFlags,
    inputs: Sequence[Record],
    output_key: Hashable,
    describe_outputs: Callable[[], Record],
) -> LaunchCacheEntry:
    """Returns the entry for the `inputs` records, and creates it if there is none.

    `output_key` must have everything but `inputs` that the result of `describe_outputs` depends on.
    """
    parts: list[Hashable] = [kernel, dim, backend, flags, output_key]
    for record in inputs:
        for t in record:
            if t is None:
                parts.append(None)
            else:
                parts += t.shape, t.stride(), t.dtype, t.is_cpu or t.device
    key = tuple(parts)
    entry = cache_entries.get(key)
    if entry is None:
        records = *inputs, describe_outputs()
        entry = cache_entries[key] = LaunchCacheEntry(kernel, dim, backend, records, flags)
        if len(cache_entries) > MAX_CACHE_ENTRIES:
            cache_entries.popitem(last=False)
    return entry
