"""The classic GEMM routines: the arguments that each one logs, and the call that they make."""

import re
from functools import lru_cache
from typing import Any

from gemm_core.diagnostics.logs.calls import Call
from gemm_core.diagnostics.terms import LETTERS, cuda_compute, cuda_dtype
from gemm_core.spec import parse_op

_GEMM = re.compile(
    r"cublas(?:(?P<letter>[HSDCZ])g|G)emm(?:3m)?(?P<strided>Strided)?(?P<batched>Batched)?"
    r"(?P<typed>Ex)?(?:_v2)?(?:_64)?"
)
# Other names that some routines and versions log.
ALIASES = {"batchSize": "batchCount", "computeTypeX": "computeType"} | {
    f"{matrix}array": matrix for matrix in "ABC"
}
ADDRESSES = ("A", "B", "C")
_SIZES = {name: name for name in ("m", "n", "k", "lda", "ldb", "ldc")} | {
    "strideA": "stride_a",
    "strideB": "stride_b",
    "strideC": "stride_c",
    "batchCount": "batch",
}
_TYPES = {"Atype": "dtype", "Btype": "b_dtype", "Ctype": "out_dtype"}
NAMES = {"transa", "transb", "computeType", "algo", *ADDRESSES, *_SIZES, *_TYPES}
_DEFAULT_TENSOR_OP = 99


@lru_cache(maxsize=256)
def parameters_of(routine: str) -> tuple[str, ...] | None:
    """Those among NAMES, in the order of the log; None if it is no plain or batched GEMM."""
    kind = _GEMM.fullmatch(routine)
    if not (kind and (kind["letter"] or kind["typed"])):
        return None
    names = ["transa", "transb", "m", "n", "k"]
    for matrix in ADDRESSES:
        names += [matrix, *[f"{matrix}type"] * bool(kind["typed"]), f"ld{matrix.lower()}"]
        names += [f"stride{matrix}"] * bool(kind["strided"])
    names += ["batchCount"] * bool(kind["batched"])
    return (*names, *(() if kind["letter"] else ("computeType", "algo")))


def _number(value: str) -> int:
    """Of 64, or of an enum, which is logged as NAME(64)."""
    return int(value.rpartition("(")[2].removesuffix(")"))


def read_call(routine: str, values: tuple[str, ...], math_mode: str) -> Call | None:
    """`values` has alignments in the place of addresses. None says that one of them is damaged."""
    given = dict(zip(parameters_of(routine) or (), values, strict=True))
    fields: dict[str, Any] = {"layout": "col", "batch": 1}
    try:
        fields |= {field: int(given[name]) for name, field in _SIZES.items() if name in given}
        fields |= {f"trans_{name}": parse_op(_number(given[f"trans{name}"])) for name in "ab"}
        algo = _number(given.get("algo", "-1"))
    except ValueError:
        return None
    fields["alignment"] = min(int(given[name]) for name in ADDRESSES)
    try:
        fields |= _types(routine, given)
    except ValueError as obstacle:
        return Call(routine, tuple(fields.items()), str(obstacle))
    if "Batched" in routine and "Strided" not in routine:
        return Call(routine, tuple(fields.items()), "its matrices are given as arrays of pointers")

    rounding = None
    single = fields["dtype"] in ("float32", "complex64")
    if single and fields.get("compute") == "tf32":
        rounding = given["computeType"].partition("(")[0]
    elif (
        single and "TENSOR_OP_MATH" in math_mode and "PEDANTIC" not in given.get("computeType", "")
    ):
        fields["compute"], rounding = "tf32", math_mode
    # Frameworks pass this algo for every type, and it changes nothing but float32.
    if single or algo != _DEFAULT_TENSOR_OP:
        fields["algo"] = algo
    return Call(routine, tuple(fields.items()), rounding=rounding)


def _types(routine: str, given: dict[str, str]) -> dict[str, str]:
    names = {name: value.partition("(")[0] for name, value in given.items()}
    types = {field: cuda_dtype(names[name]) for name, field in _TYPES.items() if name in names}
    if "computeType" in names:
        return types | {"compute": cuda_compute(names["computeType"])}
    letter = routine[len("cublas")]
    return {"dtype": LETTERS[letter], **({"compute": "fp16"} if letter == "H" else {}), **types}
