"""The report of a GPU run that did not finish."""

import pytest

from bench.harness.records import Failure, Machine, Measurement, ResultLog, Running, SkippedBaseline
from bench.reporting.report import write_report
from bench.workloads.cases import list_cases

CASES = list_cases(gpu=True)


@pytest.fixture
def log(tmp_path):
    log = ResultLog(tmp_path / "stage.jsonl")
    log.append_record(Machine("Some GPU", {}, "abc", is_gpu_run=True, is_smoke_test=False))
    return log


def render_report(log):
    write_report(log.path.parent)
    return log.path.with_name("some-gpu.md").read_text()


def test_truncated_record_is_ignored(log):
    with log.path.open("a") as file:
        file.write('{"kind": "Measurement", "case": ["wi')
    assert f"Measured 0 of {len(CASES)} cases. Not run: 42 wide, " in render_report(log)


def test_failed_cases_and_skipped_primary_baseline_are_listed(log):
    log.append_record(Failure(CASES[0], "AssertionError: a | b"))
    log.append_record(Running(CASES[1]))
    log.record_crash()
    log.append_record(SkippedBaseline(CASES[2], "PyTorch", "unsupported", "OutOfMemoryError"))
    ratios = {"Liger": [1.5, 2, 2.5]}
    log.append_record(
        Measurement(CASES[2], 10**9, {"ours": 1e-3}, ratios, ratios, "PyTorch", {}, [], False)
    )
    text = render_report(log)
    assert f"Measured 1 of {len(CASES)} cases. Not run: 39 wide, " in text
    assert f"| {CASES[0]} | AssertionError: a \\| b |" in text
    assert f"| {CASES[1]} | the process died" in text
    assert "| 1 ms | 2000 | Liger **2.00** (1.50-2.50); PyTorch unsupported |" in text
    assert "| Against the best other library | 0.97x | 2.00x | 2.00x | 1 |" in text


def test_directory_without_results_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="no results in"):
        write_report(tmp_path)
