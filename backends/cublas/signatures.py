"""The C signatures that we call, and cuBLAS's constants (cublas_api.h and cublasLt.h)."""

from ctypes import c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

STATUSES = {
    1: "CUBLAS_STATUS_NOT_INITIALIZED",
    3: "CUBLAS_STATUS_ALLOC_FAILED",
    7: "CUBLAS_STATUS_INVALID_VALUE",
    8: "CUBLAS_STATUS_ARCH_MISMATCH",
    11: "CUBLAS_STATUS_MAPPING_ERROR",
    13: "CUBLAS_STATUS_EXECUTION_FAILED",
    14: "CUBLAS_STATUS_INTERNAL_ERROR",
    15: "CUBLAS_STATUS_NOT_SUPPORTED",
    16: "CUBLAS_STATUS_LICENSE_ERROR",
}
NOT_SUPPORTED = 15
OPERATIONS = {"N": 0, "T": 1, "C": 2}
COMPUTE_TYPES = {"fp16": 64, "fp32": 68, "fp64": 70, "int32": 72, "tf32": 77}
DEFAULT_MATH, TENSOR_OP_MATH, DISALLOW_REDUCED_PRECISION_REDUCTION = 0, 1, 16
DEFAULT_ALGO, DEFAULT_TENSOR_OP_ALGO = -1, 99

# The GEMM routines, each as the names of its parameters after the handle.
_HEAD = "transa transb m n k alpha"
_PLAIN = f"{_HEAD} A lda B ldb beta C ldc"
_BATCHED = f"{_HEAD} A lda strideA B ldb strideB beta C ldc strideC batchCount"
_TYPED = f"{_HEAD} A Atype lda B Btype ldb beta C Ctype ldc"
_TYPED_BATCHED = (
    f"{_HEAD} A Atype lda strideA B Btype ldb strideB beta C Ctype ldc strideC batchCount"
)
_GEMMS = {
    "cublasGemmEx": f"{_TYPED} computeType algo",
    "cublasGemmStridedBatchedEx": f"{_TYPED_BATCHED} computeType algo",
    "cublasSgemmEx": _TYPED,
    # Without _v2, these four names belong to an older API that takes no handle.
    **{f"cublas{letter}gemm_v2": _PLAIN for letter in "SDCZ"},
    "cublasHgemm": _PLAIN,
    **{f"cublas{letter}gemmStridedBatched": _BATCHED for letter in "HSDCZ"},
}
GEMM_PARAMETERS = {
    name + suffix: tuple(parameters.split())
    for name, parameters in _GEMMS.items()
    for suffix in ("", "_64")
}
_SIZES = ("m", "n", "k", "lda", "ldb", "ldc", "batchCount")
POINTERS = ("alpha", "A", "B", "beta", "C")


def _gemm_types(name: str) -> tuple[Any, ...]:
    types = {
        **dict.fromkeys(_SIZES, c_int64 if name.endswith("_64") else c_int),
        **dict.fromkeys(POINTERS, c_void_p),
        **dict.fromkeys(("strideA", "strideB", "strideC"), c_int64),
    }
    return c_void_p, *(types.get(parameter, c_int) for parameter in GEMM_PARAMETERS[name])


_P = c_void_p
_ATTRIBUTE = (_P, c_int, _P, c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasGetProperty": (c_int, _P),
    "cublasCreate_v2": (_P,),
    "cublasSetStream_v2": (_P, _P),
    "cublasSetWorkspace_v2": (_P, _P, c_size_t),
    "cublasSetMathMode": (_P, c_int),
    **{name: _gemm_types(name) for name in GEMM_PARAMETERS},
    "cublasLtCreate": (_P,),
    "cublasLtMatmulDescCreate": (_P, c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulDescDestroy": (_P,),
    "cublasLtMatrixLayoutCreate": (_P, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _ATTRIBUTE,
    "cublasLtMatrixLayoutDestroy": (_P,),
    "cublasLtMatmulPreferenceCreate": (_P,),
    "cublasLtMatmulPreferenceSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulPreferenceDestroy": (_P,),
    "cublasLtMatmulAlgoGetHeuristic": (*[_P] * 7, c_int, _P, _P),
    "cublasLtMatmulAlgoConfigGetAttribute": (*_ATTRIBUTE, _P),
    "cublasLtMatmulAlgoConfigSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulAlgoCheck": (_P,) * 8,
    "cublasLtMatmul": (*[_P] * 14, c_size_t, _P),
}
