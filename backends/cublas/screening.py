"""Tells which cuBLASLt algorithms a known bug condemns, before one is launched."""

from collections.abc import Callable, Iterator
from ctypes import Structure, byref, c_int32, c_size_t, c_uint16, c_uint32, sizeof
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from gemm_core.backends.cublas.bug_table import Bug, bugs, passes
from gemm_core.backends.cublas.library import Library
from gemm_core.environment import Environment
from gemm_core.errors import CublasError
from gemm_core.spec import GemmSpec

# Attributes and values, from cublasLt.h.
_ROUTINE = "cublasLtMatmulAlgoConfigGetAttribute"
_ID, _SPLITS, _STAGES, _CLUSTER = 0, 2, 6, 8
# The k of one stage, for the settings from 8xAUTO on, which are those of algorithm 66.
_STAGE_SIZES = {32: 8, 33: 16, 34: 32, 35: 64, 36: 128, 37: 256, 38: 768}
# 1x1x1, 2x1x1, 1x2x1, 3x1x1 and 1x3x1. All other shapes have 4 blocks or more, and AUTO may.
_SMALL_CLUSTERS = {2: 1, 3: 2, 5: 2, 17: 3, 32: 3}
_MOST_CANDIDATES = 64
_Result = TypeVar("_Result", bound=Structure)


class Kernel(NamedTuple):
    """What the known bugs ask of an algorithm."""

    id: int
    splits: int = 1
    stage: int = 0  # its k; 0 if not known
    cluster: int = 1  # blocks


@lru_cache(maxsize=64)
def kernel_bugs(env: Environment) -> tuple[Bug, ...]:
    """The bugs of this machine that depend on the algorithm."""
    return tuple(
        bug for bug in bugs().values() if bug.kernel and bug.on(env) and bug.is_enabled_by(env)
    )


def bugs_of(kernel: Kernel, spec: GemmSpec, env: Environment) -> Iterator[Bug]:
    share, remainder = divmod(spec.k, max(kernel.splits, 1))
    facts = {
        "dtype": spec.dtype,
        "id": kernel.id,
        "cluster": kernel.cluster,
        "loses_remainder": bool(remainder and kernel.stage and share % kernel.stage == 0),
    }
    for bug in kernel_bugs(env):
        if all(passes(facts[name], test) for name, test in (bug.kernel or {}).items()):
            yield bug


def read_kernel(library: Library, algorithm: Structure) -> Kernel:
    """`algorithm` is a heuristic result, or anything else that starts with the algorithm."""
    written = byref(c_size_t())

    def read(attribute: int, value: Any) -> int:
        library.call(_ROUTINE, byref(algorithm), attribute, byref(value), sizeof(value), written)
        return int(value.value)

    return Kernel(
        read(_ID, c_int32()),
        read(_SPLITS, c_int32()),
        _STAGE_SIZES.get(read(_STAGES, c_uint32()), 0),
        _SMALL_CLUSTERS.get(read(_CLUSTER, c_uint16()), 4),
    )


def condemned(
    library: Library, algorithm: Structure, spec: GemmSpec, env: Environment
) -> str | None:
    """The id of a bug that this heuristic result would meet, if there is one."""
    if not kernel_bugs(env):
        return None
    return next((bug.id for bug in bugs_of(read_kernel(library, algorithm), spec, env)), None)


def screened(
    heuristic: Callable[[int], list[_Result]],
    most: int,
    library: Library,
    spec: GemmSpec,
    env: Environment,
) -> list[_Result]:
    """Up to `most` results that no bug condemns. `heuristic` takes the number to ask for."""
    best = heuristic(most)
    bug = next(filter(None, (condemned(library, each, spec, env) for each in best)), None)
    if bug is None:
        return best
    safe = [each for each in heuristic(_MOST_CANDIDATES) if not condemned(library, each, spec, env)]
    if not safe:
        raise CublasError(
            f"every cuBLASLt algorithm for {spec} has the known bug {bug}. {bugs()[bug].avoid}",
            "CUBLAS_STATUS_NOT_SUPPORTED",
            "cublasLtMatmulAlgoGetHeuristic",
            spec,
        )
    return safe[:most]
