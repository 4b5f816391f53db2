"""A CUDA error fails one test only, and every result reaches the log."""

import json
import os
import subprocess
import sys

from support.processes import ROOT

SUITE = """
import pytest, torch

errors = []

def synchronize():
    if errors:
        raise RuntimeError(errors[0])

torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize

def test_before():
    synchronize()

def test_asynchronous_error():
    errors.append("an illegal memory access was encountered")

def test_after():
    synchronize()
"""


def run_suite(directory, *options):
    """Returns the logged records, by test name."""
    (directory / "test_suite.py").write_text(SUITE)
    log = directory / "results.jsonl"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PYTHONPATH"] = str(ROOT / "tests")
    command = [sys.executable, "-m", "pytest", "-p", "support.cuda_isolation", *options]
    process = subprocess.run([*command, f"--result-log={log}"], cwd=directory, env=environment)
    assert process.returncode == 1
    records = {}
    for record in map(json.loads, log.read_text().splitlines()):
        records.setdefault(record["test"].partition("::")[2], record)
    return records


def test_worker_is_replaced_after_a_cuda_error(tmp_path):
    records = run_suite(tmp_path, "-n1", "--dist=worksteal")
    assert {name: record["outcome"] for name, record in records.items()} == {
        "test_before": "passed",
        "test_asynchronous_error": "failed",
        "test_after": "passed",
    }
    assert "illegal memory access" in records["test_asynchronous_error"]["text"]


def test_single_process_stops_after_a_cuda_error(tmp_path):
    assert list(run_suite(tmp_path)) == ["test_before", "test_asynchronous_error"]
