"""The part of lowering that is particular to an Int4Matrix, and to fp8's block scales."""

from contextlib import suppress
from math import prod

from gemm_core.dispatch.preamble import Preamble, require_dtype
from gemm_core.dispatch.signature import Signature
from gemm_core.errors import OperandError
from gemm_core.runtime.steps import Permute
from gemm_core.spec import parse_op
from gemm_core.spec.alignment import ALIGNMENT
from gemm_core.spec.dtypes import FP8, REALS
from gemm_core.spec.operands import SCALES, scale_blocks
from gemm_core.spec.regions import Region, packed_strides


def _is_packed(region: Region) -> bool:
    axes = zip(region.shape, region.strides, packed_strides(region.shape), strict=True)
    return not region.neg and all(extent == 1 or mine == packed for extent, mine, packed in axes)


def check_int4_call(dtype: str, trans_b: object, scaled: bool) -> None:
    """`dtype` is a's."""
    if dtype not in REALS:
        raise OperandError(f"a is {dtype}, but an Int4Matrix needs {' or '.join(REALS)}")
    with suppress(ValueError):
        if parse_op(trans_b) == "N" and not scaled:
            return
    raise OperandError("an Int4Matrix is k x n and has its own scales: give no trans_b or scale")


def permuted(preamble: Preamble, a: Region, order: Region) -> Region:
    """a, once its columns have been put in the order of the Int4Matrix's rows."""
    shape = 1, prod(a.shape[:-1]), a.shape[-1]
    if a.neg or not (len(a.shape) == 2 or _is_packed(a)):
        a = preamble.copy(a)
    strides = a.strides if len(a.shape) == 2 else (shape[2], 1)
    dst = preamble.arena.take(a.dtype, shape)
    preamble.steps.append(Permute(a._replace(shape=shape, strides=(0, *strides)), order, dst))
    preamble.moved.append(("a", dst.offset))
    return Region("a", 0, a.dtype, a.shape, packed_strides(a.shape))


def block_shapes(a: Region, b: Region) -> dict[str, tuple[int, ...]] | None:
    """Those of the block scales that these matrices can have."""
    if a.dtype not in FP8 or len(b.shape) != 2:
        return None
    blocks = scale_blocks(*b.shape)
    return {"a_scale": (*a.shape[:-1], blocks[0]), "b_scale": blocks}


def lay_out_blocks(preamble: Preamble, signature: Signature) -> None:
    """Both run along k, as a checkpoint's do."""
    for name in SCALES:
        scale = signature.regions[name]
        require_dtype(scale, "float32", "a scale")
        scale = scale.transposed() if name == "b_scale" else scale
        if not _is_packed(scale) or signature.alignments[name] < ALIGNMENT:
            preamble.move(scale)
