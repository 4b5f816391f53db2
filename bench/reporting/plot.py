"""The README's plot: float32 speedup against the class count, at the two largest input sizes."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from ..harness.records import Measurement
from ..workloads.cases import MAIN_FUNCTIONS
from .summary import BASELINE_NAMES

LABELS = {"ours": "fused-softmax", "compiled": "torch.compile"}
SPEEDUP_TICKS = 0.25, 0.5, 1, 2, 4, 8, 16, 32
CLASS_TICKS = {2: "2", 10: "10", 100: "100", 1000: "1k", 10_000: "10k", 100_000: "100k"}


def _get_size_exponent(row: Measurement) -> int:
    return int(math.log2(row.case.numel))


def _compute_speedup(row: Measurement, name: str) -> float:
    """Returns eager PyTorch's time divided by that of the implementation `name`."""
    return row.ratios["PyTorch"][1] / (1 if name == "ours" else row.ratios[name][1])


def save_plot(rows: list[Measurement], hardware: str, path: Path) -> None:
    rows = [r for r in rows if r.case.family in ("narrow", "wide") and r.case.dtype == "float32"]
    rows = sorted((r for r in rows if "PyTorch" in r.ratios), key=lambda r: r.case.shape[1])
    exponents = sorted({*map(_get_size_exponent, rows)})[-2:] or [0]
    names = ["ours", *(n for n in BASELINE_NAMES[1:] if any(n in r.ratios for r in rows))]
    figure = Figure((10, 0.9 + 2.6 * len(exponents)), layout="constrained")
    grid = figure.subplots(len(exponents), 3, sharex=True, sharey=True, squeeze=False)
    lines = {}
    for axes_row, exponent in zip(grid, exponents, strict=True):
        sized_rows = [row for row in rows if _get_size_exponent(row) == exponent]
        for axes, function in zip(axes_row, MAIN_FUNCTIONS, strict=True):
            lines["PyTorch"] = axes.axhline(1, color="black", linewidth=1)
            for index, name in enumerate(names):
                timed = [r for r in sized_rows if r.case.function == function and name in r.seconds]
                x, y = [r.case.shape[1] for r in timed], [_compute_speedup(r, name) for r in timed]
                (lines[LABELS.get(name, name)],) = axes.plot(x, y, "o-", ms=3, c=f"C{index}")
            axes.set(title=f"{function}, {2**exponent / 1e6:.0f}M elements", xlim=(1.5, 4e5))
            axes.set(xscale="log", yscale="log")
            axes.grid(alpha=0.3)
        axes_row[0].set_ylabel("speedup over PyTorch")
    for axes in grid[-1]:
        axes.set_yticks(SPEEDUP_TICKS, [f"{tick}x" for tick in SPEEDUP_TICKS])
        axes.set_xticks(list(CLASS_TICKS), list(CLASS_TICKS.values()))
        axes.set_xlabel("classes")
        axes.minorticks_off()
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.suptitle(f"float32 on {hardware}")
    figure.savefig(path, dpi=90)
