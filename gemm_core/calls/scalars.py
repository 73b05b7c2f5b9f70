"""Checks alpha and beta."""

import numbers

import numpy as np

from gemm_core.dtypes import DTYPES, INT32_MAX
from gemm_core.errors import OperandError
from gemm_core.protocols import Scalar
from gemm_core.spec import GemmSpec

_RANGES = {
    compute: (float(np.finfo(dtype).smallest_subnormal), float(np.finfo(dtype).max))
    for compute, dtype in (("fp16", "float16"), ("fp32", "float32"), ("fp64", "float64"))
}


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | numbers.Number) or (
        isinstance(value, np.generic) and value.dtype.name in DTYPES
    )


def number(name: str, value: object) -> Scalar:
    """A plain Python number."""
    if type(value) is int and abs(value) > _RANGES["fp64"][1]:
        raise OperandError(f"{name} is huge, which overflows every type")
    if type(value) is float or type(value) is int:
        return value
    if not is_number(value):
        raise OperandError(
            f"{name} is a {type(value).__name__}: give a number, or an array's .item()"
        )
    plain = complex(value)  # type: ignore[call-overload]
    return plain if plain.imag else plain.real  # type: ignore[no-any-return]


def fitted(name: str, value: Scalar, spec: GemmSpec) -> Scalar:
    """`value` as the backend will take it, unless that would change it by more than rounding."""
    kind = DTYPES[spec.out_dtype].kind
    if isinstance(value, complex) and kind != "complex":
        raise OperandError(
            f"{name} is {value}, but the result is {spec.out_dtype}: give a real number"
        )
    if kind == "int":
        if isinstance(value, complex) or not (
            -INT32_MAX - 1 <= value <= INT32_MAX and value % 1 == 0
        ):
            raise OperandError(
                f"{name} is {value}, but the result is int32: give a whole number that fits it, "
                'or ask for out_dtype="float32"'
            )
        return int(value)
    smallest, largest = _RANGES.get(spec.compute, _RANGES["fp32"])
    size = max(abs(value.real), abs(value.imag))
    if largest < size < float("inf") or 0 < size < smallest:
        shown = f"{value:g}" if size <= _RANGES["fp64"][1] else "huge"
        fault = "overflows" if size > largest else "underflows"
        raise OperandError(f"{name} is {shown}, which {fault} compute {spec.compute}")
    return value
