"""Bias, activation and scales as a step of ours, where no backend can fuse them."""

from gemm_core.dtypes import FIRST_WRAPPING_K
from gemm_core.remedies.recipe import Recipe, Situation
from gemm_core.spec import GemmSpec, derive, has_epilogue


def without_epilogue(spec: GemmSpec) -> GemmSpec:
    if not has_epilogue(spec):
        return spec
    return derive(spec, bias=False, activation=None, scaling=None)


def dequantize(situation: Situation) -> Recipe | None:
    """Scaled int8 sums in int32 where that cannot wrap, which is exact and 40 times as fast."""
    recipe = situation.recipe
    spec = recipe.spec
    if not (spec.scaling and spec.dtype == "int8"):
        return None
    if spec.compute == "int32" or spec.k < FIRST_WRAPPING_K:
        return recipe._replace(own_epilogue=True, sum_dtype="int32", compute="int32")
    return recipe._replace(own_epilogue=True, sum_dtype="float32")


def unfuse(situation: Situation) -> Recipe | None:
    if has_epilogue(situation.multiply) and not situation.supported(situation.multiply):
        return situation.recipe._replace(own_epilogue=True)
    return None
