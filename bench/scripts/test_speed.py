"""The suite: one benchmark per case, and one of the startup time."""

import compileall
import contextlib
import gc
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import fused_softmax as fs
import fused_softmax_kernels

from ..harness.device import IS_GPU_RUN, SMOKE_TEST, USE_CUDA, synchronize
from ..harness.measurement import measure_case
from ..harness.records import Failure, Measurement, ResultLog, Running, Startup, summarize_error
from ..harness.timing import Schedule
from ..harness.workload import Case
from ..workloads.cases import list_cases, list_gpu_stages
from ..workloads.implementations import make_workload

# PyTorch and malloc read their settings once, at startup, so these cases need their own process.
WARM_MEMORY = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
# A virtual machine returns free memory to its host after two seconds.
IDLE_SCHEDULE = Schedule(max_rounds=3, max_batch_calls=1, pause_seconds=2.5)
MIN_ROTATED_BYTES = 200e6  # on a GPU, so that each copy of the input has left L2 before its reuse
MAX_INPUT_COPIES = 256


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" in metafunc.fixturenames:
        stage = metafunc.config.getoption("stage")
        cases = list_gpu_stages()[stage] if stage else list_cases(IS_GPU_RUN)
        done = {r.case for r in metafunc.config.benchmark_log.read_records(Measurement, Failure)}
        cases = [c for c in cases if (c.family == "warm memory") == WARM_MEMORY and c not in done]
        metafunc.parametrize("case", cases, ids=str)


def _run_case(benchmark: BenchmarkFixture, case: Case, log: ResultLog) -> Measurement:
    if USE_CUDA:  # the largest cases need most of the GPU's memory
        gc.collect()
        torch.cuda.empty_cache()
    workload, copy_count = make_workload(case), 1
    if USE_CUDA and case.family != "linear":
        copy_count = math.ceil(MIN_ROTATED_BYTES / workload.inputs["x"].nbytes)
    schedule = IDLE_SCHEDULE if case.family == "idle" else Schedule()
    benchmark.group = case.family
    copy_count = min(copy_count, MAX_INPUT_COPIES)
    return measure_case(case, workload, log, schedule, copy_count, benchmark.pedantic)


def test_speed(benchmark: BenchmarkFixture, case: Case, log: ResultLog) -> None:
    log.append_record(Running(case))
    try:
        with fs.backend("triton") if SMOKE_TEST else contextlib.nullcontext():
            log.append_record(_run_case(benchmark, case, log))
    except Exception as error:
        try:
            synchronize()
        except RuntimeError:  # every later case would fail too
            pytest.exit(f"the CUDA context failed on {case}: {summarize_error(error)}")
        log.append_record(Failure(case, summarize_error(error)))
        raise


STARTUP_SCRIPT = """
import time, torch
x = torch.randn(64, 1000)
start = time.perf_counter()
import fused_softmax as fs
imported = time.perf_counter()
fs.softmax(x)
print(imported - start, time.perf_counter() - imported)
"""


@pytest.mark.skipif(IS_GPU_RUN or WARM_MEMORY, reason="belongs to the main CPU run")
def test_startup(benchmark: BenchmarkFixture, log: ResultLog, tmp_path: Path) -> None:
    timings = []  # of each process: the import, and the first call
    for package in fs, fused_softmax_kernels:  # as installing a wheel does
        compileall.compile_dir(package.__path__[0], quiet=1)

    def run_process() -> None:
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-c", STARTUP_SCRIPT], env=environment)
        timings.append([float(word) for word in output.split()])

    benchmark.pedantic(run_process, rounds=4)
    import_seconds, warm_seconds = map(statistics.median, zip(*timings[1:], strict=True))
    log.append_record(Startup(import_seconds, timings[0][1], warm_seconds))
