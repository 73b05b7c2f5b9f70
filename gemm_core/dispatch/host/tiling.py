"""Cuts a product of host arrays into tiles that overlap their transfers and fit a budget."""

from math import prod
from typing import NamedTuple

from gemm_core.planner.blocks import Block, Grid
from gemm_core.planner.recipe import Recipe
from gemm_core.spec.dtypes import DTYPES, sum_dtype
from gemm_core.spec.operands import OPERANDS, VECTORS
from gemm_core.spec.regions import Region, round_up

# Below this many bytes, one tile is as fast as several.
_WORTH_OVERLAPPING = 32 * 2**20
_OVERLAPPED_TILES = 8
_SMALLEST = 16
# A piece of k may be this many times shorter than a tile of out is wide.
_THINNEST_PIECE = 16


class TiledOperand(NamedTuple):
    """An operand in its part in a row-major GEMM, and the axes of a `Block` that it runs along."""

    name: str
    region: Region
    # For each of its three axes; None where it repeats.
    axes: tuple[int | None, ...]

    def extents(self, size: Block) -> tuple[int, ...]:
        """The out of swiglu is narrower than the block."""
        pairs = zip(self.axes, self.region.shape, strict=True)
        return tuple([1 if axis is None else min(size[axis], most) for axis, most in pairs])

    def part(self, start: Block, size: Block) -> Region:
        starts = tuple([0 if axis is None else start[axis] for axis in self.axes])
        return self.region.block(starts, self.extents(size))

    @property
    def turned(self) -> bool:
        """Whether its tiles travel column by column, as they lie on the host."""
        return self.name in ("a", "b") and self.region.runs_down()


def tiled_operands(recipe: Recipe) -> dict[str, TiledOperand]:
    operands = {}
    for name, region in recipe.operands.items():
        if name in VECTORS:
            axes = [axis if stride else None for axis, stride in enumerate(region.strides)]
        else:
            axes = [
                0 if region.strides[0] else None,
                *map(Block._fields.index, OPERANDS[name].axes),
            ]
        operands[name] = TiledOperand(name, region, tuple(axes))
    return operands


class Tiling(Grid):
    """Where each operand's tiles lie on the GPU, for blocks of one size."""

    def __init__(self, recipe: Recipe, block: Block) -> None:
        spec = recipe.spec
        super().__init__(Block(spec.batch, spec.m, spec.n, spec.k), block)
        self.in_pieces = block.k < spec.k
        # Pieces of k are added up in the compute type, and finished once.
        self.sum_dtype = spec.out_dtype
        if self.in_pieces and spec.compute != "fp16":
            self.sum_dtype = sum_dtype(spec.out_dtype)
        finishes = self.sum_dtype != spec.out_dtype or spec.bias or spec.activation
        self.nbytes = 0
        self.sums = (
            self._take(prod(block[:3]), self.sum_dtype) if self.in_pieces and finishes else None
        )
        # Two buffers let one tile travel while the other is in use. A tile of out that takes many
        # pieces of k is better made larger, since each one means reading a and b again.
        self.offsets: dict[str, list[int]] = {}
        for operand in tiled_operands(recipe).values():
            changes = operand.extents(block) != operand.extents(self.whole)
            count = 2 if changes and not (operand.name == "out" and self.in_pieces) else 1
            elements = prod(operand.extents(block))
            self.offsets[operand.name] = [
                self._take(elements, operand.region.dtype) for _ in range(count)
            ]

    def _take(self, elements: int, dtype: str) -> int:
        offset = self.nbytes
        self.nbytes += round_up(elements * DTYPES[dtype].size, 256)
        return offset


def _cut(block: Block, whole: Block, axis: str, pieces: int) -> Block:
    size = -(-getattr(whole, axis) // pieces)
    if axis != "batch":
        granule = 128 if size > 1024 else _SMALLEST
        size = min(round_up(size, granule), (getattr(block, axis) - 1) // _SMALLEST * _SMALLEST)
    return block._replace(**{axis: size})


def _wider_axis(block: Block, recipe: Recipe) -> str:
    return "m" if block.m >= block.n or "n" in recipe.uncut else "n"


def choose_tiling(recipe: Recipe, budget: int | None) -> Tiling:
    """The best that fits `budget` bytes, or the smallest if none does."""
    spec = recipe.spec
    whole = Block(spec.batch, spec.m, spec.n, spec.k)
    tiling = Tiling(recipe, whole)
    if tiling.nbytes >= _WORTH_OVERLAPPING:
        # The smaller input stays on the GPU while the other streams past it.
        axis = "batch" if spec.batch >= _OVERLAPPED_TILES else _wider_axis(whole, recipe)
        if axis == "batch" or getattr(whole, axis) >= _OVERLAPPED_TILES * 128:
            tiling = Tiling(recipe, _cut(whole, whole, axis, _OVERLAPPED_TILES))
    if budget is None or tiling.nbytes <= budget:
        return tiling

    block = whole
    while (tiling := Tiling(recipe, block)).nbytes > budget:
        axis = _wider_axis(block, recipe)
        widest = getattr(block, axis)
        if block.batch > 1:
            axis = "batch"
        elif block.k > max(_SMALLEST, widest // _THINNEST_PIECE) and "k" not in recipe.uncut:
            axis = "k"
        elif widest <= _SMALLEST:
            break
        pieces = -(-getattr(whole, axis) // getattr(block, axis))
        doubles = axis in ("batch", "k") or tiling.nbytes > 4 * budget
        block = _cut(block, whole, axis, 2 * pieces if doubles else pieces + 1 + pieces // 8)
    return tiling
