"""Tile: cut a GEMM into pieces that stay clear of cuBLAS's limits and size-dependent bugs."""

from gemm_core.dtypes import INT32_MAX
from gemm_core.remedies.epilogue import without_epilogue
from gemm_core.remedies.recipe import Recipe, Situation
from gemm_core.spec import derive, stored

# CUDA 9.0 goes wrong above 2^21, and many cuBLASLt kernels stop at a batch of 65,535.
_LARGEST = (2**15, 2**21, 2**21, 2**21)
# 2 x 2 x k takes 0.11 s at k = 2^27, and 38 s at k = 2^31.
LONGEST_K = 2**26
# Known bugs that no piece within _LARGEST can meet.
_SIZE_BUGS = ("cuda90-shape-bug", "K05", "K12", "K74", "W05")


def tile(situation: Situation) -> Recipe | None:
    recipe, spec = situation.recipe, situation.multiply
    if recipe.peel:
        return None
    plain = without_epilogue(spec)
    obstacles = [] if situation.supported(plain) else list(situation.obstacles(plain))
    too_large = {"int32-overflow"} in obstacles
    # CUDA 9.0 has no batched GemmEx.
    one_by_one = (
        spec.batch > 1
        and {"toolkit-too-old"} in obstacles
        and situation.supported(derive(plain, batch=1, m=1, n=1, k=1))
    )

    # Cutting never shrinks a leading dimension, so those that are too long need a copy.
    if situation.severity("K51") == "error":
        distant = [each.name for each in stored(spec) if each.ld * each.itemsize > INT32_MAX]
    else:
        distant = [each.name for each in stored(spec) if too_large and each.ld > INT32_MAX]
    cut = too_large or spec.k > LONGEST_K or any(map(situation.severity, _SIZE_BUGS))
    if not (cut or distant or one_by_one):
        return None
    batch, m, n, k = map(min, _LARGEST, recipe.largest or _LARGEST)
    return recipe.copying(*distant)._replace(largest=(1 if one_by_one else batch, m, n, k))
