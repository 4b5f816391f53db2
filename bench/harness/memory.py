"""Measures the peak memory of a batch of calls."""

from collections.abc import Callable
from itertools import accumulate

import torch

from fused_softmax.runtime.pool import POOL

from .device import DEVICE
from .timing import measure_wall_seconds


def measure_peak_bytes(call: Callable, call_count: int = 1, device: torch.device = DEVICE) -> int:
    """Returns the peak size of the tensors that the calls allocate, idle pool blocks included."""
    if device.type == "cuda":  # requested bytes, since the allocator rounds its blocks up
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_stats()["requested_bytes.all.current"]
        measure_wall_seconds(call, call_count)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - initial_bytes
    POOL.clear()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        measure_wall_seconds(call, call_count)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)
