"""Fused softmax and cross-entropy for PyTorch."""

import sys

from . import special
from .functional.cross_entropy import (
    cross_entropy,
    linear_cross_entropy,
    softmax_with_cross_entropy,
)
from .functional.divergence import divergence, linear_divergence
from .functional.logsumexp import logsumexp
from .functional.sample import Sample, sample
from .functional.softmax import log_softmax, softmax
from .functional.token_stats import TokenStats, linear_token_stats, token_stats
from .functional.topk import topk
from .huggingface import patch, unpatch
from .modules import CrossEntropyLoss, DivergenceLoss, LinearCrossEntropyLoss, LogSoftmax, Softmax
from .overrides import override
from .runtime.backends import backend

__all__ = [
    "CrossEntropyLoss",
    "DivergenceLoss",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "Sample",
    "Softmax",
    "TokenStats",
    "backend",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_stats",
    "log_softmax",
    "logsumexp",
    "override",
    "patch",
    "sample",
    "softmax",
    "softmax_with_cross_entropy",
    "special",
    "token_stats",
    "topk",
    "unpatch",
]

# A pickled model that holds one of the names above records its module. These are format 1's.
for _module in "activations", "backends", "losses":
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]
