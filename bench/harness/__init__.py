"""Validates, times and records implementations, whatever they compute."""
