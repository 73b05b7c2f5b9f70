"""Reference BLAS's four GEMMs, on host or device buffers.

Each computes C = alpha * op(A) @ op(B) + beta * C in place, on column-major storage. A buffer is a
flat array, a Fortran-ordered one, or a view such as `A[i:, j:]` of one.
"""

import operator
from contextlib import suppress
from typing import Any

from gemm_core.arrays.adapter import Operand
from gemm_core.arrays.lookup import adapter_for
from gemm_core.dispatch.arguments import Operation, check_places, fitted, number
from gemm_core.dispatch.launch import launch, placed
from gemm_core.dispatch.planning import options_for
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.errors import OperandError
from gemm_core.spec import GemmSpec
from gemm_core.spec.dtypes import DTYPES, Number
from gemm_core.spec.regions import Region, overlap

__all__ = ["cgemm", "dgemm", "sgemm", "zgemm"]

_PARAMETERS = (
    "transa", "transb", "m", "n", "k", "alpha", "a", "lda", "b", "ldb", "beta", "c", "ldc",
)  # fmt: skip
_TYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128"}
_SPECS = {letter: GemmSpec(m=1, n=1, k=1, dtype=dtype) for letter, dtype in _TYPES.items()}


def sgemm(
    transa: str, transb: str, m: int, n: int, k: int, alpha: float, a: Any, lda: int,
    b: Any, ldb: int, beta: float, c: Any, ldc: int, *, device: int | str | None = None,
) -> None:  # fmt: skip
    """In float32. A bad argument raises `OperandError`, with BLAS's number as `.parameter`."""
    _Gemm("s", transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc).run(device)


def dgemm(
    transa: str, transb: str, m: int, n: int, k: int, alpha: float, a: Any, lda: int,
    b: Any, ldb: int, beta: float, c: Any, ldc: int, *, device: int | str | None = None,
) -> None:  # fmt: skip
    """As `sgemm`, in float64."""
    _Gemm("d", transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc).run(device)


def cgemm(
    transa: str, transb: str, m: int, n: int, k: int, alpha: complex, a: Any, lda: int,
    b: Any, ldb: int, beta: complex, c: Any, ldc: int, *, device: int | str | None = None,
) -> None:  # fmt: skip
    """As `sgemm`, in complex64."""
    _Gemm("c", transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc).run(device)


def zgemm(
    transa: str, transb: str, m: int, n: int, k: int, alpha: complex, a: Any, lda: int,
    b: Any, ldb: int, beta: complex, c: Any, ldc: int, *, device: int | str | None = None,
) -> None:  # fmt: skip
    """As `sgemm`, in complex128."""
    _Gemm("z", transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc).run(device)


class _Gemm:
    def __init__(self, letter: str, *arguments: Any) -> None:
        self._letter, self._given = letter, dict(zip(_PARAMETERS, arguments, strict=True))

    def _illegal(self, name: str, reason: object) -> OperandError:
        position = _PARAMETERS.index(name) + 1
        illegal = OperandError(f"{self._letter}gemm, parameter {position} ({name}): {reason}")
        illegal.parameter = position
        return illegal

    def _op(self, name: str) -> str:
        value = self._given[name]
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        # As in BLAS only the first letter counts, so "No transpose" will do.
        if not isinstance(text, str) or text[:1].upper() not in ("N", "T", "C"):
            raise self._illegal(name, f"{value!r} is not N, T or C")
        return text[0].upper()

    def _size(self, name: str, least: int) -> int:
        value = self._given[name]
        with suppress(TypeError):
            if not isinstance(value, bool) and least <= operator.index(value) < 2**63:
                return operator.index(value)
        raise self._illegal(name, f"{value!r} is not a whole number, {least} or more")

    def _scalar(self, name: str) -> Number:
        try:
            return fitted(name, number(name, self._given[name]), _SPECS[self._letter])
        except OperandError as problem:
            raise self._illegal(name, problem) from None

    def _matrix(self, name: str, rows: int, columns: int, ld: int, op: str) -> Operand:
        """`rows` and `columns` are those stored."""
        array, dtype = self._given[name], _TYPES[self._letter]
        role = "out" if name == "c" else name
        if array is None or isinstance(array, list | tuple | str | int | float):
            raise self._illegal(name, f"{type(array).__name__} is no buffer type: pass an array")
        try:
            operand = adapter_for(array, role).read(array, role)
        except OperandError as problem:
            raise self._illegal(name, problem) from None
        given = operand.region
        if given.dtype != dtype:
            raise self._illegal(
                name, f'it is {given.dtype}: cast it, as in {name}.astype("{dtype}")'
            )
        if operand.copied or given.conj or given.neg:
            raise self._illegal(name, "it is byte-swapped, unaligned, conjugated or negated")
        if reason := _misfit(given, rows, columns, ld):
            raise self._illegal(name, reason)
        conj = op == "C" and DTYPES[dtype].kind == "complex"
        region = Region(role, 0, dtype, (rows, columns), (1, ld), conj)
        return operand._replace(region=region if op == "N" else region.transposed())

    def run(self, device: int | str | None) -> None:
        # In the reference's order, which decides the number that an error gets.
        op_a, op_b = self._op("transa"), self._op("transb")
        m, n, k = (self._size(name, 0) for name in ("m", "n", "k"))
        a_shape, b_shape = (m, k) if op_a == "N" else (k, m), (k, n) if op_b == "N" else (n, k)
        lda, ldb = self._size("lda", max(1, a_shape[0])), self._size("ldb", max(1, b_shape[0]))
        ldc = self._size("ldc", max(1, m))
        alpha, beta = self._scalar("alpha"), self._scalar("beta")
        options = options_for(None, device, True, False, (), False, None)
        multiplies = alpha != 0 and k != 0
        if not (m and n) or (beta == 1 and not multiplies):
            return

        if multiplies:
            a = self._matrix("a", *a_shape, lda, op_a)
            b = self._matrix("b", *b_shape, ldb, op_b)
        c = self._matrix("c", m, n, ldc, "N")
        if c.read_only:
            raise self._illegal("c", f"it cannot be written, as {c.read_only}")
        if not multiplies:  # a and b are not referenced, so they may be anything.
            a = c._replace(region=c.region._replace(buffer="a", shape=(m, 0)))
            b = c._replace(region=c.region._replace(buffer="b", shape=(0, n)))
        for name, operand in (("a", a), ("b", b)):
            if operand.device != c.device:
                raise self._illegal(name, "it is not on c's device")
            if overlap(c.region, c.address, operand.region, operand.address):
                raise self._illegal("c", f"it overlaps {name}")
        operands = {"a": a, "b": b, "out": c}
        check_places(operands, options)
        placed(Operation(operands, c, alpha, beta, False, None), MatmulParams(), options, launch)


def _misfit(given: Region, rows: int, columns: int, ld: int) -> str | None:
    """Why a buffer does not hold a matrix of these sizes, if it does not."""
    axes = [axis for axis in zip(given.shape, given.strides, strict=True) if axis[0] != 1]
    size = 1
    for extent, stride in axes:
        if stride != size and size * extent:
            break
        size *= extent
    else:
        needed = (columns - 1) * ld + rows
        return None if size >= needed else f"it has {size} elements, and its sizes need {needed}"
    # A view has gaps between its columns, which are not its own.
    if len(given.shape) != 2 or (given.shape[0] > 1 and given.strides[0] != 1):
        return "it is not in Fortran order: use numpy.asfortranarray, or gemm"
    if columns > 1 and given.strides[1] != ld:
        return f"its columns are {given.strides[1]} apart, but its leading dimension is {ld}"
    if rows > given.shape[0] or columns > given.shape[1]:
        return f"it is {given.shape[0]} x {given.shape[1]}, and its sizes need {rows} x {columns}"
    return None
