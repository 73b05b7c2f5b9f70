"""The operands of a GEMM, by name, and the regions that a spec gives them."""

from math import prod
from typing import NamedTuple

from gemm_core.spec import GemmSpec, stored
from gemm_core.spec.regions import Region, Regions


class OperandKind(NamedTuple):
    # The axes of the product that it runs along, in the row layout.
    axes: str
    # A type, or the field of the spec that has it.
    dtype: str
    # What it becomes in the transposed product, out^T = b^T @ a^T.
    mirror: str
    # The field of the spec that asks for it. Its value "tensor" means one value for the whole axis.
    field: str | None = None


# runtime/csrc/run.h has a slot for each, and knows the first four by their places.
OPERANDS = {
    "a": OperandKind("mk", "dtype", "b"),
    "b": OperandKind("kn", "b_dtype", "a"),
    "out": OperandKind("mn", "out_dtype", "out"),
    # No backend sees it: it is copied to out, which beta then scales in place.
    "c": OperandKind("mn", "out_dtype", "c"),
    "bias": OperandKind("n", "out_dtype", "bias", "bias"),
    "a_scale": OperandKind("m", "float32", "b_scale", "scaling"),
    "b_scale": OperandKind("n", "float32", "a_scale", "scaling"),
    # One for each group. Only `grouped_gemm` takes it.
    "ends": OperandKind("", "int32", "ends"),
}
MATRICES = ("a", "b", "out")
VECTORS = tuple(name for name, kind in OPERANDS.items() if len(kind.axes) == 1)
SCALES = tuple(name for name, kind in OPERANDS.items() if kind.field == "scaling")
# A block scale is for this many values of k, and for as many of b's columns.
SCALE_BLOCK = 128


def scale_blocks(*extents: int) -> tuple[int, ...]:
    """The block scales along each, of which the last may be for a partial block."""
    return tuple(-(-extent // SCALE_BLOCK) for extent in extents)


def regions_of(spec: GemmSpec) -> Regions:
    """Its operands as they are multiplied, each with three axes, of which the first is the batch.

    The vectors are broadcast to the product's shape. Block scales have a's rows or b's blocks of
    columns, and then the blocks of k.
    """
    regions = {}
    for matrix, op in zip(stored(spec), (spec.trans_a, spec.trans_b, "N"), strict=True):
        shape, strides = (spec.batch, matrix.lines, matrix.width), (matrix.stride, matrix.ld, 1)
        region = Region(matrix.name, 0, matrix.dtype, shape, strides, op == "C")
        by_rows = matrix.width_name == OPERANDS[matrix.name].axes[1]
        regions[matrix.name] = region if by_rows else region.transposed()
    for name in VECTORS:
        axis, dtype, mirror, field = OPERANDS[name]
        if wanted := field and getattr(spec, field):
            step = int(wanted != "tensor")
            down = axis == "m" or (spec.layout == "col" and mirror == name)
            strides = (0, step, 0) if down else (spec.n * bool(spec.grouped), 0, step)
            dtype = getattr(spec, dtype, dtype)
            regions[name] = Region(name, 0, dtype, (spec.batch, spec.m, spec.n), strides)
    if spec.scaling == "block":
        depth, width = scale_blocks(spec.k, spec.n)
        for name, rows in zip(SCALES, (spec.m, width), strict=True):
            regions[name] = Region(name, 0, "float32", (1, rows, depth), (0, depth, 1))
    if spec.grouped:
        regions["ends"] = Region("ends", 0, "int32", (spec.batch,), (1,))
    return regions


def stored_regions(spec: GemmSpec) -> Regions:
    """Its operands as a caller stores them: for trans_b, b is n x k, and vectors have one axis."""
    regions, ops = {}, {"a": spec.trans_a, "b": spec.trans_b}
    for name, region in regions_of(spec).items():
        if name not in MATRICES:
            axes = zip(region.shape, region.strides, strict=True)
            length = prod(extent for extent, stride in axes if stride)
            regions[name] = region._replace(shape=(length,), strides=(1,))
            continue
        region = region if ops.get(name, "N") == "N" else region.transposed()
        first = int(spec.batch == 1)  # One product has no batch axis.
        regions[name] = Region(name, 0, region.dtype, region.shape[first:], region.strides[first:])
    return regions


def vectors_of(regions: Regions) -> Regions:
    return {name: regions[name] for name in VECTORS if name in regions}
