"""The series that all backends use for a divergence between close probabilities."""

import math

MAX_SERIES_ARGUMENT = 0.5  # the series is used where abs(log(p / q)) is less than this
# The coefficients of (x - 1 + exp(-x)) / x^2, from the constant term up. float64 needs all of them.
KL_SERIES = tuple((-1) ** k / math.factorial(k + 2) for k in range(14))
FLOAT32_TERM_COUNT = 7
