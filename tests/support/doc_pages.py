"""Runs the Python blocks of a page under docs/."""

import re
from types import SimpleNamespace

from support.processes import ROOT


def read_snippets(page_name):
    """Returns `(heading, source)` pairs in the page's order."""
    page, snippets = (ROOT / "docs" / page_name).read_text(), []
    for match in re.finditer(r"^```python\n(.*?)^```|^#+ ([^\n]*)", page, re.DOTALL | re.MULTILINE):
        if match[2]:
            heading = match[2]
        else:
            snippets.append((heading, match[1]))
    return snippets


def run_snippets(snippets):
    """Runs them as one program, and returns a copy of its globals after each."""
    namespace, snapshots = {}, []
    for heading, source in snippets:
        exec(compile(source, heading, "exec"), namespace)
        snapshots.append(SimpleNamespace(**namespace))
    return snapshots
