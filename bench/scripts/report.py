"""Writes the report of a run: python -m bench.scripts.report OUTPUT_DIRECTORY"""

import sys
from pathlib import Path

from ..reporting.report import write_report

if __name__ == "__main__":
    write_report(Path(sys.argv[1]))
