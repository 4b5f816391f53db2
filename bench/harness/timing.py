"""The timing loop of every benchmark. Implementations alternate, so noise affects all alike."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from .device import IS_GPU_RUN, SMOKE_TEST, USE_CUDA, synchronize
from .runner import BenchmarkRunner

type RoundSeconds = dict[str, list[float]]  # by implementation, the seconds per call of each round
type Quartiles = dict[str, list[float]]  # by implementation

BATCH_SECONDS = 0.004


class Schedule(NamedTuple):
    """Limits on a timer. In a round, each implementation runs one batch of calls."""

    total_seconds: float = 0.1 if IS_GPU_RUN else 0.4  # sets the round count, within its limits
    min_rounds: int = 3
    max_rounds: int = 25
    max_batch_calls: int = 20 if IS_GPU_RUN else 1000
    pause_seconds: float = 0.0  # before each batch
    warm_up_each_batch: bool = False  # an untimed batch follows the pause
    measures_device_time: bool = USE_CUDA  # with a second batch


def measure_wall_seconds(call: Callable, call_count: int) -> float:
    """Returns the wall time per call, including the device's work."""
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize()
    return (time.perf_counter() - start) / call_count


def measure_device_seconds(call: Callable, call_count: int) -> float:
    """Returns the GPU time per call. A spin kernel runs first, while the host queues the calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(call_count * 800_000)  # cycles: about 0.4 ms per call
    start.record()
    for _ in range(call_count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / call_count


class RoundRobinTimer:
    """Times warmed-up runners in rounds, and rotates their order after each round.

    Without `measures_device_time`, `device_seconds` equals `wall_seconds`.
    """

    def __init__(self, runners: Mapping[str, BenchmarkRunner], schedule: Schedule) -> None:
        if SMOKE_TEST:
            schedule = Schedule(total_seconds=0, min_rounds=2, max_batch_calls=1)
        self._runners, self._schedule = runners, schedule
        self._order = collections.deque(runners)
        self._call_counts: dict[str, int] = {}
        round_seconds = 0.0
        for name, runner in runners.items():
            seconds = runner.measure_batch(measure_wall_seconds, 1)
            if seconds < schedule.total_seconds:  # one sample of a short call is unreliable
                seconds = min(seconds, runner.measure_batch(measure_wall_seconds, 1))
            limit = min(schedule.max_batch_calls, runner.max_batch_calls)
            self._call_counts[name] = max(1, min(round(BATCH_SECONDS / seconds), limit))
            round_seconds += seconds * self._call_counts[name]
        round_count = min(round(schedule.total_seconds / round_seconds), schedule.max_rounds)
        self.round_count = max(round_count, schedule.min_rounds)
        self.wall_seconds: RoundSeconds = {name: [] for name in runners}
        self.device_seconds: RoundSeconds = {name: [] for name in runners}

    def run_round(self) -> None:
        for name in self._order:
            runner, call_count = self._runners[name], self._call_counts[name]
            if self._schedule.pause_seconds:
                time.sleep(self._schedule.pause_seconds)
            if self._schedule.warm_up_each_batch:
                runner.measure_batch(measure_wall_seconds, call_count)
            seconds = runner.measure_batch(measure_wall_seconds, call_count)
            self.wall_seconds[name].append(seconds)
            if self._schedule.measures_device_time:
                seconds = runner.measure_batch(measure_device_seconds, call_count)
            self.device_seconds[name].append(seconds)
        self._order.rotate(-1)


def repeat_rounds(run_round: Callable[[], None], rounds: int) -> None:
    """Has the signature of pytest-benchmark's `pedantic`, which replaces it under pytest."""
    for _ in range(rounds):
        run_round()


def time_calls(calls: Mapping[str, Callable[[], object]], schedule: Schedule) -> RoundRobinTimer:
    """Warms up and times functions that take no arguments. Returns the finished timer."""
    runners = {name: BenchmarkRunner(call, {}) for name, call in calls.items()}
    for runner in runners.values():
        runner.warm_up()
    timer = RoundRobinTimer(runners, schedule)
    repeat_rounds(timer.run_round, timer.round_count)
    return timer


def compute_ratios(seconds: RoundSeconds, denominator: str = "ours") -> Quartiles:
    """Returns the quartiles of each other time divided by `denominator`'s in the same round."""
    return {
        name: statistics.quantiles(
            [a / b for a, b in zip(times, seconds[denominator], strict=True)], method="inclusive"
        )
        for name, times in seconds.items()
        if name != denominator
    }
