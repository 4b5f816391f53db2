"""Calls each implementation of a GPU stage once: python -m bench.scripts.precompile STAGE"""

import contextlib
import sys

from ..harness.device import USE_CUDA
from ..harness.parallel import precompile_jobs
from ..harness.workload import Case
from ..workloads.cases import list_gpu_stages
from ..workloads.implementations import make_workload


def call_implementations(case: Case) -> None:
    workload = make_workload(case)
    for function in workload.implementations.values():
        function(**workload.inputs)
    for factory in workload.third_party_factories.values() if USE_CUDA else ():
        with contextlib.suppress(Exception):  # the timed run reports the skipped baseline
            factory()(**workload.inputs)


if __name__ == "__main__":
    precompile_jobs(call_implementations, list_gpu_stages()[sys.argv[1]])
