"""Bugs that NVIDIA has published."""

from gemm_core.diagnostics.rules.text import RELEASE_NOTES, Results, RuleText, unknowns
from gemm_core.dtypes import INT32_MAX
from gemm_core.environment import Environment
from gemm_core.findings import Finding
from gemm_core.spec import GemmSpec, has_product
from gemm_core.versions import Version

# Fixes are made branch by branch, so 12.8.5 is fixed while 12.9.0 is not.
_K51_FIRST, _K51_FIXED = (12, 6, 3), (13, 3, 0)
_K51_BACKPORTS = ((12, 8, 5), (12, 9, 2), (13, 1, 1), (13, 2, 2))


def _has_k51(version: Version) -> bool:
    backported = any(version[:2] == fix[:2] and version >= fix for fix in _K51_BACKPORTS)
    return _K51_FIRST <= version < _K51_FIXED and not backported


def k51(spec: GemmSpec, env: Environment) -> Results:
    if max(spec.lda, spec.ldb, spec.ldc) <= INT32_MAX // 16 or not has_product(spec):
        return
    distant = [each for each in spec.stored() if each.ld * each.itemsize > INT32_MAX]
    version, capability = env.cublas_version, env.capability
    if (
        not distant
        or (version and not _has_k51(version))
        or (capability and capability[0] not in (9, 10, 11))
    ):
        return
    if not (version and capability):
        yield from unknowns("known-bug", env, "cc", "cublas")
        return
    yield Finding(
        code="known-bug",
        severity="error",
        message=f"K51: cuBLAS {env.cublas} may crash or give wrong numbers, "
        f"as {distant[0].ld_name} = {distant[0].ld} is 2^31 bytes or more",
        fix="Use cuBLAS 12.8.5, 12.9.2, 13.1.1, 13.2.2, or 13.3 and later.",
        bug="K51",
        source=f"{RELEASE_NOTES} (CUB-9572)",
    )


RULES = (k51,)
TEXTS = (
    RuleText(
        "known-bug",
        "The GEMM meets the conditions of a published cuBLAS bug. The finding gives its id.",
        "Many of these give wrong numbers with no error. K51, for one, strikes leading dimensions "
        "of 2^31 bytes on Hopper and Blackwell.",
        "gemm-doctor check -m 8 -n 8 -k 64 --dtype bf16 --lda 1073741888 --gpu H100 --cuda 13.0",
        "Use a cuBLAS that has the fix. Plans avoid the bug where they can.",
        (RELEASE_NOTES,),
    ),
)
