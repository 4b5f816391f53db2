"""Measures one case: validation, timing, then peak memory."""

import statistics
from collections.abc import Callable

from .memory import measure_peak_bytes
from .records import Measurement, ResultLog
from .timing import RoundRobinTimer, Schedule, compute_ratios, repeat_rounds
from .validation import validate_implementations
from .workload import Case, Workload


def measure_case(
    case: Case,
    workload: Workload,
    log: ResultLog,
    schedule: Schedule,
    copy_count: int,
    run_rounds: Callable = repeat_rounds,
) -> Measurement:
    """Returns the measurement. Each implementation gets `copy_count` copies of the inputs."""
    runners = validate_implementations(case, workload, log, copy_count)
    if "ONNX Runtime" in runners and not schedule.pause_seconds:
        # Its threads spin after a call, which would slow down the next implementation.
        schedule = schedule._replace(max_rounds=7, pause_seconds=0.08, warm_up_each_batch=True)
    timer = RoundRobinTimer(runners, schedule)
    run_rounds(timer.run_round, rounds=timer.round_count)
    # A second training step runs while the pool still has the first step's blocks.
    call_count = 2 if case.family == "end-to-end" else 1
    return Measurement(
        case=case,
        input_bytes=workload.inputs["x"].nbytes,
        seconds={name: statistics.median(times) for name, times in timer.device_seconds.items()},
        ratios=compute_ratios(timer.device_seconds),
        wall_ratios=compute_ratios(timer.wall_seconds),
        primary_baseline=workload.primary_baseline,
        peak_bytes={
            name: runners[name].measure_batch(measure_peak_bytes, call_count)
            for name in ("ours", workload.primary_baseline)
            if name in runners
        },
        in_place_names=[name for name, runner in runners.items() if runner.is_in_place],
        uses_native_softmax=workload.uses_native_softmax,
    )
