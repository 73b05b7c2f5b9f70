"""What cuBLAS refuses. The backends' objections and the doctor's rules both come from here."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from gemm_core.environment import Environment
from gemm_core.findings import Finding, error
from gemm_core.machine.versions import Version, dotted
from gemm_core.spec import GemmSpec, has_product, in_layout
from gemm_core.spec.alignment import misalignments
from gemm_core.spec.dtypes import FP8, INT32_MAX
from gemm_core.spec.regions import round_up

# The _64 calls exist from CUDA 12.0. As Paddle does, we choose them unasked only from 12.3.
FIRST_64, FIRST_TRUSTED_64 = (12, 0, 1), (12, 3, 2)
_SIZES = ("m", "n", "k", "lda", "ldb", "ldc", "batch")
_sizes = itemgetter(*_SIZES)


class Floor(NamedTuple):
    what: str
    capability: Version
    cublas: Version


def floors(spec: GemmSpec, env: Environment) -> Iterator[Floor]:
    """The oldest GPU and cuBLAS for these types (manual, 2.8.12 and 3.1.4; release notes)."""
    if spec.dtype in FP8:
        yield Floor("fp8", (8, 9), (12, 1, 3) if env.cc == "8.9" else (11, 11, 3))
        if spec.scaling == "block":
            yield Floor("fp8 with block scales", (9, 0), (12, 9, 0))
        if spec.accumulate:
            yield Floor("fp8 with a non-zero beta", (8, 9), (12, 0, 1))
    elif spec.dtype == "bfloat16":
        yield Floor("bfloat16", (5, 3), (11, 0, 0))
        if spec.batch > 1:
            yield Floor("a batch of bfloat16", (7, 0), (11, 0, 0))
    elif spec.compute == "int32":
        yield Floor("int8 summed in int32", (6, 1), (9, 0, 0))
    elif spec.compute == "fp16":
        yield Floor("float16 arithmetic", (5, 3), (9, 0, 0))
    elif spec.dtype in ("float16", "int8"):
        yield Floor(spec.dtype, (5, 0), (9, 0, 0))
    if spec.compute == "tf32":
        yield Floor("TF32", (5, 0), (11, 0, 0))


def type_refusals(spec: GemmSpec, env: Environment) -> Iterator[Finding]:
    capability, version = env.capability, env.cublas_version
    for floor in floors(spec, env):
        if capability and capability < floor.capability:
            yield error(
                "dtype-unsupported",
                f"{floor.what} needs compute capability {dotted(floor.capability)}, "
                f"and this GPU has {env.cc}",
                "Use a wider type, or a newer GPU.",
            )
            return
        if version and version < floor.cublas:
            yield error(
                "dtype-unsupported",
                f"{floor.what} needs cuBLAS {dotted(floor.cublas)}, and this is {env.cublas}",
                "Use a wider type, or a newer CUDA.",
            )
            return
    is_hoppers = spec.dtype == spec.b_dtype == FP8[0] and env.cc in ("9.0", None)
    if spec.scaling == "block" and not is_hoppers:
        message = "cuBLAS is given blocks of 128 only for e4m3, on compute capability 9.0"
        yield error("dtype-unsupported", message, "Call gemm, which unpacks them.")
    elif spec.dtype == spec.b_dtype == "float8_e5m2":
        yield error(
            "dtype-unsupported", "cuBLAS never multiplies e5m2 by e5m2", "Make one of them e4m3."
        )


def oversized(spec: GemmSpec) -> list[str]:
    """The sizes that are past int32, as "m = 2147483656"."""
    sizes = _sizes(spec.__dict__)
    if max(sizes) <= INT32_MAX:
        return []
    return [
        f"{name} = {size}" for name, size in zip(_SIZES, sizes, strict=True) if size > INT32_MAX
    ]


def runs_along_k(spec: GemmSpec) -> bool:
    """Whether both inputs are contiguous along k: cuBLAS's TN, and row-major NT."""
    return spec.trans_a + spec.trans_b == ("NT" if spec.layout == "row" else "TN")


def layout_advice(spec: GemmSpec) -> str:
    if spec.layout == "row":
        return "Store a as m x k and b as n x k (trans_a N, trans_b T)."
    return "Store a as k x m and b as k x n (trans_a T, trans_b N)."


def padding_advice(field: str, value: int, multiple: int) -> str:
    if field == "alignment":
        return f"Align the addresses to {multiple} bytes."
    return f"Pad {field} to {round_up(value, multiple)}."


def _refused_multiple(spec: GemmSpec, field: str, value: int, multiple: int) -> Finding:
    return error(
        "misaligned",
        f"{field} = {value} is not a multiple of {multiple}, which cuBLAS needs for {spec.dtype}",
        padding_advice(field, value, multiple),
    )


def _fp8_needs_tn(env: Environment) -> bool:
    """All but compute capability 10 and 11 do (manual, 3.4.17), whose kernels came with 12.8."""
    exempt = env.capability and env.capability[0] in (10, 11)
    return not exempt or (env.cublas_version or (12, 8)) < (12, 8)


def layout_refusals(spec: GemmSpec, env: Environment) -> Iterator[Finding]:
    """The transposes and alignments that cuBLAS refuses, for the 8-bit types."""
    if not has_product(spec):
        return
    if spec.dtype in FP8:
        if not runs_along_k(spec) and _fp8_needs_tn(env):
            yield error(
                "bad-layout", "fp8 inputs must both be contiguous along k", layout_advice(spec)
            )
        for fault in misalignments(spec)[:1]:
            yield _refused_multiple(spec, fault.field, fault.value, fault.multiple)
    elif spec.dtype == "int8" and (spec.compute == "int32" or spec.scaling):
        yield from _int8_refusals(spec, env)


def _int8_refusals(spec: GemmSpec, env: Environment) -> Iterator[Finding]:
    call = in_layout(spec, "col")
    # cuBLAS turns a packed result of one row into a product with its A as the vector.
    is_vector = call.m == call.ldc == 1 and call.n > 1 and call.batch == 1
    vector_ld = ("lda" if spec is call else "ldb") if is_vector and call.trans_a == "N" else None
    strides = ("stride_a", "stride_b") if spec.batch > 1 else ()
    # What the manual asks of the tensor-core kernels (3.4.17) is advice on other GPUs. From compute
    # capability 12 on, some calls without it are refused (OpenNMT/CTranslate2#1937).
    result = ("m" if spec is call else "n", "ldc") if (env.capability or ()) >= (12,) else ()
    for field in ("lda", "ldb", "alignment", *strides, *result):
        if field != vector_ld and getattr(spec, field) % 4:
            yield _refused_multiple(spec, field, getattr(spec, field), 4)
            return
    if _takes_int8_vector(call) if is_vector else _takes_int8(call):
        return
    if runs_along_k(spec):
        yield _refused_multiple(spec, "k", spec.k, 4)
    else:
        message = "cuBLAS may refuse int8 of these sizes unless both inputs are contiguous along k"
        yield error("bad-layout", message, layout_advice(spec))


# The manual asks only for multiples of 4. What follows was measured, on cuBLAS 13.1 and an H200:
# outside TN, cuBLAS may pick a kernel that then refuses the sizes. All that passes here ran in
# every trial, and a little that does not pass would have run too.
def _takes_int8(call: GemmSpec) -> bool:
    m, n, k, a_turned, b_turned = call.m, call.n, call.k, call.trans_a != "N", call.trans_b != "N"
    if runs_along_k(call) and k % 4 == 0:
        return True
    if call.alignment < 16:
        return False
    whole_tiles = call.batch == 1 and not (a_turned and m % 32) and not n % (8 if b_turned else 32)
    extents = (m, k, call.ldc, call.stride_c * (call.batch > 1), n * b_turned)
    in_fours = not any(each % 4 for each in extents) and (k >= 128 or m < 32)
    return whole_tiles or in_fours


def _takes_int8_vector(call: GemmSpec) -> bool:
    if call.k % 4 or runs_along_k(call):
        return call.k % 4 == 0
    contiguous = call.trans_a != "N" or call.lda == 1
    return contiguous and call.alignment >= 16 and (call.trans_b == "N" or call.n % 8 == 0)


def int8_overrun(spec: GemmSpec) -> Iterator[Finding]:
    """cuBLAS takes some of these calls, and then gives wrong sums (seen on cuBLAS 13.1)."""
    if spec.k % 4:
        yield error(
            "misaligned",
            f"k = {spec.k} is not a multiple of 4, and cuBLAS may then give wrong int8 sums",
            padding_advice("k", spec.k, 4),
        )
