"""Builds the workload of any case."""

import torch

from ..harness.workload import Case, Workload
from . import dynamic_shapes, end_to_end, linear, logits, sampling
from .third_party import get_factories

_FAMILY_MODULES = {
    "linear": linear,
    "LM heads": linear,
    "dynamic shapes": dynamic_shapes,
    "sampling": sampling,
    "end-to-end": end_to_end,
}


def make_workload(case: Case) -> Workload:
    """Returns the inputs and implementations of `case`. The inputs are the same in every run."""
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = _FAMILY_MODULES.get(case.family, logits).make_workload(case)
    return workload._replace(third_party_factories=get_factories(case))
