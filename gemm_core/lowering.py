"""Frames `gemm`'s arrays, which follow numpy.matmul, as a spec that runs on them in place."""

from math import gcd, prod
from typing import Any, NamedTuple

from pydantic import ValidationError

from gemm_core.arrays.adapter import name_of
from gemm_core.costs import copy_time
from gemm_core.dtypes import DTYPES, FP8, PRODUCTS
from gemm_core.errors import OperandError
from gemm_core.framing import Framing, Geometry, Loop, Preamble, require_dtype
from gemm_core.memory import broadcast, overlaps_itself
from gemm_core.operands import result_dtype
from gemm_core.products import undefined_product
from gemm_core.settings import settings
from gemm_core.spec import GemmSpec, describe_invalid, parse_op
from gemm_core.steps import Buffer, Region, packed_strides

# The host's time to queue one multiply or copy, in microseconds.
_LAUNCH = 8
# A vector is described as one long line, which is aligned, unless that needs a huge ld.
_LONGEST_LINE = 2**21


class Wishes(NamedTuple):
    """The arguments of `gemm` that shape the spec, as the caller wrote them."""

    trans_a: Any = False
    trans_b: Any = False
    out_dtype: Any = None
    compute: Any = None
    activation: Any = None
    algo: Any = None


class _Axis(NamedTuple):
    """A batch axis, and the strides of a, b and out along it."""

    extent: int
    a: int
    b: int
    out: int


def lower(geometry: Geometry, wishes: Wishes) -> Framing:
    a, b, out, bias, a_scale, _, c = geometry.regions
    assert a is not None and b is not None
    a, b = _transposed(a, "trans_a", wishes.trans_a), _transposed(b, "trans_b", wishes.trans_b)
    a_matrix, b_matrix = _as_matrix(a, 0), _as_matrix(b, 1)
    batch, m, n, k = _extents(a, b, a_matrix, b_matrix)
    shape = (*batch, *(m,) * (len(a.shape) > 1), *(n,) * (len(b.shape) > 1))
    out_dtype = _out_dtype(a, b, out, wishes, geometry.scaled)
    out = _checked_out(out, shape, out_dtype)

    preamble = Preamble()
    scaling = _vectors(preamble, geometry, batch, m, n, out_dtype)
    if c:
        preamble.start_from(c, out, geometry.beta_is_zero)
    if geometry.alpha_is_zero or not (k and m and n and all(batch)):
        # Nothing is multiplied, so nothing of a or b is read or copied.
        k = 0
        a_matrix = a_matrix._replace(shape=(m, 0), strides=(1, 1), conj=False, neg=False)
        b_matrix = b_matrix._replace(shape=(0, n), strides=(n, 1), conj=False, neg=False)

    strides = [*out.strides[: len(batch)], *_matrix_strides(out, len(batch), a, b)]
    out_matrix = out._replace(shape=(*batch, m, n), strides=tuple(strides))
    per_row = bool(a_scale and prod(a_scale.shape) not in (1, m))
    folds = per_row or scaling != "vector"
    matrices, axes = _batch_axes(a_matrix, b_matrix, out_matrix, batch, folds)
    alignments = list(geometry.alignments[:3])
    if len(axes) > 1 and k:
        gathered = _gather(preamble, a_matrix, b_matrix, out_matrix, axes, folds)
        matrices, axes = gathered or (matrices, axes)
    if per_row and axes and k:
        raise OperandError(
            "a_scale differs along the batch, which needs one b for all, and the rows of a and "
            "out evenly spaced: pass contiguous arrays, or call once for each matrix"
        )

    inner = _strided_axis(axes)
    sizes = [DTYPES[matrix.dtype].size for matrix in matrices]
    loops = tuple(
        Loop(axis.extent, *(stride * size for stride, size in zip(axis[1:], sizes, strict=True)))
        for axis in axes
        if axis is not inner
    )
    count, *steps = inner or (1, 0, 0, 0)
    regions = [
        matrix._replace(shape=(count, *matrix.shape), strides=(step, *matrix.strides))
        for matrix, step in zip(matrices, steps, strict=True)
    ]
    # A bias runs along n only in the row layout.
    layout = (
        "col"
        if not bias and not _form(regions[2], "row", True) and _form(regions[2], "col", True)
        else "row"
    )
    fields: dict[str, Any] = {"alignment": 16, "layout": layout, "scaling": scaling}
    views: list[Region | None] = []
    for index, (region, letter) in enumerate(zip(regions, "abc", strict=True)):
        form = _form(region, layout, letter == "c")
        views.append(None if form else region)
        if form:
            fields[f"ld{letter}"], fields[f"stride_{letter}"] = form[1], region.strides[0]
            moves = [loop[1 + index] for loop in loops]
            fields["alignment"] = gcd(fields["alignment"], alignments[index], *moves)
        if letter != "c":
            along_rows = abs(region.strides[2]) <= abs(region.strides[1])
            fields[f"trans_{letter}"] = form[0] if form else "NT"[along_rows != (layout == "row")]
    try:
        spec = GemmSpec(
            m=regions[2].shape[1], n=n, k=k, batch=count,
            dtype=a.dtype, b_dtype=b.dtype, out_dtype=out_dtype, compute=wishes.compute,
            accumulate=not geometry.beta_is_zero, bias=bias is not None,
            activation=wishes.activation, algo=wishes.algo, **fields,
        )  # fmt: skip
    except ValidationError as problem:
        raise OperandError(describe_invalid(problem)) from None
    if fault := undefined_product(spec):
        raise OperandError(f"{fault.message}. {fault.fix}")
    return Framing(
        spec,
        shape,
        (views[0], views[1], views[2]),
        tuple(preamble.steps),
        tuple(preamble.moved),
        preamble.arena.size,
        loops,
    )


def _transposed(region: Region, name: str, value: object) -> Region:
    if not region.shape:
        raise OperandError(
            f"{name[-1]} has no axes: give a vector or a matrix, and scale with alpha"
        )
    if value is False:
        return region
    try:
        op = parse_op(value)
    except ValueError as problem:
        raise OperandError(f"{name}: {problem}") from None
    if op == "C" and DTYPES[region.dtype].kind == "complex":
        region = region._replace(conj=not region.conj)
    return region.transposed() if op != "N" and len(region.shape) > 1 else region


def _as_matrix(region: Region, new_axis: int) -> Region:
    """As in numpy.matmul, a vector is a row on the left and a column on the right."""
    if len(region.shape) > 1:
        return region
    row = region._replace(shape=(1, *region.shape), strides=(0, *region.strides))
    return row.transposed() if new_axis else row


def _matrix_strides(out: Region, batch_axes: int, a: Region, b: Region) -> list[int]:
    strides = iter(out.strides[batch_axes:])
    return [next(strides) if len(operand.shape) > 1 else 0 for operand in (a, b)]


def _extents(
    a: Region, b: Region, a_matrix: Region, b_matrix: Region
) -> tuple[tuple[int, ...], int, int, int]:
    (*a_batch, m, k), (*b_batch, b_rows, n) = a_matrix.shape, b_matrix.shape
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if k != b_rows:
        hint = ": did you mean to transpose b?" if k == n else ""
        raise OperandError(f"{shapes}, but a's {k} columns must match b's {b_rows} rows{hint}")
    axes = max(len(a_batch), len(b_batch))
    pairs = list(
        zip(*([1] * (axes - len(each)) + each for each in (a_batch, b_batch)), strict=True)
    )
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise OperandError(f"{shapes}, but their batch axes must be equal, or 1")
    return tuple([left if right == 1 else right for left, right in pairs]), m, n, k


def _out_dtype(a: Region, b: Region, out: Region | None, wishes: Wishes, scaled: bool) -> str:
    if a.dtype not in PRODUCTS:
        raise OperandError(
            f'a is {a.dtype}, which is no input type: cast it, as in a.astype("float64")'
        )
    if not (a.dtype in FP8 and b.dtype in FP8):
        narrow, wide = sorted(
            (b, a),
            key=lambda each: (
                DTYPES[each.dtype].kind == "complex",
                each.dtype != "int32" and DTYPES[each.dtype].size,
            ),
        )
        require_dtype(narrow, wide.dtype, name_of(wide.buffer))
    if out and wishes.out_dtype is None:
        return out.dtype
    return result_dtype(wishes.out_dtype, a.dtype, scaled)


def _checked_out(out: Region | None, shape: tuple[int, ...], dtype: str) -> Region:
    if out is None:
        return Region(Buffer.OUT, 0, dtype, shape, packed_strides(shape))
    if out.shape != shape:
        raise OperandError(f"out has shape {out.shape}, but the result has shape {shape}")
    require_dtype(out, dtype, "out_dtype")
    if overlaps_itself(out):
        raise OperandError(
            f"out has strides {out.strides}, so its elements overlap: pass a contiguous array"
        )
    return out


def _vectors(
    preamble: Preamble, geometry: Geometry, batch: tuple[int, ...], m: int, n: int, out_dtype: str
) -> str | None:
    """Check the bias and the scales, and return the spec's `scaling`."""
    bias, a_scale, b_scale = geometry.regions[Buffer.BIAS : Buffer.C]
    if bias:
        if bias.shape not in ((n,), (1, n)):
            raise OperandError(
                f"bias has shape {bias.shape}: give one value for each column, ({n},)"
            )
        require_dtype(bias, out_dtype, "the result")
        preamble.vector(Buffer.BIAS, bias, n, geometry.alignments[Buffer.BIAS])
    if not geometry.scaled:
        return None
    shapes = {Buffer.A_SCALE: ((m,), (m, 1), (*batch, m, 1)), Buffer.B_SCALE: ((n,), (1, n))}
    vector = False
    for scale in filter(None, (a_scale, b_scale)):
        require_dtype(scale, "float32", "a scale")
        if prod(scale.shape) != 1:
            vector = True
            if scale.shape not in shapes[scale.buffer]:
                allowed = " or ".join(map(str, dict.fromkeys(shapes[scale.buffer])))
                raise OperandError(
                    f"{name_of(scale.buffer)} has shape {scale.shape}: give one value, or {allowed}"
                )
    for buffer, given, length in ((Buffer.A_SCALE, a_scale, m), (Buffer.B_SCALE, b_scale, n)):
        length = max(length, prod(given.shape) if given else 0) if vector else 1
        preamble.vector(buffer, given, length, geometry.alignments[buffer])
    return "vector" if vector else "tensor"


def _form(region: Region, layout: str, is_out: bool) -> tuple[str, int] | None:
    """The transpose and leading dimension by which BLAS reads a (batch, rows, columns) region."""
    (_, rows, columns), (_, down, across) = region.shape, region.strides
    if layout == "col":
        rows, columns, down, across = columns, rows, across, down
    if region.neg:
        return None
    plain = turned = None
    if not (rows and columns):
        return "N", max(columns, 1)
    if (across == 1 or columns == 1) and (rows == 1 or down >= columns) and not region.conj:
        plain = "N", down if rows > 1 else columns
    if (down == 1 or rows == 1) and (columns == 1 or across >= rows) and not is_out:
        turned = "C" if region.conj else "T", across if columns > 1 else rows
    return (
        turned if turned and (not plain or (columns == 1 and 1 < rows <= _LONGEST_LINE)) else plain
    )


def _batch_axes(
    a: Region, b: Region, out: Region, batch: tuple[int, ...], folds: bool
) -> tuple[list[Region], list[_Axis]]:
    """One matrix of each operand, and the batch axes that do not merge or fold into m."""
    matrices = [
        each._replace(shape=each.shape[-2:], strides=each.strides[-2:]) for each in (a, b, out)
    ]
    if not batch:
        return matrices, []
    stretched = [broadcast(each, (*batch, *each.shape[-2:])) for each in (a, b, out)]
    strides = [each.strides[:-2] for each in stretched if each]
    axes: list[_Axis] = []
    for axis in map(_Axis, batch, *strides):
        if axis.extent == 1:
            continue
        if axes and axes[-1][1:] == tuple([axis.extent * stride for stride in axis[1:]]):
            axis = axis._replace(extent=axes.pop().extent * axis.extent)
        axes.append(axis)

    while folds and axes and axes[-1].b == 0:
        axis, (a, b, out) = axes[-1], matrices
        m = a.shape[0]
        if m != 1 and (axis.a, axis.out) != (m * a.strides[0], m * out.strides[0]):
            break
        tall = [
            each._replace(
                shape=(m * axis.extent, each.shape[1]),
                strides=(step if m == 1 else each.strides[0], each.strides[1]),
            )
            for each, step in ((a, axis.a), (out, axis.out))
        ]
        batched = [
            each._replace(shape=(1, *each.shape), strides=(0, *each.strides)) for each in tall
        ]
        if m == 1 and not (_form(batched[0], "row", False) and _form(batched[1], "row", True)):
            break
        matrices = [tall[0], b, tall[1]]
        axes.pop()
    return matrices, axes


def _strided_axis(axes: list[_Axis]) -> _Axis | None:
    """The axis that becomes the spec's batch; the rest are looped over."""
    usable = [axis for axis in axes if min(axis) >= 0]
    # An empty axis must be this one or a loop alike: either way nothing runs.
    return max(usable, key=lambda axis: axis.extent, default=None)


def _launches(axes: list[_Axis]) -> int:
    inner = _strided_axis(axes)
    return prod(axis.extent for axis in axes if axis is not inner)


def _gather(
    preamble: Preamble, a: Region, b: Region, out: Region, axes: list[_Axis], folds: bool
) -> tuple[list[Region], list[_Axis]] | None:
    """Copy a, b or both into one batch, if that is cheaper than looping over them in place."""
    batch = out.shape[:-2]
    best, best_time = None, float(_launches(axes) * _LAUNCH)
    for chosen in ((a,), (b,), (a, b)):
        wholes = [
            broadcast(each, (*batch, *each.shape[-2:])) if each in chosen else None
            for each in (a, b)
        ]
        nbytes = [prod(each.shape) * DTYPES[each.dtype].size for each in wholes if each]
        if sum(nbytes) > settings.scratch_limit // 2:
            continue
        left, right = (
            Region(whole.buffer, 0, whole.dtype, whole.shape, packed_strides(whole.shape))
            if whole
            else own
            for whole, own in zip(wholes, (a, b), strict=True)
        )
        matrices, merged = _batch_axes(left, right, out, batch, folds)
        time = _launches(merged) * _LAUNCH + sum(_LAUNCH + copy_time(each) for each in nbytes)
        if time < best_time:
            best, best_time = (wholes, matrices, merged), time
    if best is None:
        return None
    for whole in filter(None, best[0]):
        preamble.move(whole)
    return best[1], best[2]
