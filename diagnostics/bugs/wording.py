"""A known bug, as a finding."""

from gemm_core.backends.cublas.bug_table import Bug
from gemm_core.diagnostics.bugs.releases import nearest_fix, newest_covered, release_name
from gemm_core.environment import Environment
from gemm_core.findings import Finding, info

_EFFECTS = {
    "wrong": "give wrong numbers",
    "crash": "crash",
    "hang": "hang",
    "error": "fail",
    "slow": "be slow",
    "other": "misbehave",
}


def bug_finding(bug: Bug, env: Environment, *, sure: bool) -> Finding:
    """An error if its version, GPU and every condition are `sure` to hold, and else a note."""
    library = " ".join(filter(None, ("cuBLASLt" if bug.lt else "cuBLAS", env.cublas)))
    effects = " or ".join(_EFFECTS[effect] for effect in bug.effects)
    doubt = "" if bug.on(env) == "applies" else " (it is not known that this machine has the bug)"
    fixed = nearest_fix([bug], env)
    advice = (f"Use {release_name(fixed)}." if fixed else "", bug.avoid)
    return Finding(
        code="known-bug",
        severity="error" if sure else "info",
        message=f"{bug.id}: {library} may {effects}: {bug.when}{doubt}",
        fix=" Or: ".join(filter(None, advice)) or "No fix is known.",
        remedy=bug.remedy,
        bug=bug.id,
        source=bug.source,
    )


def newer_than_database(env: Environment) -> Finding:
    return info(
        "known-bug",
        f"cuBLAS {env.cublas} is newer than the database, which has not read its release notes "
        f"(it ends at {newest_covered()})",
        "It may have bugs that are not listed: read its release notes.",
    )
