"""Times the linear loss with backward on language models' heads, from one token up.

The head "LoRA" has a frozen weight and a rank-16 adapter. The implementations share their inputs,
so that the large heads fit in memory.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from ..harness.device import IS_GPU_RUN
from ..harness.measurement import measure_case
from ..harness.records import Measurement, ResultLog, SkippedBaseline
from ..harness.timing import Schedule
from ..harness.workload import Case
from ..reporting.markdown import format_duration, format_row, format_table
from ..reporting.report import format_skipped_baselines
from ..reporting.summary import find_best_other_baseline
from ..workloads.cases import DTYPES, LM_HEADS
from ..workloads.implementations import make_workload

HEADS = *LM_HEADS, "LoRA"
LORA_HEAD, LORA_TOKEN_COUNT = (896, 150_000), 4096
TOKEN_COUNTS = 1, 24, 512, 2048, 16_384
MAX_MULTIPLICATIONS = 1e14 if IS_GPU_RUN else 7e11  # per matmul; a float32 one counts twice
SCHEDULE = Schedule(total_seconds=8, max_rounds=9)
HEADER = "Head", "Tokens", "dtype", "Time", "Unfused", "Three matmuls", "Best other baseline"
HEADER += ("Peak MB, ours / unfused",)


def list_head_cases(head: str, dtype: str, token_counts: list[int] | None) -> list[Case]:
    """Without `token_counts`, uses the head's defaults, up to `MAX_MULTIPLICATIONS`."""
    if head == "LoRA":
        return [
            Case("LM heads", "LoRA loss+backward", (count, *LORA_HEAD), dtype=dtype)
            for count in token_counts or [LORA_TOKEN_COUNT]
        ]
    cases = [
        Case("LM heads", "linear loss+backward", (count, *LM_HEADS[head]), dtype=dtype)
        for count in token_counts or TOKEN_COUNTS
    ]
    max_numel = MAX_MULTIPLICATIONS / (2 if dtype == "float32" else 1)
    return [case for case in cases if token_counts or case.numel <= max_numel]


def format_cells(row: Measurement) -> list[str]:
    speedups = {name: f"{quartiles[1]:.2f}x" for name, quartiles in row.ratios.items()}
    best = find_best_other_baseline(row)
    return [
        *(str(row.case.shape[0]), row.case.dtype, format_duration(row.seconds["ours"])),
        *(speedups.get(name, "") for name in ("PyTorch", "three matmuls")),
        f"{speedups[best]} {best}" if best else "",
        " / ".join(f"{peak / 1e6:.1f}" for peak in row.peak_bytes.values()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS)
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    arguments = parser.parse_args()
    print(format_table(HEADER))
    with tempfile.NamedTemporaryFile() as file:
        log = ResultLog(Path(file.name))
        for head, dtype in itertools.product(arguments.heads, arguments.dtypes):
            for case in list_head_cases(head, dtype, arguments.tokens):
                row = measure_case(case, make_workload(case), log, SCHEDULE, copy_count=0)
                print(format_row([head, *format_cells(row)]), flush=True)
        print("", *format_skipped_baselines(log.read_records(SkippedBaseline)), sep="\n")


if __name__ == "__main__":
    main()
