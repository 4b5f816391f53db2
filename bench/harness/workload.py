"""The description of one benchmark: its `Case`, and the `Workload` that is built from it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

type Inputs = dict[str, torch.Tensor]  # "x" is the logits, or the input of a model or a linear head
type Implementations = Mapping[str, Callable]  # each takes `Inputs` as keyword arguments


class Case(NamedTuple):
    family: str
    function: str
    shape: tuple[int, ...]  # for a linear head: tokens, features, classes
    dim: int = 1
    dtype: str = "float32"
    interface: str = "function"

    @property
    def operation(self) -> str:
        """The name of the forward function."""
        return self.function.replace("+backward", "").replace(", 60% ignored", "")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return " ".join(map(str, self._replace(shape="x".join(map(str, self.shape)))))


class Workload(NamedTuple):
    inputs: Inputs
    implementations: Implementations  # "ours", and the baselines that need only PyTorch
    # Each factory imports a library and returns its implementation.
    third_party_factories: Mapping[str, Callable[[], Callable]] = {}
    time_lower_bounds: Mapping[str, Callable] = {}  # timed but not validated: they omit work
    reference: Callable | None = None  # runs on float64 inputs to validate ours
    primary_baseline: str = "PyTorch"  # its peak memory is measured, as is ours
    is_random: bool = False  # if so, only the output sizes are compared
    uses_native_softmax: bool = False  # whether our call falls back to `torch.softmax`
