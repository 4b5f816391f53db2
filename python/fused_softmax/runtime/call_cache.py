"""Caches what a public function's arguments resolve to, so that a repeated call skips validation.

A call is looked up by its options and its first tensor's shape. One guard in C++ then compares its
tensors' types, layouts and dispatch keys with those of a call that passed the checks.
"""

import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_softmax_kernels.signatures import Record, Scalars

from .backends import state
from .broadcast import broadcast_operands
from .dispatch import ORDINARY_TYPES
from .launch_cache import MAX_CACHE_ENTRIES, LaunchCacheEntry, cache_entries
from .torch_private import is_unguarded_mode_active, make_tensor_guard

MAX_CALLS_PER_KEY = 8  # which differ in strides, dtypes, `requires_grad` or the thread's modes
_DEFAULT_SCALARS = Scalars()
_IMMUTABLE_TYPES = frozenset({NoneType, bool, int, float, str, type, torch.dtype})

# `(options, arguments)`. `options[0]` is the calling function. An integer option is accompanied by
# its type, since `True` and `1.0` equal `1` but are not valid. `arguments` has unchecked tensors
# in the order of the kernel's operands, with None for each that is absent.
type CallKey = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclasses.dataclass(slots=True)
class Call:
    """An operation with its validated options."""

    run: Callable[..., Sequence[Any]]  # returns the output fields, given the input fields
    spec: Any  # what the operation needs besides `run`: see its `bind_` function
    entry: LaunchCacheEntry | None = None  # None where `run` is more than one kernel
    scalars: Scalars = _DEFAULT_SCALARS
    # Expands the arguments to the operands' shapes, which autograd needs and `run` does not.
    broadcast: Callable[[Record], Record] = tuple


def bind_call(entry: LaunchCacheEntry, scalars: Scalars, spec: Any) -> Call:
    return Call(functools.partial(entry.run, scalars), spec, entry, scalars)


# A call's guard, a function that selects the arguments that the guard takes, and the call.
type _CachedCall = tuple[Callable[..., bool], Callable[..., Any], Call]
cached_calls: OrderedDict[Hashable, list[_CachedCall]] = OrderedDict()


def clear_caches() -> None:
    """Drops the cached calls and launches, for example after a change of the GPU's `Tuning`."""
    cached_calls.clear()
    cache_entries.clear()


def lookup_call(key: CallKey) -> Call | None:
    options, arguments = key
    if is_dynamo_compiling() or arguments[0] is None or is_unguarded_mode_active():
        return None
    # `tensor_count` is in the key, so the arguments that a guard does not check are None.
    tensor_count = 0
    for t in arguments:
        if t is not None:
            if type(t) not in ORDINARY_TYPES or t.is_nested:  # which would abort in the guard
                return None
            tensor_count += 1
    try:
        candidates = cached_calls.get(
            (arguments[0].shape, state.forced_backend, options, tensor_count), ()
        )
    except TypeError:  # an unhashable option, for which validation raises
        return None
    for matches, select_tensors, call in candidates:
        if matches(*select_tensors(arguments)):
            return call
    return None


def cache_call(key: CallKey | None, call: Call, operands: Record) -> None:
    """Caches an eager `call` whose `operands` are the key's arguments, or views of them.

    A call with an argument that had to be converted is not cached, since every call must convert
    it. The key may leave out trailing operands that are always None.
    """
    if key is None or call.entry is None or call.entry.is_reference:
        return
    options, arguments = key
    if not _IMMUTABLE_TYPES.issuperset(map(type, options[1:])):
        return
    candidates = _get_candidates(key)
    if candidates is None:
        return
    indices, has_views = [], False
    for index, (argument, operand) in enumerate(zip(arguments, operands, strict=False)):
        if argument is not operand:
            if not _is_alias(argument, operand):
                return
            has_views = True
        if argument is not None:
            indices.append(index)
    if has_views:
        broadcast = functools.partial(broadcast_operands, call.entry.kernel, call.entry.dim)
        call = Call(call.run, call.spec, call.entry, call.scalars, broadcast)
    select_tensors = operator.itemgetter(*indices if len(indices) > 1 else [slice(1)])
    candidates.insert(0, (make_tensor_guard(select_tensors(arguments)), select_tensors, call))
    del candidates[MAX_CALLS_PER_KEY:]


def _get_candidates(key: CallKey) -> list[_CachedCall] | None:
    """Returns None for a new key: where shapes or options keep changing, a guard is wasted."""
    options, arguments = key
    tensor_count = len([t for t in arguments if t is not None])
    cache_key = arguments[0].shape, state.forced_backend, options, tensor_count
    candidates = cached_calls.get(cache_key)
    if candidates is None:
        cached_calls[cache_key] = []
        if len(cached_calls) > MAX_CACHE_ENTRIES:
            cached_calls.popitem(last=False)
    return candidates


def _is_alias(argument: Any, operand: Tensor | None) -> bool:
    return (
        type(argument) in ORDINARY_TYPES
        and operand is not None
        and argument.data_ptr() == operand.data_ptr()
        and argument.dtype == operand.dtype
    )


def run_cached_backward(
    forward: Call | None, needs_input_grad: tuple[bool, ...], operands: Record
) -> tuple[Sequence[Any] | None, CallKey | None]:
    """Returns the outputs of the backward kernel that followed `forward` with such `operands`.

    If none has, it returns None and the key to cache that call under.
    """
    if is_dynamo_compiling() or forward is None or forward.entry is None or torch.is_grad_enabled():
        return None, None
    key = (forward.entry, *needs_input_grad), operands
    call = lookup_call(key)
    if call is None or call.entry is None:
        return None, key
    return call.entry.run(forward.scalars, operands), None


def split_number_or_tensor(value: Any) -> tuple[Any, Any]:
    """For an argument that is a number or a tensor: returns `(value, None)` or `(None, value)`."""
    return (value, None) if type(value) is float or type(value) is int else (None, value)
