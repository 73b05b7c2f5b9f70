"""Widen: run a type that this GPU or cuBLAS lacks, or runs slowly, in one that holds all of it."""

from gemm_core.dtypes import FP8, PRODUCTS
from gemm_core.gpus import has_tensor_cores
from gemm_core.remedies.recipe import Recipe, Situation
from gemm_core.spec import derive


def widen(situation: Situation) -> Recipe | None:
    recipe, spec, capability = situation.recipe, situation.multiply, situation.env.capability
    # Before Volta, cuBLAS has bfloat16 only in part (no batches), and no faster than float32.
    patchy = spec.dtype == "bfloat16" and capability is not None and capability < (7, 0)
    slow = (
        spec.dtype == "int8"
        and spec.compute != "int32"
        and situation.severity("no-tensor-cores") is not None
        and situation.effort != "direct"
        and has_tensor_cores("int8", situation.env.gpu, capability or ())
    )
    if situation.severity("dtype-unsupported") != "error" and not (patchy or slow):
        return None

    if slow:
        candidates = ["float16"]
    elif spec.compute == "int32":
        candidates = ["float64"]  # Exact, as the int32 sums would have been.
    elif spec.dtype in FP8:
        candidates = ["bfloat16"] if capability and capability >= (8, 0) else []
        candidates.insert(0 if spec.out_dtype == "float16" else 1, "float16")
        candidates.append("float32")
    else:
        # The type itself may do, if it is the compute type that is missing.
        candidates = [] if patchy else [spec.dtype]
        candidates += [] if spec.dtype == "complex64" else ["float32"]

    for dtype in candidates:
        compute, sums = ("fp64", "float64") if dtype == "float64" else ("fp32", "float32")
        keeps_out = spec.out_dtype in PRODUCTS[dtype]
        trial = derive(
            spec, dtype=dtype, b_dtype=dtype, out_dtype=spec.out_dtype if keeps_out else sums,
            compute=compute, scaling=None,
        )  # fmt: skip
        if not any(finding.code == "dtype-unsupported" for finding in situation.check(trial)):
            copied = recipe if dtype == spec.dtype else recipe.copying("a", "b")
            return copied._replace(
                dtype=dtype,
                compute=compute,
                sum_dtype=recipe.sum_dtype if keeps_out else sums,
            )
    return None
