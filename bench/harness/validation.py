"""Checks the outputs of a workload's implementations before they are timed."""

import math

import torch

from .device import IS_GPU_RUN, synchronize
from .records import ResultLog, Running, SkippedBaseline, summarize_error
from .runner import BenchmarkRunner
from .workload import Case, Workload

MAX_FLOAT64_NUMEL = 1 << 29 if IS_GPU_RUN else 1 << 24
MAX_BASELINE_ERROR = 0.1  # PyTorch's 16-bit losses need this much
SLICE_NUMEL = 1 << 21


def _slice_outputs(outputs: object) -> list[torch.Tensor]:
    """Returns a float64 copy of both ends of each output, so that the outputs can be freed."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    flattened = (torch.as_tensor(output).detach().flatten() for output in outputs)
    return [torch.cat([t[:SLICE_NUMEL], t[-SLICE_NUMEL:]]).double() for t in flattened]


def _compute_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Returns the largest relative error, by norm, among a call's outputs."""
    pairs = zip(actual, expected, strict=True)
    errors = ((a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs)
    return max(error.nan_to_num(math.inf).item() for error in errors)


def _check_against_float64(case: Case, workload: Workload, actual: list[torch.Tensor]) -> None:
    if workload.reference and workload.inputs["x"].numel() <= MAX_FLOAT64_NUMEL:
        inputs = {k: t.double() if t.is_floating_point() else t for k, t in workload.inputs.items()}
        error = _compute_error(actual, _slice_outputs(workload.reference(**inputs)))
        tolerance = 0.05 if case.dtype.endswith("16") else 1e-4
        assert error < tolerance, f"our relative error against float64 is {error:.2g}"


def validate_implementations(
    case: Case, workload: Workload, log: ResultLog, copy_count: int
) -> dict[str, BenchmarkRunner]:
    """Returns warmed-up runners for ours, each baseline that matches it, and the lower bounds.

    Appends a `SkippedBaseline` to `log` for each other baseline. Raises if ours is incorrect.
    """
    functions, factories = workload.implementations, workload.third_party_factories
    runners = {"ours": BenchmarkRunner(functions["ours"], workload.inputs, copy_count)}
    expected = runners["ours"].warm_up(_slice_outputs)
    _check_against_float64(case, workload, expected)
    # A third-party baseline that crashed is skipped on every case, any other only on that case.
    crashes = {
        record.baseline: record._replace(case=case)
        for record in log.read_records(SkippedBaseline)
        if record.status == "crashed" and (record.baseline in factories or record.case == case)
    }

    def validate_baseline(name: str) -> BenchmarkRunner | SkippedBaseline:
        if name in crashes:
            return crashes[name]
        try:
            function = functions.get(name) or factories[name]()
        except Exception as error:
            return SkippedBaseline(case, name, "unavailable", summarize_error(error))
        try:
            runner = BenchmarkRunner(function, workload.inputs, copy_count)
            actual = runner.warm_up(_slice_outputs)
        except Exception as error:
            synchronize()  # raises if the baseline has corrupted the CUDA context
            return SkippedBaseline(case, name, "unsupported", summarize_error(error))
        if [t.shape for t in actual] != [t.shape for t in expected]:
            return SkippedBaseline(case, name, "incorrect", "its output sizes differ from ours")
        if workload.is_random or (error := _compute_error(actual, expected)) <= MAX_BASELINE_ERROR:
            return runner
        return SkippedBaseline(case, name, "incorrect", f"its relative error is {error:.2g}")

    for name in [*functions, *factories]:
        if name != "ours":
            log.append_record(Running(case, name))
            if isinstance(result := validate_baseline(name), SkippedBaseline):
                log.append_record(result)
            else:
                runners[name] = result
    log.append_record(Running(case))
    # PyTorch's float16 loss can overflow.
    assert len(runners) > 1 or case.dtype == "float16", "no baseline matches our outputs"
    for name, function in workload.time_lower_bounds.items():
        runners[name] = BenchmarkRunner(function, workload.inputs, copy_count)
        runners[name].warm_up()
    return runners
