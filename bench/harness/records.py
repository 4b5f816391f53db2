"""The records of a benchmark run, and the log that each is appended to as soon as it is known."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from .timing import Quartiles
from .workload import Case


class Machine(NamedTuple):
    hardware: str
    versions: dict[str, str]
    commit: str
    is_gpu_run: bool
    is_smoke_test: bool


class Measurement(NamedTuple):
    case: Case
    input_bytes: int
    seconds: dict[str, float]  # each implementation's median device time
    ratios: Quartiles  # of each other implementation's device time to ours
    wall_ratios: Quartiles
    primary_baseline: str
    peak_bytes: dict[str, int]
    in_place_names: list[str]  # the implementations that overwrite their input
    uses_native_softmax: bool


class SkippedBaseline(NamedTuple):
    """A baseline that was not timed on a case."""

    case: Case
    baseline: str
    status: Literal["unavailable", "unsupported", "incorrect", "crashed"]
    reason: str


class Failure(NamedTuple):
    """A case with no measurement."""

    case: Case
    reason: str


class Running(NamedTuple):
    """What is about to run. As the last record of a log, it identifies the cause of a crash."""

    case: Case
    baseline: str | None = None


class Startup(NamedTuple):
    import_seconds: float
    cold_seconds: float
    warm_seconds: float


Record = Machine | Measurement | SkippedBaseline | Failure | Running | Startup
_RECORD_TYPES = {record_type.__name__: record_type for record_type in Record.__args__}


def _parse_record(line: str) -> Record:
    fields = json.loads(line)
    if "case" in fields:
        case = Case(*fields["case"])
        fields["case"] = case._replace(shape=tuple(case.shape))
    return _RECORD_TYPES[fields.pop("kind")](**fields)


class ResultLog:
    """A JSON Lines file with one record per line."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append_record(self, record: Record) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"kind": type(record).__name__, **record._asdict()}) + "\n")

    def read_records(self, *record_types: type) -> list:
        """Returns the records of `record_types`, by default all."""
        lines = self.path.read_text().split("\n")[:-1]  # a line with no newline was truncated
        return [r for r in map(_parse_record, lines) if isinstance(r, record_types or Record)]

    def record_crash(self) -> None:
        """If the last process died, attributes that to the running baseline, or else the case."""
        match self.read_records():
            case [*_, Running(case, None)]:
                self.append_record(Failure(case, "the process died, hung or had a CUDA error"))
            case [*_, Running(case, baseline)]:
                reason = f"it terminated the process on {case}"
                self.append_record(SkippedBaseline(case, baseline, "crashed", reason))


def summarize_error(error: BaseException) -> str:
    """Returns the error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
