"""The suite's command-line options and its result log."""

import importlib.metadata
import platform
from pathlib import Path

import pytest
import torch
from pytest_benchmark.plugin import get_cpu_info
from pytest_benchmark.utils import get_commit_info

from ..harness.device import IS_GPU_RUN, SMOKE_TEST
from ..harness.records import Machine, ResultLog
from ..workloads.cases import list_gpu_stages

PACKAGES = "torch", "triton", "numba", "scipy", "onnxruntime", "transformers", "flashinfer_python"
PACKAGES += "liger_kernel", "fla_core", "quack_kernels", "nvidia_cutlass_dsl", "cut_cross_entropy"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, default=Path("out/main.jsonl"), metavar="FILE")
    parser.addoption("--stage", choices=list(list_gpu_stages()), help="run only that GPU stage")
    parser.addoption("--resume", action="store_true", help="run only the cases that FILE lacks")


def _get_hardware_name() -> str:
    if IS_GPU_RUN:
        return "Smoke test" if SMOKE_TEST else torch.cuda.get_device_name()
    name, capability = get_cpu_info()["brand_raw"], torch.backends.cpu.get_cpu_capability()
    return f"{name}, {torch.get_num_threads()} threads, {capability}"


def _describe_machine() -> Machine:
    installed = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in PACKAGES if name in installed}
    commit = get_commit_info()
    return Machine(
        hardware=_get_hardware_name(),
        versions={"Python": platform.python_version(), **versions},
        commit=commit["id"][:11] + " with changes" * commit["dirty"],
        is_gpu_run=IS_GPU_RUN,
        is_smoke_test=SMOKE_TEST,
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("stage") and not IS_GPU_RUN:
        raise pytest.UsageError("--stage needs a GPU")
    path = config.getoption("results")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a" if config.getoption("resume") else "w").close()
    config.benchmark_log = ResultLog(path)
    config.benchmark_log.record_crash()
    config.benchmark_log.append_record(_describe_machine())


@pytest.fixture
def log(pytestconfig: pytest.Config) -> ResultLog:
    return pytestconfig.benchmark_log
