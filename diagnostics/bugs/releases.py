"""Which cuBLAS releases the bug database covers, and which ones fix a bug."""

from collections.abc import Iterable
from functools import cache

from gemm_core.backends.cublas.bug_table import Bug, bugs
from gemm_core.environment import Environment
from gemm_core.tables import table
from gemm_core.toolkits import first_toolkit_without, toolkit_of, toolkits
from gemm_core.versions import Version, dotted, parse_version


@cache
def _covered() -> tuple[Version, ...]:
    return tuple(map(parse_version, table("bugs")["covered"]))


def newest_covered() -> str:
    return dotted(_covered()[-1])


def is_newer_than_database(version: Version) -> bool:
    """A new patch to an old branch counts too."""
    return version > _covered()[-1] or any(
        version[:2] == head[:2] and version > head for head in _covered()
    )


@cache
def _releases() -> list[Version]:
    shipped = {version for toolkit in toolkits().values() for version in toolkit.cublas}
    return sorted(shipped.union(*(bug.fixed for bug in bugs().values())))


def nearest_fix(wanted: Iterable[Bug], env: Environment) -> Version | None:
    """The first release after the machine's that fixes them all, and still runs on its GPU."""
    wanted = list(wanted)
    dropped = first_toolkit_without(env.capability) if env.capability else None
    for version in _releases():
        if dropped and (toolkit_of(version) or ()) >= dropped:
            break
        newer = version > (env.cublas_version or ())
        if wanted and newer and all(bug.is_fixed_in(version) for bug in wanted):
            return version
    return None


def release_name(version: Version) -> str:
    toolkit = toolkit_of(version)
    return f"cuBLAS {dotted(version)}" + (f" (CUDA {dotted(toolkit)})" if toolkit else "")
