"""Lowers `gemm`'s arrays, which follow numpy.matmul, to a spec that runs on them in place."""

from functools import lru_cache
from itertools import zip_longest
from math import gcd, prod
from typing import Any

from pydantic import ValidationError

from gemm_core.dispatch.arguments import result_dtype
from gemm_core.dispatch.preamble import Lowering, Preamble, require_dtype
from gemm_core.dispatch.quantized import block_shapes, check_int4_call, lay_out_blocks, permuted
from gemm_core.dispatch.signature import MatmulParams, Signature
from gemm_core.dispatch.strides import Axis, blas_form, split_batch, strided_axis
from gemm_core.errors import OperandError
from gemm_core.planner.rules import undefined_product
from gemm_core.planner.symmetry import symmetry_of
from gemm_core.spec import GemmSpec, derive, describe_invalid, is_gated, parse_op
from gemm_core.spec.activations import named_activation
from gemm_core.spec.dtypes import DOUBLES, DTYPES, FP8, PRODUCTS, DType
from gemm_core.spec.operands import OPERANDS, SCALES
from gemm_core.spec.regions import (
    Region,
    overlaps_itself,
    packed_strides,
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
    if packing := signature.packing:
        check_int4_call(a.dtype, params.trans_b, signature.scaled)
        b = Region("b", 0, a.dtype, (packing.k, packing.n), (1, packing.k))
    a_matrix, b_matrix = _as_matrix(a, 0), _as_matrix(b, 1)
    batch, m, n, k = _extents(a, b, a_matrix, b_matrix)
    width = result_width(n, params.activation, c is not None or not signature.beta_is_zero)
    shape = (*batch, *(m,) * (len(a.shape) > 1), *(width,) * (len(b.shape) > 1))
    out_dtype = out_dtype_of(a, b, out, params, signature.scaled)
    out = checked_out(out, shape, out_dtype)

    preamble = Preamble()
    row_scales = prod(regions["a_scale"].shape) if "a_scale" in regions else 1
    # One value is spread over all the rows of a batch that may become one product.
    scaled_rows = max(m, row_scales, m * prod(batch) * (row_scales == 1 and len(b.shape) <= 2))
    blocks = block_shapes(a, b)
    scaling = _vectors(preamble, signature, (*batch, m, n), scaled_rows, out_dtype, blocks)
    prototype = prototype_of(
        a.dtype, b.dtype, out_dtype, scaling, params.compute, params.activation, params.algo
    )
    if c:
        preamble.start_from(c, out, signature.beta_is_zero)
    if signature.alpha_is_zero or not (k and m and n and all(batch)):
        # Nothing is multiplied, so nothing of a or b is read or copied.
        k, packing = 0, None
        prototype = derive(prototype, scaling=None) if scaling == "block" else prototype
        a_matrix = Region(a.buffer, 0, a.dtype, (m, 0), (1, 1))
        b_matrix = Region(b.buffer, 0, b.dtype, (0, n), (n, 1))
    elif scaling == "block":
        lay_out_blocks(preamble, signature)
    elif packing and packing.order:
        a_matrix = permuted(preamble, a_matrix, packing.order)
    if len(shape) < len(batch) + 2:
        own = iter(out.strides[len(batch) :])
        strides = [next(own) if len(each.shape) > 1 else 0 for each in (a, b)]
        out = out._replace(shape=(*batch, m, width), strides=(*out.strides[: len(batch)], *strides))

    per_row = scaling == "block" or row_scales not in (1, m)
    folds = scaling != "vector" or scaled_rows != m
    is_quantized = bool(packing or prototype.scaling == "block")
    (matrices, axes), copies = split_batch(a_matrix, b_matrix, out, folds, not is_quantized)
    for copy in copies:
        preamble.move(copy)
    if per_row and axes and k:
        raise OperandError(
            "a_scale differs along the batch, which needs one b for all, and the rows of a and "
            "out evenly spaced: pass contiguous arrays, or call once for each matrix"
        )
    inner = None if is_quantized else strided_axis(axes)
    dtypes = [DTYPES[matrix.dtype] for matrix in matrices]
    loops = [
        Axis(axis.extent, *map(DType.nbytes, dtypes, axis[1:]))
        for axis in axes
        if axis is not inner
    ]
    # Only in the row layout do a bias and swiglu run along n. The other one rounds differently.
    by_rows = "bias" in regions or is_gated(prototype) or signature.options.batch_invariant
    fields, views = _storage(matrices, inner, loops, signature, by_rows or is_quantized)
    if packing:
        fields |= {"int4_group": packing.group, "trans_b": "T", "ldb": k}
    spec = derive(
        prototype, m=matrices[2].shape[0], n=n, k=k,
        accumulate=not signature.beta_is_zero, bias="bias" in regions, **fields,
    )  # fmt: skip
    symmetry = symmetry_of(spec, a_matrix, b_matrix) if signature.same_start and not batch else None
    return preamble.lowering(spec, shape, views=views, loops=tuple(loops), symmetry=symmetry)


@lru_cache(maxsize=256)
def prototype_of(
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


def result_width(n: int, activation: object, adds: bool) -> int:
    if named_activation(activation) != "swiglu":
        return n
    if n % 2:
        raise OperandError(f"b has {n} columns, but swiglu needs two halves: gate, and then up")
    if adds:
        raise OperandError("swiglu halves the result, so it takes no c and no beta: use bias")
    return n // 2


def out_dtype_of(
    a: Region, b: Region, out: Region | None, params: MatmulParams, scaled: bool
) -> str:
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


def checked_out(out: Region | None, shape: tuple[int, ...], dtype: str) -> Region:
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
    blocks: dict[str, tuple[int, ...]] | None,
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
    given = {name: regions[name].shape for name in SCALES if name in regions}
    # Where both readings fit, they mean the same.
    if given == blocks and any(
        prod(each) != 1 and each not in shapes[name] for name, each in given.items()
    ):
        return "block"
    vector = False
    for scale in filter(None, map(regions.get, SCALES)):
        require_dtype(scale, "float32", "a scale")
        if prod(scale.shape) != 1:
            vector = True
            if scale.shape not in shapes[scale.buffer]:
                allowed = " or ".join(map(str, dict.fromkeys(shapes[scale.buffer])))
                if blocks:
                    pair = "{a_scale} for a_scale and {b_scale} for b_scale".format_map(blocks)
                    allowed += f"; or for blocks of 128, {pair}"
                raise OperandError(
                    f"{scale.buffer} has shape {scale.shape}: give one value, or {allowed}"
                )
    for name in SCALES:
        length = (scaled_rows if OPERANDS[name].axes == "m" else n) if vector else 1
        preamble.vector(name, regions.get(name), length, alignments.get(name, 16))
    return "vector" if vector else "tensor"
