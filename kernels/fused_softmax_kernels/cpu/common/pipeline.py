"""A software pipeline: one loop makes a different pass over each of several tiles of one row.

A pass that only loads or stores leaves the arithmetic units idle, and a pass of exponentials leaves
memory idle. Fused, they take little longer than the slower one. Each tile moves through the stages
in order: a stage's `lag` is the number of calls of `advance_pipeline` since its tile entered. While
the pipeline fills and drains, some stages are inactive and must not access memory.
"""

import functools
import operator

from llvmlite import ir

from .tiles import Tile, TileType, advance_tile
from .vector import I64, Vector, inline


@inline
def make_next_stage(tile: Tile) -> Tile:
    """Returns the stage that follows `tile`. Call it before the first `advance_pipeline`."""
    next_stage = Tile(tile.builder, tile.value, TileType(tile.config, tile.numba_type.lag + 1))
    tile["is_active"] = next_stage["is_active"] = 0
    return next_stage


@inline
def advance_pipeline(first: Tile, last: Tile) -> ir.Value:
    """Moves each tile to the next stage, and returns whether any stage is active."""
    lags = range(last.numba_type.lag + 1)
    stages = [Tile(first.builder, first.value, TileType(first.config, lag)) for lag in lags]
    for lag in reversed(lags[1:]):
        for name in first.position_fields:
            stages[lag][name] = stages[lag - 1][name]
    first["is_active"] = Vector(first.builder, advance_tile(first)).to(I64)
    return (functools.reduce(operator.or_, (stage["is_active"] for stage in stages)) != 0).value


@inline
def is_active(stage: Tile) -> ir.Value:
    return (stage["is_active"] != 0).value
