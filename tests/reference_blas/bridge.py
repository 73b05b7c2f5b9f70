"""Imported inside a tester by shim.c: turns Fortran's pointers into a call of gemm_core.blas."""

import ctypes
import os
import traceback

import numpy as np

from gemm_core import OperandError, blas

DTYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128"}


def _array(address, dtype, count):
    return np.frombuffer(
        (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype
    )


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char, ctypes.POINTER(ctypes.c_void_p))
def forward(letter, at):
    dtype = DTYPES[letter.decode()]
    transa, transb = (ctypes.string_at(at[index], 1) for index in (0, 1))
    m, n, k, lda, ldb, ldc = (
        ctypes.c_int.from_address(at[index]).value for index in (2, 3, 4, 7, 9, 12)
    )
    alpha, beta = (_array(at[index], dtype, 1)[0] for index in (5, 10))
    # Fortran passes no lengths, so each buffer is taken to have all its columns.
    a = _array(at[6], dtype, max(0, lda * (k if transa in b"Nn" else m)))
    b = _array(at[8], dtype, max(0, ldb * (n if transb in b"Nn" else k)))
    c = _array(at[11], dtype, max(0, ldc * n))
    try:
        routine = getattr(blas, f"{letter.decode()}gemm")
        routine(
            transa,
            transb,
            m,
            n,
            k,
            alpha,
            a,
            lda,
            b,
            ldb,
            beta,
            c,
            ldc,
            device=os.environ["SHIM_DEVICE"],
        )
    except OperandError as problem:
        return problem.parameter
    except Exception:
        traceback.print_exc()
        os._exit(3)
    with open("forwarded", "ab") as tally:  # noqa: PTH123
        tally.write(b".")
    return 0


ctypes.c_void_p.in_dll(ctypes.CDLL(None), "bridge").value = ctypes.cast(
    forward, ctypes.c_void_p
).value
