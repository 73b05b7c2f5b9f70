"""GemmSpec: everything about one GEMM except its addresses and scalars."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
    model_validator,
)

from gemm_core.spec.activations import Activation
from gemm_core.spec.dtypes import (
    DTYPES,
    FP8,
    GROUPED_TYPES,
    REALS,
    default_compute,
    default_out_dtype,
    dtype_name,
)

# cublasGemmAlgo_t, from cublas_api.h.
ALGOS = {
    "default": -1,
    "default_tensor_op": 99,
    "autotune": 999,
    **{f"algo{number}": number for number in range(24)},
    **{f"algo{number}_tensor_op": 100 + number for number in range(16)},
}
_OPS = {
    **dict.fromkeys(("n", "0", "false", "cublas_op_n"), "N"),
    **dict.fromkeys(("t", "1", "true", "cublas_op_t"), "T"),
    **dict.fromkeys(("c", "2", "cublas_op_c"), "C"),
}
_COMPUTE_ALIASES = {
    "float16": "fp16", "float32": "fp32", "float64": "fp64",
    "cublas_compute_16f": "fp16", "cublas_compute_32f": "fp32", "cublas_compute_64f": "fp64",
    "cublas_compute_32i": "int32", "cublas_compute_32f_fast_tf32": "tf32",
}  # fmt: skip
# The rest of cublasComputeType_t.
_OTHER_COMPUTES = {
    "_fast_16": 'use "tf32", which rounds no more, or give 16-bit inputs',
    "_pedantic": "leave _PEDANTIC out, as the plain types here never lower the precision",
    "32f_emulated": 'use "fp32_split" for float32 from tensor cores',
    "64f_emulated": 'use "fp64"',
}
_DERIVED = (
    "b_dtype", "out_dtype", "compute", "lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c",
)  # fmt: skip
# Specs that earlier releases stored lack these.
_LATER_FIELDS = ("grouped", "int4_group")
# The matrices that all groups share, by their strides.
_SHARED_BY_GROUPS = {None: (), "m": ("stride_a", "stride_c"), "k": ("stride_a", "stride_b")}
# A matrix's name, and the fields of its type, transpose, rows, columns, ld and stride.
_Names = tuple[str, str, str | None, str, str, str, str]
_A: _Names = ("a", "dtype", "trans_a", "m", "k", "lda", "stride_a")
_B: _Names = ("b", "b_dtype", "trans_b", "k", "n", "ldb", "stride_b")
_OUT: _Names = ("out", "out_dtype", None, "m", "n", "ldc", "stride_c")


def parse_op(value: object) -> str:
    """N, T or C, from a letter, a bool or cuBLAS's number or name."""
    try:
        return _OPS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{value!r} is not a transpose: use N, T, C or a bool") from None


def _parse_algo(value: object) -> int | None:
    text = str(value).strip().lower().removeprefix("cublas_gemm_").replace("dfalt", "default")
    number = int(text) if text.removeprefix("-").isdecimal() else ALGOS.get(text)
    if number not in ALGOS.values():
        raise ValueError(
            f"{value!r} is not a cublasGemmAlgo_t: use -1, 0 to 23, 99 to 115, 999, "
            "or a name such as CUBLAS_GEMM_ALGO3"
        )
    return None if number == -1 else number


def _not_bool(value: object) -> object:
    if value is True or value is False:
        raise ValueError("a size must be a whole number, not a bool")
    return value


def _digits(value: object) -> object:
    """A command line and a CSV file give text. pandas writes a column that has gaps as "128.0"."""
    text = value.strip().removesuffix(".0") if isinstance(value, str) else ""
    return int(text) if text.isdecimal() else value


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _compute_word(value: object) -> object:
    word = _word(value)
    if (
        isinstance(word, str)
        and word.startswith("cublas_compute_")
        and word not in _COMPUTE_ALIASES
    ):
        hints = (hint for suffix, hint in _OTHER_COMPUTES.items() if suffix in word)
        raise ValueError(f"{value} is not supported: {next(hints, 'use a name such as fp32')}")
    return _COMPUTE_ALIASES.get(word, word) if isinstance(word, str) else word


def _derived(description: str) -> Any:
    """A field whose default follows from the others."""
    return Field(default=None, description=description)


Extent = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_bool)]
Op = Annotated[Literal["N", "T", "C"], BeforeValidator(parse_op)]
TypeName = Annotated[
    str, Field(json_schema_extra={"enum": list(DTYPES)}), BeforeValidator(dtype_name)
]
Compute = Annotated[
    Literal["fp16", "fp32", "tf32", "fp32_split", "fp64", "int32"], BeforeValidator(_compute_word)
]


class Stored(NamedTuple):
    """One matrix as it lies in memory: `lines` runs of `width` adjacent elements, `ld` apart."""

    name: str
    dtype: str
    itemsize: int
    lines: int
    width: int
    width_name: str
    ld: int
    ld_name: str
    stride: int
    stride_name: str

    def span(self, batch: int) -> int:
        """Elements from the first to the last one used."""
        if not (batch and self.lines and self.width):
            return 0
        return (batch - 1) * self.stride + (self.lines - 1) * self.ld + self.width


class GemmSpec(BaseModel):
    """out = activation(alpha * (a_scale * a) @ (b_scale * b) + beta * c + bias), as frozen data.

    Defaults are resolved at construction, so equal GEMMs compare equal.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    m: Extent = Field(description="Rows of out.")
    n: Extent = Field(description="Columns of out.")
    k: Extent = Field(description="Length of the sums.")
    batch: Extent = Field(default=1, description="Number of products.")
    dtype: TypeName = Field(description="Type of a.")
    b_dtype: TypeName = _derived("Type of b. Default: dtype.")
    out_dtype: TypeName = _derived(
        "Type of out. Default: dtype; int32 for unscaled int8; bfloat16 for fp8 and scaled int8."
    )
    compute: Compute = _derived(
        "Type of the sums. Default: int32 for int8 to int32, fp64 for the double types, else fp32."
    )
    layout: Annotated[Literal["row", "col"], BeforeValidator(_word)] = Field(
        default="row", description="Storage order of all three matrices."
    )
    trans_a: Op = Field(default="N", description="N, T (a is stored k x m) or C (conjugated too).")
    trans_b: Op = Field(default="N", description="N, T (b is stored n x k) or C (conjugated too).")
    lda: Extent = _derived("Leading dimension of a, in elements. Default: packed.")
    ldb: Extent = _derived("Leading dimension of b, in elements. Default: packed.")
    ldc: Extent = _derived("Leading dimension of out, in elements. Default: packed.")
    stride_a: Extent = _derived("Elements between a's matrices; 0 broadcasts. Default: packed.")
    stride_b: Extent = _derived("Elements between b's matrices; 0 broadcasts. Default: packed.")
    stride_c: Extent = _derived("Elements between out's matrices. Default: packed.")
    alignment: Extent = Field(default=16, description="Bytes that the addresses are aligned to.")
    accumulate: bool = Field(default=False, description="Whether beta may be non-zero.")
    bias: bool = Field(default=False, description="Add a vector: n long for row, m for col.")
    activation: Annotated[Activation | None, BeforeValidator(_word)] = Field(
        default=None,
        description="relu, gelu, gelu_tanh, silu or swiglu, applied last. swiglu halves n for "
        "row and m for col: out is silu(first half) * second half.",
    )
    scaling: Annotated[Literal["tensor", "vector", "block"] | None, BeforeValidator(_word)] = Field(
        default=None,
        description="tensor (one scale each), vector (a's rows, b's columns), or for fp8 "
        "block (1 x 128 of a, 128 x 128 of b).",
    )
    algo: Annotated[int | None, BeforeValidator(_parse_algo)] = Field(
        default=None, description="A cublasGemmAlgo_t number or name, for the gemm_ex backends."
    )
    grouped: Annotated[Literal["m", "k"] | None, BeforeValidator(_word)] = Field(
        default=None,
        description="The axis of which each of the batch's products has only its group's "
        "part: m for `grouped_gemm`, and k for the gradient of its weights.",
    )
    int4_group: Annotated[Literal[32, 64, 128] | None, BeforeValidator(_digits)] = Field(
        default=None,
        description="If b is an `Int4Matrix`, the rows for which it stores one scale: 32, 64 or "
        "128. It settles trans_b and ldb.",
    )

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, handler: Any):  # type: ignore[no-untyped-def]
        # So that earlier releases can read it. A return type would take the schema's place.
        fields = handler(self).items()
        return {name: value for name, value in fields if value or name not in _LATER_FIELDS}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        fields = state["__dict__"] | {name: state["__dict__"].get(name) for name in _LATER_FIELDS}
        super().__setstate__(state | {"__dict__": fields})

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {
                name: value
                for name, value in data.items()
                if value is not None or name not in cls.model_fields
            }
        return data

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        if self.int4_group:  # An Int4Matrix always lies along k.
            self.__dict__.update(trans_b="T", ldb=None)
        _fill_defaults(self.__dict__)  # The model is frozen, but nobody has seen it yet.
        self._check_storage()
        if is_gated(self):
            self._check_gating()
        if format_of(self):
            self._check_format()
        return self

    def _check_format(self) -> None:
        if self.layout != "row" or (self.batch != 1 and not self.grouped):
            raise ValueError(f"{format_of(self)} need the row layout, and no other batch")
        if sum(map(bool, (self.grouped, self.int4_group, self.scaling))) > 1:
            raise ValueError("only one of grouped, int4_group and scaling can be set")
        if self.dtype not in (FP8 if self.scaling else REALS if self.int4_group else GROUPED_TYPES):
            raise ValueError(f"{format_of(self)} are not for {self.dtype}")
        if self.grouped == "m" and (self.accumulate or self.trans_a != "N"):
            raise ValueError("groups along m take no accumulate, and no trans_a")
        turns = self.trans_a + self.trans_b
        if self.grouped == "k" and (self.accumulate or has_epilogue(self) or turns != "TN"):
            raise ValueError("groups along k need trans_a T and trans_b N, and take no epilogue")

    def _check_gating(self) -> None:
        name = "n" if self.layout == "row" else "m"
        if (extent := getattr(self, name)) % 2:
            raise ValueError(f"{name} is {extent}, but swiglu needs two halves: gate and up")
        if self.accumulate:
            raise ValueError("swiglu halves the result, so there is no c for beta to scale")

    def _check_storage(self) -> None:
        if self.alignment & (self.alignment - 1) or not self.alignment:
            raise ValueError(f"alignment is {self.alignment}: use a power of two")
        matrices = stored(self)
        for matrix in matrices:
            if matrix.ld < max(matrix.width, 1):
                raise ValueError(
                    f"{matrix.ld_name} is {matrix.ld}, but must be at least {max(matrix.width, 1)} "
                    f"({matrix.width_name}, the contiguous extent of {matrix.name})"
                )
            if matrix.stride >= 2**63:
                raise ValueError(f"{matrix.name} has 2^63 elements or more")
        if self.batch > 1 and self.grouped != "m" and _matrices_overlap(matrices[2], self.batch):
            raise ValueError(
                f"stride_c is {self.stride_c}, so the matrices of out overlap: "
                f"{matrices[2].lines * self.ldc} would work"
            )

    def replace(self, **changes: Any) -> "GemmSpec":
        """A validated copy with `changes`. Fields that had their default are derived again."""
        return GemmSpec(**_chosen(self.__dict__) | changes)

    def __str__(self) -> str:
        words = [f"{self.m} x {self.n} x {self.k}", self.dtype, self.trans_a + self.trans_b]
        chosen = _chosen(self.__dict__)
        for name, field in GemmSpec.model_fields.items():
            value = chosen.get(name, field.default)
            if not (field.is_required() or name.startswith("trans_") or value == field.default):
                words.append(name if value is True else f"{name}={value}")
        return " ".join(words)


def _lines_and_width(fields: dict[str, Any], names: _Names) -> tuple[str, str]:
    """The fields that count a matrix's lines in memory, and the elements of each."""
    _, _, op, rows, columns, _, _ = names
    by_rows = (fields["layout"] == "row") == (op is None or fields[op] == "N")
    return (rows, columns) if by_rows else (columns, rows)


def _width(fields: dict[str, Any], names: _Names, field: str) -> int:
    width: int = fields[field]
    return width // 2 if names is _OUT and fields["activation"] == "swiglu" else width


def stored(spec: GemmSpec) -> list[Stored]:
    """a, b and out as they lie in memory."""
    fields, matrices = spec.__dict__, []
    for names in (_A, _B, _OUT):
        name, dtype, _, _, _, ld, stride = names
        lines, width = _lines_and_width(fields, names)
        matrices.append(
            Stored(
                name, fields[dtype], DTYPES[fields[dtype]].size, fields[lines],
                _width(fields, names, width), width, fields[ld], ld, fields[stride], stride,
            )
        )  # fmt: skip
    return matrices


def _fill_defaults(fields: dict[str, Any]) -> None:
    """Derive each field that is None from those before it."""
    if fields["b_dtype"] is None:
        fields["b_dtype"] = fields["dtype"]
    if fields["out_dtype"] is None:
        fields["out_dtype"] = default_out_dtype(fields["dtype"], fields["scaling"] is not None)
    if fields["compute"] is None:
        fields["compute"] = default_compute(fields["dtype"], fields["out_dtype"])
    for names in (_A, _B, _OUT):
        _, dtype, op, _, _, ld, stride = names
        if op and fields[op] == "C" and DTYPES[fields[dtype]].kind != "complex":
            fields[op] = "T"
        lines, width = _lines_and_width(fields, names)
        if fields[ld] is None:
            fields[ld] = _width(fields, names, width) or 1
        if stride in _SHARED_BY_GROUPS[fields["grouped"]]:
            fields[stride] = 0
        elif fields["batch"] <= 1 or fields[stride] is None:
            fields[stride] = fields[lines] * fields[ld]


def _chosen(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the fields that would be derived as they are."""

    def derived(name: str) -> Any:
        trial = fields | {name: None}
        _fill_defaults(trial)
        return trial[name]

    return {
        name: value
        for name, value in fields.items()
        if name not in _DERIVED or value != derived(name)
    }


def _matrices_overlap(out: Stored, batch: int) -> bool:
    span = out.span(1)
    if out.stride >= span:
        return False
    if out.stride < out.width:
        return True
    if out.ld >= (batch - 1) * out.stride + out.width:
        return False
    # Matrices d apart collide if d * stride is within a width of some multiple of ld.
    distances = min(batch - 1, (span - 1) // out.stride)
    if distances > 2**22 or span >= 2**62:
        return True  # Too intricate to prove apart.
    offsets = np.arange(1, distances + 1, dtype=np.int64) * out.stride % out.ld
    return bool((np.minimum(offsets, out.ld - offsets) < out.width).any())


def derive(spec: GemmSpec, **changes: Any) -> GemmSpec:
    """A copy for the planner, whose values need no validation. A None is derived again.

    Unlike `replace` it keeps all other fields as they are, and it is much faster.
    """
    fields = spec.__dict__ | changes
    _fill_defaults(fields)
    return spec.model_copy(update=fields)


def in_layout(spec: GemmSpec, layout: str) -> GemmSpec:
    """The same memory, read in `layout`. If that is the other one, out^T = b^T @ a^T."""
    if spec.layout == layout:
        return spec
    return derive(
        spec, layout=layout,
        m=spec.n, dtype=spec.b_dtype, trans_a=spec.trans_b, lda=spec.ldb, stride_a=spec.stride_b,
        n=spec.m, b_dtype=spec.dtype, trans_b=spec.trans_a, ldb=spec.lda, stride_b=spec.stride_a,
    )  # fmt: skip


def has_product(spec: GemmSpec) -> bool:
    """Whether anything is multiplied. If not, cuBLAS is never called."""
    return bool(spec.m and spec.n and spec.k and spec.batch)


def is_gated(spec: GemmSpec) -> bool:
    """Whether out is half as wide as the product."""
    return spec.activation == "swiglu"


def has_epilogue(spec: GemmSpec) -> bool:
    return bool(spec.bias or spec.activation or spec.scaling in ("tensor", "vector"))


Format = Literal["groups", "4-bit weights", "block scales"]


def format_of(spec: GemmSpec) -> Format | None:
    """What it has that a backend must know of, to read its operands at all."""
    if spec.grouped or spec.int4_group:
        return "groups" if spec.grouped else "4-bit weights"
    return "block scales" if spec.scaling == "block" else None


def describe_invalid(problem: ValidationError) -> str:
    """pydantic's complaints, on one line."""
    complaints = []
    for item in problem.errors():
        reason = item["msg"].removeprefix("Value error, ")
        if item["loc"] and item["type"] not in ("value_error", "missing"):
            reason += f", not {item['input']!r}"
        complaints.append(f"{item['loc'][0]}: {reason}" if item["loc"] else reason)
    return "; ".join(complaints)
