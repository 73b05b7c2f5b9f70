"""Checks alpha and beta."""

import numbers

import numpy as np

from gemm_core.dtypes import DTYPES, INT32_MAX
from gemm_core.errors import OperandError
from gemm_core.protocols import Scalar
from gemm_core.spec import GemmSpec

_LARGEST = {"fp16": float(np.finfo(np.float16).max), "fp64": float("inf")}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | numbers.Number) or (
        isinstance(value, np.generic) and value.dtype.name in DTYPES
    )


def number(name: str, value: object) -> Scalar:
    """A plain Python number."""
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
    largest = _LARGEST.get(spec.compute, _LARGEST_FLOAT32)
    if largest < max(abs(value.real), abs(value.imag)) < float("inf"):
        raise OperandError(f"{name} is {value}, which overflows compute {spec.compute}")
    return value
