"""Smoke-tests bench/gpu.sh without a GPU, against the baselines in support/stub_libraries."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.harness.records import Measurement, ResultLog, SkippedBaseline
from bench.workloads.cases import MAIN_FUNCTIONS, list_cases, list_gpu_stages

ROOT = Path(__file__).parents[2]
CASES, STAGES = list_cases(gpu=True), list_gpu_stages()
# By operation, the status of each baseline that must be skipped.
EXPECTED_STATUSES = {
    "softmax": {"Liger CuTe": "unsupported", "QuACK": "unsupported"},
    "loss": {"Liger CuTe": "unsupported", "FLA": "unavailable", "QuACK": "incorrect"},
    "linear loss": {"Liger CuTe": "unsupported", "CCE": "crashed"}
    | dict.fromkeys(["Liger SM90", "QuACK linear"], "unavailable"),
}
if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
    for name in "PyTorch, chunked", "PyTorch, chunked auto":
        EXPECTED_STATUSES["linear loss"][name] = "unavailable"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_script(tmp_path, output_directory):
    pytest.importorskip("triton")
    archive = shutil.make_archive(tmp_path / "stubs", "zip", ROOT / "tests/support/stub_libraries")
    os.rename(archive, tmp_path / "stubs.whl")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "WHEELS": str(tmp_path),
        "SMOKE_TEST": "1",
        # A dozen processes import PyTorch. If it has no bytecode, they share the first one's.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode"),
    }

    def run_stages(*stages, status=0, **variables):
        command = [ROOT / "bench/gpu.sh", output_directory, *stages]
        result = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_stages


def check_baselines(output_directory):
    """Each stub has its expected status on every case, and the other baselines are timed."""
    logs = map(ResultLog, output_directory.glob("*.jsonl"))
    records = [record for log in logs for record in log.read_records()]
    rows = [record for record in records if isinstance(record, Measurement)]
    skipped = [record for record in records if isinstance(record, SkippedBaseline)]
    assert sorted(row.case for row in rows) == sorted(CASES)
    for row in rows:
        case = row.case
        has_liger = case.family in ("wide", "narrow", "few rows", "linear")
        has_liger &= case.operation in EXPECTED_STATUSES
        statuses = {record.baseline: record.status for record in skipped if record.case == case}
        assert statuses == (EXPECTED_STATUSES[case.operation] if has_liger else {}), case
        assert row.ratios.keys() >= ({"PyTorch", "Liger"} if has_liger else {"PyTorch"}), case
        if case.family == "sampling":
            assert row.ratios.keys() >= {"transformers", "FlashInfer"}, case
        assert not row.ratios.keys() & statuses.keys(), case
        assert row.in_place_names == ["Liger"] * (has_liger and case.operation == "loss"), case
        assert not row.uses_native_softmax, "at these sizes only a forced backend runs our kernels"


def test_every_stage_runs(run_script, output_directory):
    def read_output(name):
        return (output_directory / name).read_text()

    run_script()  # the default stages, which measure only some of the cases
    assert len(list(output_directory.iterdir())) <= 8
    assert re.search(r"Test accuracy: 9\d\.\d% with fused_softmax", read_output("demo.log"))
    report = read_output("smoke-test.md")
    assert f"Measured {len(STAGES['headline'])} of {len(CASES)} cases. Not run: " in report
    assert "| Loss with backward | 2.5x |" in report and "## Scaling" not in report

    run_script("wide", "shapes", "sampling", "lora", "tests", "sweep", "thresholds", "sanitize")
    for stage in "kernels", "tests", "sanitize":
        assert re.search(r"^[1-9][\d/]* tests collected", read_output(f"{stage}.log"), re.M)
    assert re.search(r"^\| LoRA \| 4096 \| bfloat16 \|", read_output("lora.log"), re.M)
    assert re.search(r"\t\d+\.\d+$", read_output("sweep.log"), re.M)
    assert re.search(r"\t[\d.]+\*/[\d.]+$", read_output("thresholds.log"), re.M)
    assert "not precompiled" not in read_output("headline.log") + read_output("sweep.log")
    check_baselines(output_directory)

    report = read_output("smoke-test.md")
    assert f"Measured {len(CASES)} of {len(CASES)} cases.\n" in report
    assert report.count("PyTorch's wall time **") == len(CASES)
    for text in [
        "These figures mean nothing",
        *(f"## {case.family.capitalize()}\n" for case in CASES),
        *(f"| {function} | 5342x50257 bf16 |" for function in MAIN_FUNCTIONS),
        "| Softmax bandwidth over a copy's, wider |",
        "| Against the best other library |",
        "| Sampling against FlashInfer | 2x |",
        "Liger, in place **",
        "; FLA unavailable; QuACK incorrect;",
        "OSError: a shared library is missing |",
        "| ValueError: no kernel for this width |",
        "| CCE | crashed |",
    ]:
        assert text in report
    assert (output_directory / "smoke-test.png").stat().st_size > 10_000


def test_each_case_is_in_exactly_one_stage():
    assert sorted(case for stage in STAGES.values() for case in stage) == sorted(set(CASES))


def test_unknown_stage_is_rejected_before_any_runs(run_script, output_directory):
    assert "no such stage: bench" in run_script("demo", "bench", status=2)
    assert not list(output_directory.iterdir())


def test_stages_share_the_timeout(run_script):
    output = run_script("demo", "sweep", TIMEOUT_SECONDS="2", status=1)
    assert "demo: exit status 0" not in output
    assert "timed out\n" in output and "sweep: exit status 124" in output
