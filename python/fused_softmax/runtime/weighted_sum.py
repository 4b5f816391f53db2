"""Launches the kernel for a weighted sum of exponentials."""

from fused_softmax_kernels.signatures import (
    WEIGHTED_SUM,
    CompileFlags,
    Scalars,
    WeightedSum,
    WeightedTerms,
)

from .allocate import META
from .launch_cache import get_entry


def compute_weighted_sum(terms: WeightedTerms, dim: int, backend: str) -> WeightedSum:
    def describe_outputs() -> WeightedSum:
        rows = terms.x.new_empty(terms.x.select(dim, 0).shape, device=META)
        return WeightedSum(rows, rows, rows)

    entry = get_entry(WEIGHTED_SUM, dim, backend, CompileFlags(), (terms,), None, describe_outputs)
    return WeightedSum._make(entry.run(Scalars(), terms))
