"""Lowers the arrays of `grouped_gemm` to a spec."""

from math import gcd

from gemm_core.dispatch.lowering import checked_out, lower, out_dtype_of, prototype_of, result_width
from gemm_core.dispatch.preamble import Lowering, Preamble, require_dtype
from gemm_core.dispatch.signature import MatmulParams, Signature
from gemm_core.dispatch.strides import blas_form
from gemm_core.errors import OperandError
from gemm_core.spec import derive
from gemm_core.spec.alignment import ALIGNMENT
from gemm_core.spec.dtypes import GROUPED_TYPES
from gemm_core.spec.regions import Region, broadcast, packed_strides

Shape = tuple[int, ...]


def _ld(region: Region) -> int | None:
    """If its last axis makes plain lines."""
    matrix = region._replace(shape=region.shape[-2:], strides=region.strides[-2:])
    form = blas_form(matrix, "row", is_out=True)  # As for a result, it may not be transposed.
    return form[1] if form and min(region.strides[:-2], default=0) >= 0 else None


def check_shapes(x: Shape, w: Shape, ends: Shape, along_k: bool) -> None:
    axes = len(x), len(w) + along_k, len(ends)
    if axes != (2, 3, 1) or x[1] != w[-2] or not (along_k or w[0] == ends[0]):
        raise OperandError(
            f"x has shape {x}, w {w} and ends {ends}: give (rows, k), (groups, k, n) and (groups,)"
        )


def lower_any(signature: Signature, params: MatmulParams) -> Lowering:
    return (_lower_grouped if params.grouped else lower)(signature, params)


def _lower_grouped(signature: Signature, params: MatmulParams) -> Lowering:
    regions, preamble, along_k = signature.regions, Preamble(), params.grouped == "k"
    x, w, ends, bias = regions["a"], regions["b"], regions["ends"], regions.get("bias")
    if signature.packing:
        raise OperandError("w is an Int4Matrix, which has no groups: use the form with lists")
    check_shapes(x.shape, w.shape, ends.shape, along_k)
    if x.dtype != w.dtype or x.dtype not in GROUPED_TYPES:
        raise OperandError(
            f"x is {x.dtype} and w is {w.dtype}: give one floating-point type of 16 bits or more"
        )
    (m, k), n, (groups,) = x.shape, w.shape[-1], ends.shape
    out_dtype = out_dtype_of(x, w, regions.get("out"), params, False)
    shape = (*(groups,) * along_k, m, result_width(n, params.activation, False))
    out = checked_out(regions.get("out"), shape, out_dtype)
    spec = prototype_of(x.dtype, w.dtype, out_dtype, None, None, params.activation, None)
    if not (ldc := 1 if 0 in shape else _ld(out)):
        raise OperandError(f"out has strides {out.strides}: its rows must be contiguous")
    if bias:
        require_dtype(bias, out_dtype, "the result")
        if bias.shape not in ((groups, n), (n,)):
            raise OperandError(f"bias has shape {bias.shape}: give ({groups}, {n}) or ({n},)")
        if groups and m and n and not k:
            raise OperandError("x has no columns, and a bias is added only to products: drop it")
    if not (groups and m and n and k):  # The result is all zeros.
        batch = groups if along_k else 1
        fields = {"lda": 1, "ldb": n or 1, "ldc": max(ldc, shape[-1]), "stride_c": out.strides[0]}
        return preamble.lowering(derive(spec, batch=batch, m=m, n=n, k=0, **fields), shape)

    alignments = [signature.alignments.get("out", ALIGNMENT)]

    def in_lines(region: Region) -> tuple[int, int]:
        """Its ld and its batch stride, if need be as a copy."""
        if ld := _ld(region):
            alignments.append(signature.alignments[region.buffer])
            return ld, region.strides[0]
        preamble.move(region)
        return region.shape[-1], packed_strides(region.shape)[0]

    # A group is a range of lines, so that it starts as well aligned as they do.
    lda, _ = in_lines(x.transposed() if along_k else x)
    is_turned = not (along_k or _ld(w)) and bool(_ld(w.transposed()))
    ldb, stride_b = in_lines(w.transposed() if is_turned else w)
    if ends.strides != (1,) and groups > 1:
        preamble.move(ends)
    bias = bias and broadcast(bias, (groups, n))
    if bias and (bias.strides != (n, 1) or bias.neg or bias.conj):
        preamble.move(bias)
    spec = derive(
        spec, batch=groups, m=m, n=n, k=k, grouped=params.grouped, bias=bool(bias),
        trans_a="T" if along_k else "N", trans_b="T" if is_turned else "N", lda=lda, ldb=ldb,
        ldc=ldc, stride_b=stride_b, stride_c=out.strides[0], alignment=gcd(*alignments),
    )  # fmt: skip
    return preamble.lowering(spec, shape)
