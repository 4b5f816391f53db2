"""Finds class indices that are out of range."""

from torch import Tensor


def find_out_of_range(target: Tensor, class_count: int, ignore_index: int) -> Tensor:
    target = target.long()
    return ((target < 0) | (target >= class_count)) & (target != ignore_index)


def check_targets_on_host(target: Tensor, class_count: int, ignore_index: int) -> None:
    is_invalid = find_out_of_range(target, class_count, ignore_index)
    if is_invalid.any():
        raise IndexError(
            f"target {target.long()[is_invalid][0]} is out of bounds for {class_count} classes"
        )
