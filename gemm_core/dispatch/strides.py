"""Finds BLAS's transposes, leading dimensions and batch strides in the strides of arrays."""

from math import prod
from typing import NamedTuple

from gemm_core.config import settings
from gemm_core.planner.cost import kernel_seconds
from gemm_core.spec.dtypes import DTYPES
from gemm_core.spec.regions import Region, broadcast, packed_strides

# The host's time to queue one multiply or copy, in seconds.
_LAUNCH = 8e-6
# A vector is described as one long line, which is aligned, unless that needs a huge ld.
_LONGEST_LINE = 2**21


class Axis(NamedTuple):
    """A batch axis, and the strides of a, b and out along it."""

    extent: int
    a: int
    b: int
    out: int


# One matrix of each of a, b and out, and the axes along which they repeat.
Batch = tuple[list[Region], list[Axis]]


def blas_form(matrix: Region, layout: str, is_out: bool) -> tuple[str, int] | None:
    """The transpose and leading dimension by which BLAS reads a matrix, if there are any."""
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    if layout == "col":
        rows, columns, down, across = columns, rows, across, down
    if matrix.neg:
        return None
    if not (rows and columns):
        return "N", max(columns, 1)
    plain = None
    if (across == 1 or columns == 1) and (rows == 1 or down >= columns) and not matrix.conj:
        plain = "N", down if rows > 1 else columns
        if not (columns == 1 and 1 < rows <= _LONGEST_LINE):
            return plain
    if (down == 1 or rows == 1) and (columns == 1 or across >= rows) and not is_out:
        return "C" if matrix.conj else "T", across if columns > 1 else rows
    return plain


def strided_axis(axes: list[Axis]) -> Axis | None:
    """The axis that becomes the spec's batch. The rest are looped over."""
    return max(axes, key=lambda axis: axis.extent, default=None)


def split_batch(
    a: Region, b: Region, out: Region, folds: bool, may_copy: bool
) -> tuple[Batch, list[Region]]:
    """`folds` allows a batch that shares b to become more rows of one product.

    It also gives the operands that must be packed copies for that batch.
    """
    if len(out.shape) == 2:
        return ([a, b, out], []), []
    best = _in_place(a, b, out, folds)
    if len(best[1]) < 2 or not (a.shape[-1] and may_copy):
        return best, []

    # Copying a, b or both into one batch may be cheaper than looping over them.
    best_time, best_copies = _launches(best[1]) * _LAUNCH, []
    wholes = [_stretched(each, out) for each in (a, b)]
    for copies in (wholes[:1], wholes[1:], wholes):
        nbytes = [prod(each.shape) * DTYPES[each.dtype].size for each in copies]
        if sum(nbytes) > settings.scratch_limit // 2:
            continue
        a, b = (
            Region(each.buffer, 0, each.dtype, each.shape, packed_strides(each.shape))
            if each in copies
            else each
            for each in wholes
        )
        batch = _in_place(a, b, out, folds)
        time = _launches(batch[1]) * _LAUNCH + sum(
            _LAUNCH + kernel_seconds(2 * each) for each in nbytes
        )
        if time < best_time:
            best, best_time, best_copies = batch, time, copies
    return best, best_copies


def _stretched(operand: Region, out: Region) -> Region:
    stretched = broadcast(operand, (*out.shape[:-2], *operand.shape[-2:]))
    assert stretched is not None
    return stretched


def _launches(axes: list[Axis]) -> int:
    inner = strided_axis(axes)
    return prod(axis.extent for axis in axes if axis is not inner)


def _in_place(a: Region, b: Region, out: Region, folds: bool) -> Batch:
    axes: list[Axis] = []
    strides = [_stretched(each, out).strides for each in (a, b, out)]
    for axis in map(Axis, out.shape[:-2], *strides):
        if axis.extent == 1:
            continue
        if axes and axes[-1][1:] == tuple([axis.extent * stride for stride in axis[1:]]):
            axis = axis._replace(extent=axes.pop().extent * axis.extent)
        axes.append(axis)

    a, b, out = (
        each._replace(shape=each.shape[-2:], strides=each.strides[-2:]) for each in (a, b, out)
    )
    while folds and axes and axes[-1].b == 0:
        axis, m = axes[-1], a.shape[0]
        if m != 1 and (axis.a, axis.out) != (m * a.strides[0], m * out.strides[0]):
            break
        tall_a, tall_out = (
            each._replace(
                shape=(m * axis.extent, each.shape[1]),
                strides=(step if m == 1 else each.strides[0], each.strides[1]),
            )
            for each, step in ((a, axis.a), (out, axis.out))
        )
        if m == 1 and not (blas_form(tall_a, "row", False) and blas_form(tall_out, "row", True)):
            break
        a, out = tall_a, tall_out
        axes.pop()
    return [a, b, out], axes
