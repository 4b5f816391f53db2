"""Every public name has a docstring that documents its parameters, and whose examples pass."""

import doctest
import inspect
import re

import pytest
import torch

import fused_softmax as fs

PUBLIC_OBJECTS = {name: getattr(fs, name) for name in fs.__all__} | {
    f"special.{name}": getattr(fs.special, name) for name in ("softmax", "log_softmax", "logsumexp")
}
# Users call everything except the result records and the `special` namespace.
CALLABLE_NAMES = sorted(PUBLIC_OBJECTS.keys() - {"Sample", "TokenStats", "special"})


def get_docstring(name):
    """Unlike `inspect.getdoc`, does not fall back to the docstring of a base class."""
    return inspect.cleandoc(PUBLIC_OBJECTS[name].__doc__ or "")


def parse_documented_parameters(docstring):
    """Returns the names in the entries `name:`, `name (type):` and `a, b:` under `Args:`."""
    sections = re.findall(r"^(?:Args|Keyword args):\n((?: .*\n?)+)", docstring, re.MULTILINE)
    text = re.sub(r",\n +", ", ", "\n".join(sections))  # a list of names can span lines
    entries = re.findall(r"^ {4}([\w*][\w*, ]*)(?:\(.*?\))?:", text, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(entries)))


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_examples_pass(name):
    docstring, report = get_docstring(name), []
    test = doctest.DocTestParser().get_doctest(docstring, {"torch": torch, "fs": fs}, name, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    results = runner.run(test, out=report.append)
    assert docstring and not results.failed, "".join(report)
    assert results.attempted or name not in CALLABLE_NAMES, f"{name} has no example"


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_args_section_names_exactly_the_parameters(name):
    parameters = inspect.signature(PUBLIC_OBJECTS[name]).parameters
    assert parse_documented_parameters(get_docstring(name)) == set(parameters)
