"""The README's table: one row of geometric means per job."""

import statistics
from collections.abc import Callable, Sequence

from ..harness.records import Measurement
from ..harness.workload import Case
from ..workloads.cases import END_TO_END_SHAPES
from ..workloads.third_party import BASELINES
from .markdown import format_table

HEADER = "Job", "Speedup over PyTorch", "Over the best other baseline", "Memory, of PyTorch's"
BASELINE_NAMES = "PyTorch", "compiled", *BASELINES

type CaseFilter = Callable[[Case], bool]


def select_cases(
    families: str | Sequence[str], *functions: str, where: CaseFilter = lambda case: True
) -> CaseFilter:
    """Matches the cases of `families` that satisfy `where` and, if any are given, `functions`."""
    families = [families] if isinstance(families, str) else families
    return lambda c: c.family in families and c.function in (functions or [c.function]) and where(c)


JOBS = {
    "Softmax, 128 to 262,144 classes": select_cases("wide", "softmax"),
    "... with backward": select_cases("wide", "softmax+backward"),
    "Loss with backward, 128 to 262,144 classes": select_cases("wide", "loss+backward"),
    "Softmax and loss, 2 to 16 classes": select_cases("narrow"),
    "Softmax and loss on an inner dimension": select_cases("inner"),
    "Softmax and loss on transposed input": select_cases("transposed"),
    "Softmax and loss in calls 2.5 s apart": select_cases("idle"),
    "Softmax with a temperature and a mask": select_cases("options", "temperature, mask"),
    "Top-k probabilities": select_cases("topk"),
    "Top-k sampling, against transformers' own": lambda c: c.function.startswith("top-k, "),
    "KL and Jensen-Shannon with backward": select_cases("divergence"),
    "Linear layer and loss with backward": select_cases("linear", "linear loss+backward"),
    "Any function on under 100,000 elements": lambda c: c.family == "random" and c.numel < 1e5,
    **{f"A whole step: {name}": select_cases("end-to-end", name) for name in END_TO_END_SHAPES},
}


def find_best_other_baseline(row: Measurement) -> str | None:
    """Returns the fastest baseline that was timed, apart from the primary one."""
    names = [name for name in BASELINE_NAMES if name in row.ratios and name != row.primary_baseline]
    return min(names, key=lambda name: row.ratios[name][1], default=None)


def _format_mean_speedup(ratios: list[float]) -> str:
    if not ratios:
        return "not measured"
    mean = statistics.geometric_mean(ratios)
    return f"{mean:.{0 if mean >= 10 else 1 if mean >= 2 else 2}f}x"


def format_jobs(measurements: list[Measurement]) -> str:
    """The best other baseline is selected per case, in the cases that have a compiled one."""
    table_rows = []
    for job, is_member in JOBS.items():
        rows = [r for r in measurements if is_member(r.case) and r.primary_baseline in r.ratios]
        if rows:
            speedups = [r.ratios[r.primary_baseline][1] for r in rows]
            over_best = [
                r.ratios[find_best_other_baseline(r)][1] for r in rows if "compiled" in r.ratios
            ]
            memory = statistics.geometric_mean(
                max(r.peak_bytes["ours"], 1) / max(r.peak_bytes[r.primary_baseline], 1)
                for r in rows
            )
            memory_cell = f"{memory:.0%}" if memory >= 0.01 else "under 1%"
            table_rows.append([job, *map(_format_mean_speedup, (speedups, over_best)), memory_cell])
    return format_table(HEADER, table_rows)
