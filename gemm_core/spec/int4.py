"""How an Int4Matrix lies in memory: as 32-bit words, in tiles of 8 columns and 128 values of k.

A tile has 128 words of codes, and then a level for each group and column. Word 16c + 4t + v has
column c's codes for k = 32v + 8t + (0, 2, 4, 6, 1, 3, 5, 7), lowest first, as `mma` wants them. A
level is a float32 scale whose lowest four bits have given way to the zero. A value is
(code - zero) * scale, and padding has the scale 0.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from gemm_core.spec.regions import Region, packed_strides

Array = np.ndarray[Any, Any]
COLUMNS, DEPTH, _CODE_WORDS = 8, 128, 128
GROUPS = (32, 64, 128)
_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)


class Packing(NamedTuple):
    k: int
    n: int
    group: int
    # Whether its rows have been sorted by group. The words then end with each one's place in k.
    is_permuted: bool = False

    @property
    def tiles(self) -> Region:
        words = _CODE_WORDS + COLUMNS * DEPTH // self.group
        shape = -(-self.n // COLUMNS), -(-self.k // DEPTH), words
        return Region("b", 0, "int32", shape, packed_strides(shape))

    @property
    def order(self) -> Region | None:
        offset = 4 * prod(self.tiles.shape)
        return Region("b", offset, "int32", (self.k,), (1,)) if self.is_permuted else None

    @property
    def words(self) -> int:
        return prod(self.tiles.shape) + self.k * self.is_permuted


def level_scales(scales: Array) -> Array:
    """Rounded to what a level holds. That keeps any 16-bit value, and 20 bits of others."""
    return ((scales.astype(np.float32).view(np.uint32) + 8) & ~np.uint32(15)).view(np.float32)


def pack(codes: Array, scales: Array, zeros: Array, packing: Packing) -> Array:
    """Its tiles. `codes` is k x n, and the others have a row for each group."""
    down, across, _ = packing.tiles.shape

    def tiled(values: Array, depth: int) -> Array:
        padded = np.zeros((down * COLUMNS, across * depth), values.dtype)
        padded[: values.shape[1], : values.shape[0]] = values.T
        return padded.reshape(down, COLUMNS, across, depth).swapaxes(1, 2)

    eights = tiled(codes, DEPTH).reshape(down, across, COLUMNS, 4, 4, 8).swapaxes(3, 4)
    words = np.zeros(eights.shape[:-1], np.uint32)
    for place, shift in enumerate(_SHIFTS):
        words |= eights[..., place].astype(np.uint32) << shift
    levels = level_scales(scales).view(np.uint32) | zeros.astype(np.uint32)
    levels = tiled(levels, DEPTH // packing.group).swapaxes(2, 3)
    parts = [each.reshape(down, across, prod(each.shape[2:])) for each in (words, levels)]
    return np.concatenate(parts, axis=2).view(np.int32)


def unpack(tiles: Array) -> Array:
    """The float32 values of some tiles, padding included, with a row for each column."""
    (down, across, _), bits = tiles.shape, tiles.view(np.uint32)
    words = bits[..., :_CODE_WORDS].reshape(down, across, COLUMNS, 4, 4).swapaxes(3, 4)
    levels = bits[..., _CODE_WORDS:].reshape(down, across, -1, COLUMNS, 1).swapaxes(2, 3)
    codes = (words[..., None] >> _SHIFTS & 15).reshape(*levels.shape[:-1], -1)
    steps = codes.astype(np.float32) - (levels & 15).astype(np.float32)
    values: Array = steps * (levels & ~np.uint32(15)).view(np.float32)
    return values.swapaxes(1, 2).reshape(down * COLUMNS, across * DEPTH)
