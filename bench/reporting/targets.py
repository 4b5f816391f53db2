"""The project's speed targets. Each summarizes one ratio over a subset of the cases."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from ..harness.records import Measurement
from ..workloads.cases import (
    LINEAR_LOSSES,
    MAIN_FAMILIES,
    MAIN_FUNCTIONS,
    NUMPY_FUNCTIONS,
    OPTION_FUNCTIONS,
)
from ..workloads.sampling import is_filtered_softmax
from .markdown import format_table
from .summary import BASELINE_NAMES, CaseFilter, select_cases

type Metric = Callable[[Measurement], float | None]

# The number of tensors of the input's size that each function must read or write.
PASS_COUNTS = {"softmax": 2, "softmax+backward": 5, "loss+backward": 3}
SOFTMAX, SOFTMAX_BACKWARD, LOSS = MAIN_FUNCTIONS


def _make_speedup_metric(*baselines: str) -> Metric:
    """Returns the metric of our speedup over the fastest of `baselines`."""
    return lambda row: min((row.ratios[n][1] for n in baselines if n in row.ratios), default=None)


def _compute_copy_fraction(row: Measurement) -> float | None:
    ratio = row.ratios.get("copy")
    return ratio and ratio[1] * PASS_COUNTS[row.case.function] / 2


def _get_wall_speedup(row: Measurement) -> float | None:
    ratio = row.wall_ratios.get("PyTorch")
    return ratio and ratio[1]


class Target(NamedTuple):
    label: str
    cpu_goal: str | None  # None omits the row on that device, and "" reports it with no goal
    gpu_goal: str | None
    is_member: CaseFilter
    metric: Metric | str = "PyTorch"  # or the name of a baseline


def _list_targets() -> list[Target]:
    select, over_best = select_cases, _make_speedup_metric(*BASELINE_NAMES)
    is_draw = select("sampling", where=lambda c: not is_filtered_softmax(c))
    # fmt: off
    return [
        Target("Softmax bandwidth over a copy's, 256 to 32,768", None, "0.90x",
               select("wide", SOFTMAX, SOFTMAX_BACKWARD,
                      where=lambda c: 256 <= c.shape[1] <= 32_768), _compute_copy_fraction),
        Target("Softmax bandwidth over a copy's, wider", None, "0.75x; 0.90x",
               select("wide", SOFTMAX, SOFTMAX_BACKWARD, where=lambda c: c.shape[1] > 32_768),
               _compute_copy_fraction),
        Target("Loss with backward", None, "2.5x", select("wide", LOSS)),
        Target("... against `logits.float()`", None, "5x", select("wide"), "PyTorch, float()"),
        Target("Softmax with backward, all four families", None, "2x mean",
               select(MAIN_FAMILIES, SOFTMAX_BACKWARD)),
        Target("Against the best other library", None, "0.97x", select(MAIN_FAMILIES),
               _make_speedup_metric(*BASELINE_NAMES[1:])),
        Target("Softmax wall time", None, "0.9x", select(("small", *MAIN_FAMILIES), SOFTMAX),
               _get_wall_speedup),
        *(Target(f"Wide rows, {name}", "2x mean, 1.3x worst", None, select("wide", name))
          for name in MAIN_FUNCTIONS),
        Target("Wide rows, against `torch.compile`", "", None, select("wide"), "compiled"),
        Target("Wide rows in cache with backward, float32, from 300,000 elements", "1.5x", None,
               select(("wide", "few rows"), SOFTMAX_BACKWARD,
                      where=lambda c: c.dtype == "float32" and 3e5 <= c.numel < 1 << 23)),
        Target("16M elements", "", None, select("wide", where=lambda c: c.dtype == "float32"
               and c.numel >= 1 << 24 and c.shape[1] in (1000, 50_257))),
        Target("... where PyTorch reuses its memory too", "", None, select("warm memory")),
        Target("All four families of shapes", "3x mean", None, select(MAIN_FAMILIES)),
        Target("... on shapes drawn at random", "3.5x mean", None, select("random shapes")),
        Target("... from 300,000 elements", "1.5x worst", None,
               select("random shapes", where=lambda c: c.numel >= 3e5)),
        Target("Calls 2.5 s apart", "3x", None, select("idle")),
        Target("... against ONNX Runtime", "1x", None, select("idle"), "ONNX Runtime"),
        Target("Dynamic shapes", "", None, select("dynamic shapes")),
        Target("Transposed inputs", "1x worst", "1x worst", select("transposed")),
        *(Target(f"{family.capitalize()}, {label}", *goals, select(family, *functions))
          for family, *goals in (("narrow", "4x", "2x"), ("inner", "2.5x", "3x"),
                                 ("few rows", "2.5x", "5x"))
          for label, *functions in (("softmax", SOFTMAX),
                                    ("with backward", SOFTMAX_BACKWARD, LOSS))),
        *(Target(f"Options: {name}", "3x", "3x", select("options", name))
          for name in OPTION_FUNCTIONS),
        *(Target(f"Against SciPy: {name}", "5x", None, select("NumPy", name), "SciPy")
          for name in NUMPY_FUNCTIONS),
        Target("Other operators under `override`", "", None, select("override")),
        Target("Against ONNX Runtime", "2x mean", None, select(MAIN_FAMILIES), "ONNX Runtime"),
        Target("... on wide rows in cache", "1.3x", None,
               select(("wide", "few rows"), where=lambda c: c.numel < 1 << 23), "ONNX Runtime"),
        Target("Loss with backward on 32 x 10", "0.7x", "", select("small", LOSS)),
        Target("Random cases, 100,000 elements up", "", "",
               select("random", where=lambda c: c.numel >= 1e5)),
        Target("Random cases, smaller", "1x mean", "1x mean",
               select("random", where=lambda c: c.numel < 1e5)),
        Target("Random cases, smaller, eager", "", "",
               select("random", where=lambda c: c.numel < 1e5 and c.interface != "compiled")),
        Target("Random cases, smaller, compiled", "", "",
               select("random", where=lambda c: c.numel < 1e5 and c.interface == "compiled")),
        Target("Divergence", "6x mean, 3x worst", "", select("divergence")),
        Target("... against `torch.compile`", "2x mean", "2x mean", select("divergence"),
               "compiled"),
        Target("Linear divergence against its four matmuls", "0.87x", "0.87x", select("linear"),
               "four matmuls"),
        Target("Softmax with a bias", "3x", "2x", select("bias")),
        Target("Top-k", "5x mean, 3x worst", "3x", select("topk")),
        Target("Sampling against the warpers", "40x mean, 10x worst", "20x", is_draw,
               "transformers"),
        Target("... on one row", "15x", "20x", lambda c: is_draw(c) and c.shape[0] == 1,
               "transformers"),
        Target("Top-k sampling against `topk`, then `multinomial`", "3x", "",
               select("sampling", where=lambda c: c.function.startswith("top-k"))),
        Target("Sampling against FlashInfer", None, "2x", is_draw, "FlashInfer"),
        Target("Top-p softmax against the warper and a softmax", "10x", "", is_filtered_softmax,
               "transformers"),
        Target("Linear loss against its three matmuls", "0.91x", "0.87x", select("linear"),
               "three matmuls"),
        Target("Linear loss against the unfused form", "1x", "1x",
               select("linear", LINEAR_LOSSES[0])),
        Target("... against the best baseline", "", "", select("linear", LINEAR_LOSSES[0]),
               over_best),
        Target("... with 60% of the tokens ignored", "2x", "2x", select("linear", LINEAR_LOSSES[1]),
               over_best),
    ]
    # fmt: on


def format_targets(rows: list[Measurement], gpu: bool) -> str:
    """Returns a table of the device's targets that have at least one measurement."""
    table_rows = []
    for label, cpu_goal, gpu_goal, is_member, metric in _list_targets():
        goal = gpu_goal if gpu else cpu_goal
        metric = _make_speedup_metric(metric) if isinstance(metric, str) else metric
        ratios = [ratio for row in rows if is_member(row.case) and (ratio := metric(row))]
        if goal is not None and ratios:
            mean = statistics.geometric_mean(ratios)
            table_rows.append(
                [label, goal, f"{mean:.2f}x", f"{min(ratios):.2f}x", f"{len(ratios)}"]
            )
    return format_table(["Measure", "Target", "Geometric mean", "Worst", "Cases"], table_rows)
