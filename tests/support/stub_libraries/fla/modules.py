"""Raises an error other than ImportError on import."""

raise OSError("a shared library is missing")
