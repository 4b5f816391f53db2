"""Its Triton functions are correct, and its loss overwrites the logits, as Liger's does.

Its CuTe functions raise.
"""

from . import functional

__all__ = ["functional", "set_impl"]


def set_impl(name):
    functional.check_implementation(name)
