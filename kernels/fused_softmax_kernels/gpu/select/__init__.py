"""Top-k, the filters and sampling, without a sort. docs/gpu.md describes the algorithm.

A class's key is the value that it is ranked by: see `rows.load_keys`. These kernels are compiled
without FMA contraction, so that a key has the same bits in every launch and pass.
"""
