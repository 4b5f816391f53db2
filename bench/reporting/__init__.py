"""Turns result logs into Markdown tables and a plot."""
