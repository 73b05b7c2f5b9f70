"""cuBLASLt's descriptors for one column-major spec, and the algorithms that suit them."""

import ctypes
import sys
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from gemm_core.backends.cublas.handles import Session
from gemm_core.backends.cublas.library import Library, failure
from gemm_core.backends.cublas.scalars import scale_dtype
from gemm_core.backends.cublas.signatures import COMPUTE_TYPES, NOT_SUPPORTED, OPERATIONS
from gemm_core.dtypes import DTYPES, HALVES
from gemm_core.spec import GemmSpec, Stored

# Attributes and values, from cublasLt.h.
_TRANSA, _TRANSB, _EPILOGUE, _A_SCALE_MODE, _B_SCALE_MODE = 3, 4, 7, 31, 32
BIAS_POINTER, A_SCALE_POINTER, B_SCALE_POINTER = 8, 17, 18
_BATCH_COUNT, _BATCH_OFFSET = 5, 6
_MAX_WORKSPACE, _REDUCTION_MASK, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE, _REDUCE_ANY_WAY = 2, 7
_OUTER_VECTOR = 3
_ACTIVATIONS = {None: 0, "relu": 2, "gelu_tanh": 32}
_BIAS = 4
# The heuristic looks only at the alignment of these addresses, which gemm-core keeps at 16.
_ANY_ADDRESS = 16


class Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algo", ctypes.c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("waves", ctypes.c_float),
        ("reserved", c_int32 * 4),
    )


class Descriptor:
    """Owns one opaque object. `kind` is MatmulDesc, MatrixLayout or MatmulPreference."""

    pointer = 0

    def __init__(self, library: Library, kind: str, *arguments: int) -> None:
        self._library, self._kind = library, kind
        created = c_void_p()
        library.call(f"cublasLt{kind}Create", byref(created), *arguments)
        self.pointer = created.value or 0

    def set(self, attribute: int, value: Any) -> None:
        routine = f"cublasLt{self._kind}SetAttribute"
        self._library.call(routine, self.pointer, attribute, byref(value), ctypes.sizeof(value))

    def __del__(self) -> None:
        if self.pointer and not sys.is_finalizing():
            self._library.untyped(f"cublasLt{self._kind}Destroy")(c_void_p(self.pointer))


@cache
def _preference(session: Session, alignment: int, reductions: int) -> Descriptor:
    preference = Descriptor(session.library, "MatmulPreference")
    preference.set(_MAX_WORKSPACE, c_size_t(session.workspace_bytes))
    preference.set(_REDUCTION_MASK, c_uint32(reductions))
    # Unless told, cuBLASLt assumes that addresses are aligned to 256 bytes.
    for attribute in _MIN_ALIGNMENTS:
        preference.set(attribute, c_uint32(alignment))
    return preference


class Matmul:
    def __init__(self, session: Session, call: GemmSpec) -> None:
        self._session, self._call = session, call
        scale_code = DTYPES[scale_dtype(call)].cuda_code
        self.operation = Descriptor(
            session.library, "MatmulDesc", COMPUTE_TYPES[call.compute], scale_code
        )
        for attribute, op in ((_TRANSA, call.trans_a), (_TRANSB, call.trans_b)):
            if op != "N":
                self.operation.set(attribute, c_int32(OPERATIONS[op]))
        if epilogue := _ACTIVATIONS[call.activation] | _BIAS * call.bias:
            self.operation.set(_EPILOGUE, c_uint32(epilogue))
        if call.bias:
            self.operation.set(BIAS_POINTER, c_void_p(_ANY_ADDRESS))
        for pointer, mode in ((A_SCALE_POINTER, _A_SCALE_MODE), (B_SCALE_POINTER, _B_SCALE_MODE)):
            if call.scaling:
                self.operation.set(pointer, c_void_p(_ANY_ADDRESS))
            if call.scaling == "vector":
                self.operation.set(mode, c_int32(_OUTER_VECTOR))
        self.a, self.b, self.out = map(self._layout, call.stored())

    def _layout(self, matrix: Stored) -> Descriptor:
        code = DTYPES[matrix.dtype].cuda_code
        layout = Descriptor(
            self._session.library, "MatrixLayout", code, matrix.width, matrix.lines, matrix.ld
        )
        if self._call.batch > 1:
            layout.set(_BATCH_COUNT, c_int32(self._call.batch))
            layout.set(_BATCH_OFFSET, c_int64(matrix.stride))
        return layout

    def algorithms(self, most: int, spec: GemmSpec) -> list[Algorithm]:
        """The best first, and one at least. `spec` is the caller's, for the error."""
        session, call = self._session, self._call
        # The other schemes keep split-k sums in the result's type.
        narrow = call.out_dtype in HALVES and call.compute != "fp16"
        alignment = min(max(call.alignment, DTYPES[call.dtype].size), 256)
        preference = _preference(
            session, alignment, _REDUCE_IN_COMPUTE_TYPE if narrow else _REDUCE_ANY_WAY
        )
        found, count = (Algorithm * most)(), c_int32()
        pointers = [
            each.pointer
            for each in (self.operation, self.a, self.b, self.out, self.out, preference)
        ]
        routine = "cublasLtMatmulAlgoGetHeuristic"
        session.library.call(
            routine, session.lt_handle(), *pointers, most, found, byref(count), spec=spec
        )
        if not count.value:
            raise failure(routine, NOT_SUPPORTED, spec)
        return list(found[: count.value])
