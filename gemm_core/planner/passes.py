"""The rewrite passes. Each looks at a recipe's findings, and amends it or returns None."""

from gemm_core.machine.gpus import has_tensor_cores
from gemm_core.planner.peel import can_peel
from gemm_core.planner.recipe import PassContext, Recipe
from gemm_core.planner.split import split
from gemm_core.spec import derive, format_of, has_epilogue, stored
from gemm_core.spec.alignment import Misalignment, misalignments
from gemm_core.spec.dtypes import FIRST_WRAPPING_K, FP8, INT32_MAX, PRODUCTS


def dequantize(context: PassContext) -> Recipe | None:
    """Scaled int8 sums in int32 where that cannot wrap, which is exact and 40 times as fast."""
    recipe = context.recipe
    spec = recipe.spec
    if not (spec.scaling and spec.dtype == "int8"):
        return None
    if context.lead.is_batch_invariant(spec, context.env):
        return None  # Its sums are exact already, and it gives no int32 results.
    if context.supported_once_copied(spec):
        return None  # A backend fuses the scales.
    if spec.compute == "int32" or spec.k < FIRST_WRAPPING_K:
        return recipe._replace(own_epilogue=True, sum_dtype="int32", compute="int32")
    return recipe._replace(own_epilogue=True, sum_dtype="float32")


def unpack(context: PassContext) -> Recipe | None:
    """Give 4-bit weights or block scales to a backend as plain values, if none takes them."""
    recipe = context.recipe
    spec = recipe.spec
    needed, lead = format_of(spec), context.lead
    # A specialist that knows the format has no use for the plain values.
    if not needed or (lead.is_specialist and needed in lead.formats):
        return None
    bare = derive(spec, bias=False, activation=None, ldc=None)
    if context.supported_once_copied(bare):
        return None
    if spec.int4_group:
        return recipe._replace(unpack=True, copy_b="T")
    # TF32 rounds a scaled value by less than fp8's own tensor cores round their sums.
    has_tf32 = has_tensor_cores("tf32", context.env.gpu, context.env.capability or ())
    return recipe._replace(
        unpack=True, copy_a="N", copy_b="T", dtype="float32", sum_dtype="float32",
        compute="tf32" if has_tf32 else "fp32",
    )  # fmt: skip


def unfuse(context: PassContext) -> Recipe | None:
    """Run the bias, activation and scales as a step of ours, if no backend can fuse them."""
    if not has_epilogue(context.multiply) or all(map(context.supported, context.specs)):
        return None
    without = (derive(spec, activation=None) for spec in context.specs)
    if context.multiply.activation == "relu" and all(map(context.supported, without)):
        return context.recipe._replace(own_relu=True)
    return context.recipe._replace(own_epilogue=True)


def widen(context: PassContext) -> Recipe | None:
    """Run a type that this GPU or backend lacks, or runs slowly, in one that holds all of it."""
    recipe, spec, capability = context.recipe, context.multiply, context.env.capability
    # Before Volta, cuBLAS has bfloat16 only in part (no batches), and no faster than float32.
    patchy = spec.dtype == "bfloat16" and capability is not None and capability < (7, 0)
    slow = (
        spec.dtype == "int8"
        and spec.compute != "int32"
        and context.severity("no-tensor-cores") is not None
        and context.effort != "direct"
        and has_tensor_cores("int8", context.env.gpu, capability or ())
    )
    if context.severity("dtype-unsupported") != "error" and not (patchy or slow):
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
        if not any(finding.code == "dtype-unsupported" for finding in context.check(trial)):
            copied = recipe if dtype == spec.dtype else recipe.copying("a", "b")
            return copied._replace(
                dtype=dtype, compute=compute, sum_dtype=recipe.sum_dtype if keeps_out else sums
            )
    return None


def relayout(context: PassContext) -> Recipe | None:
    """Transpose int8 and fp8 operands so that both run along k, as their kernels need."""
    severity = context.severity("bad-layout")
    wanted = severity == "warning" and context.effort != "direct"
    # Padding copies anyway, and helps only the good layout.
    padding = severity is not None and context.severity("misaligned") == "error"
    if not (severity == "error" or wanted or padding):
        return None
    recipe, spec = context.recipe, context.multiply
    return recipe._replace(
        copy_a=recipe.copy_a if spec.trans_a == "N" else "N",
        copy_b=recipe.copy_b if spec.trans_b == "T" else "T",
    )


# Padding an extent means copying the two matrices that have it.
_SHARED_BY = {"m": ("a", "out"), "n": ("b", "out"), "k": ("a", "b")}


def realign(context: PassContext) -> Recipe | None:
    """Copy, pad or peel misaligned extents and addresses."""
    recipe, severity = context.recipe, context.severity("misaligned")
    if names := _to_copy(context):
        return recipe.copying(*names)
    if severity is None or recipe.peel:
        return None
    if severity == "error":
        return _pad(recipe, [fault for each in context.specs for fault in misalignments(each)])
    faults = misalignments(context.multiply)
    if context.effort == "pad":
        return _pad(recipe, faults)
    only_out = all(fault.matrix == "out" for fault in faults)
    peels = context.effort == "peel" and only_out and can_peel(recipe)
    return recipe._replace(peel=True) if peels else None


def _to_copy(context: PassContext) -> list[str]:
    """For a backend that needs no padding."""
    spec, misaligned = context.recipe.spec, context.lead.misaligned_matrices
    needed = [name for each in context.specs for name, must in misaligned(each).items() if must]
    sizes = {each.name: each.span(spec.batch) for each in stored(spec)}
    smallest_first = sorted(misaligned(spec), key=sizes.__getitem__)
    return needed + smallest_first[: {"pad": 2, "copy_one": 1}.get(context.effort, 0)]


def _pad(recipe: Recipe, faults: list[Misalignment]) -> Recipe:
    multiples = dict(zip("mnk", recipe.multiples, strict=True))
    copied = {fault.matrix for fault in faults}
    for fault in faults:
        if fault.field in multiples:
            multiples[fault.field] = max(multiples[fault.field], fault.multiple)
            copied.update(_SHARED_BY[fault.field])
    return recipe.copying(*copied)._replace(
        multiples=(multiples["m"], multiples["n"], multiples["k"])
    )


# CUDA 9.0 goes wrong above 2^21, and many cuBLASLt kernels stop at a batch of 65,535.
_LARGEST = (2**15, 2**21, 2**21, 2**21)
# Known bugs that no piece within _LARGEST can meet.
_SIZE_BUGS = ("cuda90-shape-bug", "K05", "K12", "K74", "W05")


def tile(context: PassContext) -> Recipe | None:
    """Cut a GEMM into pieces that stay clear of the backend's limits and bugs of size."""
    recipe, spec = context.recipe, context.multiply
    if recipe.peel:
        return None
    plain = derive(spec, bias=False, activation=None, scaling=None) if has_epilogue(spec) else spec
    obstacles = [] if context.supported(plain) else list(context.obstacles(plain))
    too_large = {"int32-overflow"} in obstacles
    # CUDA 9.0 has no batched GemmEx.
    one_by_one = (
        spec.batch > 1
        and {"toolkit-too-old"} in obstacles
        and context.supported(derive(plain, batch=1, m=1, n=1, k=1))
    )

    # Cutting never shrinks a leading dimension, so those that are too long need a copy.
    if context.severity("K51") == "error":
        distant = [each.name for each in stored(spec) if each.ld * each.itemsize > INT32_MAX]
    else:
        distant = [each.name for each in stored(spec) if too_large and each.ld > INT32_MAX]
    cut = too_large or spec.k > context.lead.longest_k or any(map(context.severity, _SIZE_BUGS))
    if not (cut or distant or one_by_one):
        return None
    batch, m, n, k = map(min, _LARGEST, recipe.largest or _LARGEST)
    return recipe.copying(*distant)._replace(largest=(1 if one_by_one else batch, m, n, k))


# In order: types, layout, sizes. Blocks have sizes of their own, so layout is looked at again last.
PASSES = (unpack, dequantize, split, widen, relayout, realign, tile, unfuse, relayout, realign)
# These finish what the caller asked for, and repair nothing, so remedies=False leaves them on.
EPILOGUE_PASSES = (unpack, dequantize, unfuse)
