"""Writes the results of a run, complete or partial, as one Markdown file and one plot."""

import collections
import re
import sys
from pathlib import Path

from ..harness.records import Failure, Machine, Measurement, ResultLog, SkippedBaseline, Startup
from ..harness.workload import Case
from ..workloads.cases import DYNAMIC_SHAPE_COUNT, list_cases
from .markdown import format_duration, format_table
from .plot import save_plot
from .summary import format_jobs
from .targets import PASS_COUNTS, format_targets

HEADER = "Function", "Input", "Time", "GB/s, ours / copy", "Ratio (quartiles)"


def _format_cells(row: Measurement, skipped: list[SkippedBaseline], gpu: bool) -> list[str]:
    case, pass_count = row.case, PASS_COUNTS.get(row.case.function)
    gigabytes = row.input_bytes / 1e9
    bandwidth = f"{pass_count * gigabytes / row.seconds['ours']:.0f}" if pass_count else ""
    if "copy" in row.seconds:
        bandwidth += f" / {2 * gigabytes / row.seconds['copy']:.0f}"
    ratios = [
        f"{name}{', in place' * (name in row.in_place_names)} **{mid:.2f}** ({low:.2f}-{high:.2f})"
        for name, (low, mid, high) in row.ratios.items()
        if name != "copy"
    ]
    ratios += [f"{record.baseline} {record.status}" for record in skipped if record.case == case]
    if gpu and "PyTorch" in row.wall_ratios:
        ratios.append(f"PyTorch's wall time **{row.wall_ratios['PyTorch'][1]:.2f}**")
    notes = [f"dim {case.dim}"] * (case.dim != 1) + ["runs PyTorch's"] * row.uses_native_softmax
    notes += [case.interface] * (case.interface in ("module", "compiled"))
    return [
        ", ".join([case.function, *notes]),
        "x".join(map(str, case.shape)) + " " + case.dtype.replace("float", "f"),
        format_duration(row.seconds["ours"]),
        bandwidth,
        "; ".join(ratios),
        " / ".join(f"{peak / 1e6:.1f}" for peak in row.peak_bytes.values()),
    ]


def _format_coverage(cases: list[Case], outcomes: dict[Case, Measurement | Failure]) -> list[str]:
    """Returns paragraphs that count the measured and missing cases, and list the failed ones."""
    failures = [[str(r.case), r.reason] for r in outcomes.values() if isinstance(r, Failure)]
    line = f"Measured {len(outcomes) - len(failures)} of {len(cases)} cases."
    if missing := collections.Counter(case.family for case in cases if case not in outcomes):
        line += f" Not run: {', '.join(f'{count} {family}' for family, count in missing.items())}."
    failure_section = ["## Failed cases", format_table(["Case", "Reason"], failures)]
    return [line, *failure_section] if failures else [line]


def format_skipped_baselines(skipped: list[SkippedBaseline]) -> list[str]:
    """Returns a heading and a table with one row per baseline and status, or nothing."""
    groups = collections.defaultdict(list)
    for record in skipped:
        groups[record.baseline, record.status].append(record)
    rows = [[*key, str(len(g)), str(g[0].case), g[0].reason] for key, g in groups.items()]
    header = "Baseline", "Status", "Cases", "First case", "Reason"
    return ["## Skipped baselines", format_table(header, rows)] if rows else []


def _format_cache_miss_cost(row: Measurement) -> str:
    seconds = row.seconds["ours"] * (1 - row.ratios["cached shapes"][1]) / DYNAMIC_SHAPE_COUNT
    return (
        f'An uncached shape adds {format_duration(seconds)} to "{row.case.function}" '
        "(target 20 us per kernel)."
    )


def write_report(output_directory: Path) -> None:
    """Reads every .jsonl log there. If logs share a case, the one whose name sorts last is used."""
    logs = [ResultLog(path) for path in sorted(output_directory.glob("*.jsonl"))]

    def read_records(*record_types: type) -> list:
        return [record for log in logs for record in log.read_records(*record_types)]

    machines = read_records(Machine) or sys.exit(f"no results in {output_directory}")
    machine = machines[0]
    gpu, cases = machine.is_gpu_run, list_cases(machine.is_gpu_run)
    outcomes = {record.case: record for record in read_records(Measurement, Failure)}
    rows = [row for row in map(outcomes.get, cases) if isinstance(row, Measurement)]
    skipped = list({(r.case, r.baseline): r for r in read_records(SkippedBaseline)}.values())
    paragraphs = [
        f"# {machine.hardware}",
        ", ".join(f"{name} {version}" for name, version in machine.versions.items())
        + f". Commit {', '.join(dict.fromkeys(m.commit for m in machines))}.",
        "A ratio is the baseline's time over ours: above 1 we are faster. The baseline is eager "
        "PyTorch unless another is named. [Method](../../docs/benchmarks.md).",
    ]
    if machine.is_smoke_test:
        paragraphs.append("**These figures mean nothing: each case ran on a tiny CPU tensor.**")
    summary = [
        *_format_coverage(cases, outcomes),
        *format_skipped_baselines(skipped),
        *("## Jobs", format_jobs(rows), "## Targets", format_targets(rows, gpu)),
    ]
    paragraphs += summary
    paragraphs += [
        f"Import after torch: {startup.import_seconds:.2f} s (target 0.1). First call: "
        f"{startup.cold_seconds:.1f} s (3), or {startup.warm_seconds:.1f} s with a warm disk "
        "cache (1)."
        for startup in read_records(Startup)
    ]
    paragraphs += [
        _format_cache_miss_cost(row)
        for row in rows
        if "cached shapes" in row.ratios and row.case.numel < 1e5 and len(row.case.shape) < 4
    ]
    for family in dict.fromkeys(row.case.family for row in rows):
        family_rows = [row for row in rows if row.case.family == family]
        header = *HEADER, f"Peak MB, ours / {family_rows[0].primary_baseline}"
        table = format_table(header, (_format_cells(row, skipped, gpu) for row in family_rows))
        paragraphs += [f"## {family[0].upper()}{family[1:]}", table]

    path = output_directory / (re.sub(r"\W+", "-", machine.hardware.lower()) + ".md")
    path.write_text("\n\n".join(paragraphs) + "\n")
    save_plot(rows, machine.hardware, path.with_suffix(".png"))
    print(*summary, f"Every case: {path} and .png", sep="\n\n")
