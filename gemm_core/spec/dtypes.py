"""The element types, the names that people give them, and which ones multiply together."""

import importlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    kind: Literal["float", "complex", "int"]
    cuda_code: int  # cudaDataType_t
    dlpack_code: int  # DLDataTypeCode
    aliases: str

    @cached_property
    def size(self) -> int:
        """The bytes of the smallest piece that has an address."""
        return self.nbytes(1)

    def nbytes(self, count: int) -> int:
        """The bytes of `count` adjacent elements. Those narrower than a byte are packed."""
        return -(-count * self.bits // 8) if self.bits % 8 else count * (self.bits // 8)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        # ml_dtypes can take a second to import, so it waits until one of its types is needed.
        owner = np if hasattr(np, self.name) else importlib.import_module("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(owner, self.name))
        return dtype


# Codes are from CUDA's library_types.h and from dlpack.h 1.3. The table is closed because NumPy's
# own parser is a trap: it reads "f16" as float128 and "i8" as int64.
DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float16", 16, "float", 2, 2, "fp16 f16 half cuda_r_16f"),
        DType("bfloat16", 16, "float", 14, 4, "bf16 cuda_r_16bf"),
        DType("float32", 32, "float", 0, 2, "fp32 f32 single cuda_r_32f"),
        DType("float64", 64, "float", 1, 2, "fp64 f64 double cuda_r_64f"),
        DType("complex64", 64, "complex", 4, 5, "c64 cfloat cuda_c_32f"),
        DType("complex128", 128, "complex", 5, 5, "c128 cdouble cuda_c_64f"),
        DType("int8", 8, "int", 3, 0, "i8 cuda_r_8i"),
        DType("int32", 32, "int", 10, 0, "i32 cuda_r_32i"),
        DType("float8_e4m3fn", 8, "float", 28, 10, "fp8 e4m3 fp8_e4m3 cuda_r_8f_e4m3"),
        DType("float8_e5m2", 8, "float", 29, 12, "e5m2 fp8_e5m2 cuda_r_8f_e5m2"),
    )
}
_NAMES = {alias: name for name, dtype in DTYPES.items() for alias in (name, *dtype.aliases.split())}

FP8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("float16", "bfloat16")
REALS = (*HALVES, "float32", "float64")
GROUPED_TYPES = (*REALS, "complex64", "complex128")
DOUBLES = ("float64", "complex128")
SCALED_RESULTS = ("bfloat16", "float16", "float32")

Number = int | float | complex

INT32_MAX = 2**31 - 1
# This many products of -128 and -128 add up to 2^31.
FIRST_WRAPPING_K = 2**31 // 128**2

# Input type -> result type -> the compute types that may sum it. This is cublasGemmEx's table
# (cuBLAS manual, 2.8.12) with cuBLASLt's fp8 rows (3.4.17) and our own fp32_split.
_SINGLE = ("fp32", "tf32")
PRODUCTS: dict[str, dict[str, tuple[str, ...]]] = {
    "float16": {"float16": (*_SINGLE, "fp16"), "float32": _SINGLE},
    "bfloat16": {"bfloat16": _SINGLE, "float32": _SINGLE},
    "float32": {"float32": (*_SINGLE, "fp32_split")},
    "float64": {"float64": ("fp64",)},
    "complex64": {"complex64": _SINGLE},
    "complex128": {"complex128": ("fp64",)},
    "int8": {"int32": ("int32",), "float32": _SINGLE},
    **{name: dict.fromkeys(SCALED_RESULTS, ("fp32",)) for name in FP8},
}


def dtype_name(value: object) -> str:
    """The NumPy name of a type given as a name, a dtype or a scalar class of any framework."""
    if isinstance(value, str):
        if value in DTYPES:
            return value
        text = value
    elif isinstance(value, type):
        text = {float: "float64", complex: "complex128"}.get(value, value.__name__)
    else:
        text = str(value)
    module, _, name = text.strip().lower().rpartition(".")
    if module in ("", "torch", "np", "numpy", "cupy", "cp", "jnp", "jax.numpy", "ml_dtypes"):
        # To PyTorch "float" has 32 bits and to NumPy 64, so it means nothing alone.
        if (module, name) == ("torch", "float"):
            return "float32"
        if name in _NAMES:
            return _NAMES[name]
    raise ValueError(f"{text!r} is not a supported type: use one of {', '.join(DTYPES)}")


@lru_cache(maxsize=256)
def supported_name(dtype: np.dtype[Any]) -> str | None:
    """Our name for an array's dtype, if we have that type. A byte-swapped one is another type."""
    return dtype.name if dtype.isnative and dtype.name in DTYPES else None


def default_out_dtype(dtype: str, scaled: bool) -> str:
    if dtype in FP8 or (dtype == "int8" and scaled):
        return "bfloat16"
    return "int32" if dtype == "int8" else dtype


def default_compute(dtype: str, out_dtype: str) -> str:
    if dtype == "int8" and out_dtype == "int32":
        return "int32"
    return "fp64" if dtype in DOUBLES else "fp32"


def sum_dtype(out_dtype: str) -> str:
    """The type that holds partial sums of a result without losing accuracy."""
    return "float32" if out_dtype in HALVES else out_dtype
