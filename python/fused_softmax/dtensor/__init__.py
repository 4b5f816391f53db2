"""Unwraps DTensor arguments and wraps the results."""
