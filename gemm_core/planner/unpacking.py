"""The parts of quantised operands that one block of a product needs."""

from gemm_core.planner.blocks import Block
from gemm_core.planner.recipe import Recipe
from gemm_core.runtime.steps import Copy, ScaleBlocks, Step, UnpackInt4
from gemm_core.spec.int4 import COLUMNS, DEPTH, Packing
from gemm_core.spec.operands import SCALE_BLOCK, scale_blocks
from gemm_core.spec.regions import Region, Regions


def block_scales(recipe: Recipe, start: Block, size: Block) -> Regions:
    n, k = (extent // SCALE_BLOCK for extent in start[2:])
    width, depth = scale_blocks(size.n, size.k)
    return {
        "a_scale": recipe.operands["a_scale"].block((0, start.m, k), (1, size.m, depth)),
        "b_scale": recipe.operands["b_scale"].block((0, n, k), (1, width, depth)),
    }


def unpacking(
    recipe: Recipe, start: Block, size: Block, a: Copy | None, b: Copy | None
) -> tuple[Step | None, Step]:
    """The steps that take the places of these copies."""
    spec = recipe.spec
    assert b
    if group := spec.int4_group:
        shape = Packing(size.k, size.n, group).tiles.shape
        corner = start.n // COLUMNS, start.k // DEPTH, 0
        tiles, dst = Packing(spec.k, spec.n, group).tiles.block(corner, shape), b.dst.transposed()
        return a, UnpackInt4(tiles, group, Region(*dst[:3], dst.shape[1:], dst.strides[1:]))
    assert a
    scales = block_scales(recipe, start, size)
    return (
        ScaleBlocks(a.src, scales["a_scale"], 1, a.dst),
        ScaleBlocks(b.src.transposed(), scales["b_scale"], SCALE_BLOCK, b.dst.transposed()),
    )
