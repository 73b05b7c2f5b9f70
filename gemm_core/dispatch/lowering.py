"""Lowers `gemm`'s arrays, which follow numpy.matmul, to a spec that runs on them in place."""

from functools import lru_cache
from itertools import zip_longest
from math import gcd, prod
from typing import Any, NamedTuple

from pydantic import ValidationError

from gemm_core import registry
from gemm_core.config import settings
from gemm_core.dispatch.arguments import result_dtype
from gemm_core.dispatch.signature import MatmulParams, Signature
from gemm_core.dispatch.strides import Axis, blas_form, split_batch, strided_axis
from gemm_core.errors import OperandError
from gemm_core.planner.candidates import Request
from gemm_core.planner.rules import undefined_product
from gemm_core.planner.symmetry import Symmetry, symmetry_of
from gemm_core.runtime.executable import Assign, Executable, Loop, Slot
from gemm_core.runtime.steps import Copy, Fill, KernelStep
from gemm_core.spec import GemmSpec, derive, describe_invalid, is_gated, parse_op
from gemm_core.spec.activations import named_activation
from gemm_core.spec.alignment import ALIGNMENT
from gemm_core.spec.dtypes import DOUBLES, DTYPES, FP8, PRODUCTS, DType
from gemm_core.spec.operands import MATRICES, OPERANDS, SCALES
from gemm_core.spec.regions import (
    SCRATCH,
    Arena,
    Region,
    broadcast,
    overlaps_itself,
    packed_strides,
)


class Lowering(NamedTuple):
    """How the arrays of a call are brought to one spec."""

    spec: GemmSpec
    result_shape: tuple[int, ...]
    # The matrices that BLAS strides cannot express.
    views: tuple[Region, ...] = ()
    # What runs first. It may put operands in scratch, at the offsets in `moved`.
    before: tuple[KernelStep, ...] = ()
    moved: tuple[tuple[str, int], ...] = ()
    scratch_bytes: int = 0
    # The batch axes that the spec has no room for, with their strides in bytes.
    loops: tuple[Axis, ...] = ()
    # A new result is allocated with its last two axes swapped, and handed back transposed.
    transposed_result: bool = False
    symmetry: Symmetry | None = None

    def copies(self) -> tuple[str, ...]:
        copied = {region.buffer for region in self.views}
        copied.update(step.src.buffer for step in self.before if isinstance(step, Copy))
        return tuple(name for name in OPERANDS if name in copied)

    def request(self, signature: Signature) -> Request:
        env, options, limit = signature.env, signature.options, settings.scratch_limit
        symmetry = None if self.symmetry and registry.lacks_nvrtc(env) else self.symmetry
        return Request(self.spec, env, options, limit, self.views, self.scratch_bytes, symmetry)

    def around(self, before: Executable, body: Executable) -> Executable:
        """The whole call, given its compiled first steps and the executable of its spec."""
        launches = body.launches
        for extent, *strides in reversed(self.loops):
            pairs = list(zip(MATRICES, strides, strict=True))
            onward = [Assign(name, Slot(name, stride)) for name, stride in pairs]
            back = [Assign(name, Slot(name, -extent * stride)) for name, stride in pairs]
            launches = (Loop(extent, (*launches, *onward)), *back)
        moves = (*self.moved, (SCRATCH, self.scratch_bytes)) if self.scratch_bytes else ()
        assignments = [Assign(name, Slot(SCRATCH, offset)) for name, offset in moves]
        return body._replace(
            launches=(*before.launches, *assignments, *launches),
            scratch_bytes=self.scratch_bytes + body.scratch_bytes,
        )


class Preamble:
    """Gathers the steps that run before the plan."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.steps: list[KernelStep] = []
        self.moved: list[tuple[str, int]] = []

    def lowering(self, spec: GemmSpec, result_shape: tuple[int, ...], **fields: Any) -> Lowering:
        steps, moved = tuple(self.steps), tuple(self.moved)
        return Lowering(spec, result_shape, (), steps, moved, self.arena.size)._replace(**fields)

    def move(self, region: Region) -> None:
        """Have a packed copy stand in for the region's buffer."""
        copy = self.arena.take(region.dtype, region.shape)
        self.steps.append(Copy(region, copy))
        self.moved.append((region.buffer, copy.offset))

    def vector(self, name: str, region: Region | None, length: int, alignment: int) -> None:
        """Make a bias or scale `length` adjacent, aligned values. A missing scale is all ones."""
        if not length:
            return
        if region is None:
            ones = self.arena.take("float32", (length,))
            self.steps.append(Fill(ones, 1.0))
            self.moved.append((name, ones.offset))
            return
        axes = [axis for axis in zip(region.shape, region.strides, strict=True) if axis[0] != 1]
        shape, strides = zip(*axes, strict=True) if axes else ((length,), (int(length == 1),))
        region = region._replace(shape=shape, strides=strides)
        if strides != (1,) or alignment < ALIGNMENT or region.conj or region.neg:
            self.move(region)

    def start_from(self, c: Region, out: Region, beta_is_zero: bool) -> None:
        """cuBLAS scales out in place, so c is copied there first."""
        stretched = broadcast(c, out.shape)
        if stretched is None:
            raise OperandError(f"c has shape {c.shape}, which does not broadcast to {out.shape}")
        require_dtype(c, out.dtype, "the result")
        if not beta_is_zero and 0 not in out.shape:
            self.steps.append(Copy(stretched, out))


def require_dtype(region: Region, dtype: str, reason: str) -> None:
    if region.dtype != dtype:
        name = region.buffer
        raise OperandError(
            f"{name} is {region.dtype}, but {reason} is {dtype}: cast it, as in "
            f'{name}.astype("{dtype}") or {name}.to(torch.{dtype})'
        )


_STORAGE_FIELDS = (
    ("trans_a", "lda", "stride_a"),
    ("trans_b", "ldb", "stride_b"),
    (None, "ldc", "stride_c"),
)


def lower(signature: Signature, params: MatmulParams) -> Lowering:
    regions = signature.regions
    a, b, out, c = regions["a"], regions["b"], regions.get("out"), regions.get("c")
    a, b = _transposed(a, "trans_a", params.trans_a), _transposed(b, "trans_b", params.trans_b)
    a_matrix, b_matrix = _as_matrix(a, 0), _as_matrix(b, 1)
    batch, m, n, k = _extents(a, b, a_matrix, b_matrix)
    width = _result_width(n, params.activation, c is not None or not signature.beta_is_zero)
    shape = (*batch, *(m,) * (len(a.shape) > 1), *(width,) * (len(b.shape) > 1))
    out_dtype = _out_dtype(a, b, out, params, signature.scaled)
    out = _checked_out(out, shape, out_dtype)

    preamble = Preamble()
    row_scales = prod(regions["a_scale"].shape) if "a_scale" in regions else 1
    # One value is spread over all the rows of a batch that may become one product.
    scaled_rows = max(m, row_scales, m * prod(batch) * (row_scales == 1 and len(b.shape) <= 2))
    scaling = _vectors(preamble, signature, (*batch, m, n), scaled_rows, out_dtype)
    prototype = _prototype(
        a.dtype, b.dtype, out_dtype, scaling, params.compute, params.activation, params.algo
    )
    if c:
        preamble.start_from(c, out, signature.beta_is_zero)
    if signature.alpha_is_zero or not (k and m and n and all(batch)):
        # Nothing is multiplied, so nothing of a or b is read or copied.
        k = 0
        a_matrix = Region(a.buffer, 0, a.dtype, (m, 0), (1, 1))
        b_matrix = Region(b.buffer, 0, b.dtype, (0, n), (n, 1))
    if len(shape) < len(batch) + 2:
        own = iter(out.strides[len(batch) :])
        strides = [next(own) if len(each.shape) > 1 else 0 for each in (a, b)]
        out = out._replace(shape=(*batch, m, width), strides=(*out.strides[: len(batch)], *strides))

    per_row = row_scales not in (1, m)
    folds = scaling != "vector" or scaled_rows != m
    (matrices, axes), copies = split_batch(a_matrix, b_matrix, out, folds)
    for copy in copies:
        preamble.move(copy)
    if per_row and axes and k:
        raise OperandError(
            "a_scale differs along the batch, which needs one b for all, and the rows of a and "
            "out evenly spaced: pass contiguous arrays, or call once for each matrix"
        )
    inner = strided_axis(axes) if axes else None
    dtypes = [DTYPES[matrix.dtype] for matrix in matrices]
    loops = [
        Axis(axis.extent, *map(DType.nbytes, dtypes, axis[1:]))
        for axis in axes
        if axis is not inner
    ]
    # Only in the row layout do a bias and swiglu run along n. The other one rounds differently.
    by_rows = "bias" in regions or is_gated(prototype) or signature.options.batch_invariant
    fields, views = _storage(matrices, inner, loops, signature, by_rows)
    spec = derive(
        prototype, m=matrices[2].shape[0], n=n, k=k,
        accumulate=not signature.beta_is_zero, bias="bias" in regions, **fields,
    )  # fmt: skip
    symmetry = symmetry_of(spec, a_matrix, b_matrix) if signature.same_start and not batch else None
    return preamble.lowering(spec, shape, views=views, loops=tuple(loops), symmetry=symmetry)


@lru_cache(maxsize=256)
def _prototype(
    dtype: str, b_dtype: str, out_dtype: str, scaling: Any, compute: Any, activation: Any, algo: Any
) -> GemmSpec:
    """A spec of the right types. The caller's words are validated once, not for every shape."""
    try:
        spec = GemmSpec(
            m=2, n=2, k=2, dtype=dtype, b_dtype=b_dtype, out_dtype=out_dtype,
            scaling=scaling, compute=compute, activation=activation, algo=algo,
        )  # fmt: skip
    except ValidationError as problem:
        raise OperandError(describe_invalid(problem)) from None
    if fault := undefined_product(spec):
        raise OperandError(f"{fault.message}. {fault.fix}")
    return spec


def _storage(
    matrices: list[Region],
    inner: Axis | None,
    loops: list[Axis],
    signature: Signature,
    by_rows: bool,
) -> tuple[dict[str, Any], tuple[Region, ...]]:
    """The spec's fields that say where things are, and the matrices that they cannot describe."""
    count, *steps = inner or (1, 0, 0, 0)
    layout, out_form = "row", blas_form(matrices[2], "row", True)
    if not (out_form or by_rows):
        out_form = blas_form(matrices[2], "col", True)
        layout = "col" if out_form else "row"
    fields: dict[str, Any] = {"layout": layout, "batch": count}
    views = []
    alignment = 16
    for index, (trans, ld, stride) in enumerate(_STORAGE_FIELDS):
        matrix = matrices[index]
        form = blas_form(matrix, layout, False) if trans else out_form
        if form and steps[index] >= 0:
            op, fields[ld] = form
            fields[stride] = steps[index]
            alignment = gcd(alignment, signature.alignments.get(matrix.buffer, 16))
            for loop in loops:
                alignment = gcd(alignment, loop[1 + index])
        else:
            # The copy is packed, and runs the way that the view nearly does.
            along_rows = abs(matrix.strides[1]) <= abs(matrix.strides[0])
            op = "N" if along_rows == (layout == "row") else "T"
            fields[ld] = fields[stride] = None
            shape, strides = (count, *matrix.shape), (steps[index], *matrix.strides)
            views.append(matrix._replace(shape=shape, strides=strides))
        if trans:
            fields[trans] = op
    fields["alignment"] = alignment
    return fields, tuple(views)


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


def _extents(
    a: Region, b: Region, a_matrix: Region, b_matrix: Region
) -> tuple[tuple[int, ...], int, int, int]:
    (*a_batch, m, k), (*b_batch, b_rows, n) = a_matrix.shape, b_matrix.shape
    if k != b_rows:
        hint = ": is b the wrong way round?" if k == n else ""
        raise OperandError(
            f"as they are multiplied, a has shape {a.shape} and b has shape {b.shape}, "
            f"but a's {k} columns must match b's {b_rows} rows{hint}"
        )
    batch = []
    for left, right in zip_longest(a_batch[::-1], b_batch[::-1], fillvalue=1):
        if left != right and 1 not in (left, right):
            raise OperandError(
                f"a has shape {a.shape} and b has shape {b.shape}, "
                "but their batch axes must be equal, or 1"
            )
        batch.append(left if right == 1 else right)
    return tuple(batch[::-1]), m, n, k


def _result_width(n: int, activation: object, adds: bool) -> int:
    if named_activation(activation) != "swiglu":
        return n
    if n % 2:
        raise OperandError(f"b has {n} columns, but swiglu needs two halves: gate, and then up")
    if adds:
        raise OperandError("swiglu halves the result, so it takes no c and no beta: use bias")
    return n // 2


def _out_dtype(a: Region, b: Region, out: Region | None, params: MatmulParams, scaled: bool) -> str:
    if a.dtype not in PRODUCTS:
        raise OperandError(
            f'a is {a.dtype}, which is no input type: cast it, as in a.astype("float64")'
        )
    if a.dtype != b.dtype and not (a.dtype in FP8 and b.dtype in FP8):
        # The narrowest input type that holds every value of both.
        types = {a.dtype, b.dtype}
        double = not types.isdisjoint((*DOUBLES, "int32"))
        if any(DTYPES[each].kind == "complex" for each in types):
            common = "complex128" if double else "complex64"
        else:
            common = "float64" if double else "float32"
        casts = [f'{each.buffer}.astype("{common}")' for each in (a, b) if each.dtype != common]
        raise OperandError(
            f"a is {a.dtype} and b is {b.dtype}: cast them to one type, as in {' and '.join(casts)}"
        )
    if out and params.out_dtype is None:
        return out.dtype
    return result_dtype(params.out_dtype, a.dtype, scaled)


def _checked_out(out: Region | None, shape: tuple[int, ...], dtype: str) -> Region:
    if out is None:
        return Region("out", 0, dtype, shape, packed_strides(shape))
    if out.shape != shape:
        raise OperandError(f"out has shape {out.shape}, but the result has shape {shape}")
    if overlaps_itself(out):
        raise OperandError(f"out has strides {out.strides}, so its elements overlap: pass another")
    require_dtype(out, dtype, "out_dtype")
    return out


def _vectors(
    preamble: Preamble,
    signature: Signature,
    shape: tuple[int, ...],
    scaled_rows: int,
    out_dtype: str,
) -> str | None:
    """Check the bias and the scales, and return the spec's `scaling`."""
    regions, alignments, (*batch, m, n) = signature.regions, signature.alignments, shape
    if bias := regions.get("bias"):
        if bias.shape not in ((n,), (1, n)):
            raise OperandError(
                f"bias has shape {bias.shape}: give one value for each column, ({n},)"
            )
        require_dtype(bias, out_dtype, "the result")
        preamble.vector("bias", bias, n, alignments["bias"])
    if not signature.scaled:
        return None
    shapes = {"a_scale": ((m,), (m, 1), (*batch, m, 1)), "b_scale": ((n,), (1, n))}
    vector = False
    for scale in filter(None, map(regions.get, SCALES)):
        require_dtype(scale, "float32", "a scale")
        if prod(scale.shape) != 1:
            vector = True
            if scale.shape not in shapes[scale.buffer]:
                allowed = " or ".join(map(str, dict.fromkeys(shapes[scale.buffer])))
                raise OperandError(
                    f"{scale.buffer} has shape {scale.shape}: give one value, or {allowed}"
                )
    for name in SCALES:
        length = (scaled_rows if OPERANDS[name].axes == "m" else n) if vector else 1
        preamble.vector(name, regions.get(name), length, alignments.get(name, 16))
    return "vector" if vector else "tensor"
