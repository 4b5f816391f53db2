"""Terminates the process, as a fault in native code would."""

import os


def linear_cross_entropy(x, weight, target):
    os._exit(1)
