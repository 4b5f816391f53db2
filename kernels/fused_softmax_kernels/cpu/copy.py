"""Copies a tensor to another layout. Unlike `copy_`, it transposes tiles in registers."""

from .common.memory import load_tile, store_tile
from .common.tiles import Tile, advance_tile, begin_tiles, count_steps


def copy(job: Tile) -> None:
    tile = begin_tiles(job)
    while advance_tile(tile):
        for step in range(count_steps(tile)):
            store_tile(tile, "out.x", step, load_tile(tile, "source.x", step))
