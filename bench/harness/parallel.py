"""Fills the compilers' disk caches from several processes, so that a timed run compiles nothing."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from .device import limit_items
from .records import summarize_error

MAX_PROCESSES = 16  # each has a CUDA context and a case's tensors


def _run_job(function: Callable, job: object) -> None:
    try:
        function(job)
    except Exception as error:  # such as running out of memory. The timed run then compiles it.
        print(f"not precompiled: {job}: {summarize_error(error)}")
    torch.cuda.empty_cache()


def precompile_jobs(function: Callable, jobs: Sequence) -> None:
    """Calls `function(job)` for each job, in worker processes."""
    jobs = limit_items(jobs)
    process_count = min(os.cpu_count(), MAX_PROCESSES, len(jobs))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # otherwise each worker starts its own pool
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_run_job, function), jobs))
