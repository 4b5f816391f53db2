"""The benchmark cases, and the inputs and implementations of each."""
