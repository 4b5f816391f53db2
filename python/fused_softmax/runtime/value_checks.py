"""Checks tensors' values, without synchronizing on a device that can assert."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fused_softmax_kernels import targets
from fused_softmax_kernels.signatures import (
    Filters,
    Kernel,
    Launch,
    Record,
    Scalars,
    SoftmaxInputs,
    require_tensor,
)

from .broadcast import broadcast_to_rows
from .torch_private import assert_on_device

_CAN_ASSERT = frozenset({"cuda", "xpu", "meta"})  # MPS, for example, cannot
# The maximum of each setting, and its range as error messages describe it.
_SETTING_RANGES = {
    "temperature": (1e308, "finite and not negative"),
    "top_k": (2**63 - 1, "0 or more"),
    "top_p": (1, "in [0, 1]"),
    "min_p": (1, "in [0, 1]"),
}


def list_value_checks(
    launch: Launch, dim: int, inputs: Record
) -> list[Callable[[Record, Scalars], None]]:
    """Returns the checks that must precede a kernel which does not make them itself."""
    checks: list[Callable[[Record, Scalars], None]] = []
    for index, field in _list_checked_fields(launch.kernel):
        if inputs[index] is None:
            continue
        if field == "temperature" and not launch.checks_settings:
            checks.append(functools.partial(_check_temperature_operand, index))
        elif field in Filters._fields and not launch.checks_settings:
            checks.append(functools.partial(_check_filter_operand, index, field))
        elif field == "target" and not launch.checks_targets:
            class_count = require_tensor(inputs[0]).shape[dim]
            checks.append(functools.partial(_check_target_operand, index, class_count))
    return checks


@functools.cache
def _list_checked_fields(kernel: Kernel) -> list[tuple[int, str]]:
    """Returns the index and the field name of each of the `checked_operands`."""
    names = list(kernel.operands)
    return [(names.index(name), name.split(".")[1]) for name in kernel.checked_operands]


def _check_temperature_operand(index: int, inputs: Record, scalars: Scalars) -> None:
    check_temperatures(require_tensor(inputs[index]))


def _check_target_operand(index: int, class_count: int, inputs: Record, scalars: Scalars) -> None:
    check_targets(require_tensor(inputs[index]), class_count, scalars.ignore_index)


def check_targets(target: Tensor, class_count: int, ignore_index: int) -> None:
    if target.device.type in _CAN_ASSERT:
        is_invalid = targets.find_out_of_range(target, class_count, ignore_index)
        assert_on_device(~is_invalid.any(), "target is out of bounds")
    else:
        targets.check_targets_on_host(target, class_count, ignore_index)


def check_temperatures(temperature: Tensor) -> None:
    if temperature.numel() == 0:
        return
    (low, high), tiny = temperature.aminmax(), torch.finfo(temperature.dtype).tiny
    message = "temperature must be positive and finite"
    if temperature.device.type in _CAN_ASSERT:
        assert_on_device((low >= tiny) & (high < torch.inf), message)
    elif not low.item() >= tiny:  # NaN too
        raise ValueError(f"{message}, got {low.item()}")
    elif high.item() == torch.inf:
        raise ValueError(f"{message}, got inf")


def _check_filter_operand(index: int, name: str, inputs: Record, scalars: Scalars) -> None:
    setting, (max_value, description) = require_tensor(inputs[index]), _SETTING_RANGES[name]
    is_valid = (setting >= 0) & (setting <= max_value)
    if setting.device.type in _CAN_ASSERT:
        assert_on_device(is_valid.all(), f"{name} must be {description}")
    elif not is_valid.all():
        raise ValueError(f"{name} must be {description}, got {setting[~is_valid][0].item()}")


def check_sampled_indices(indices: Tensor, logits: Record, filters: Record) -> None:
    """The kernel returns -1 for a row that it cannot draw from. This reports the cause."""
    if indices.numel() == 0:
        return
    if indices.device.type in _CAN_ASSERT:
        message = "sample: a row has NaN, +inf or nothing to draw, or a setting is out of range"
        return assert_on_device(indices.min() >= 0, message)
    if indices.min().item() >= 0:
        return
    row = tuple((indices < 0).nonzero()[0].tolist())
    temperature = SoftmaxInputs._make(logits).temperature
    for name, t in {"temperature": temperature, **Filters._make(filters)._asdict()}.items():
        if t is None:
            continue
        value = broadcast_to_rows(t, (*indices.shape, 1), indices.ndim)[row].item()
        max_value, description = _SETTING_RANGES[name]
        if not 0 <= value <= max_value:
            raise ValueError(f"{name} must be {description}, got {value} in row {list(row)}")
    raise ValueError(f"input has NaN, +inf or nothing to draw in row {list(row)}")
