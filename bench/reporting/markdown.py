"""Formats tables and durations."""

from collections.abc import Iterable, Sequence


def format_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))


def format_duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"
