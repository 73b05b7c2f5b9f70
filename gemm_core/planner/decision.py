"""From a request to a decision: the best candidate, and what becomes of each finding."""

from typing import NamedTuple

from gemm_core.backend import BaseBackend
from gemm_core.findings import Finding, Unchecked, error
from gemm_core.planner.candidates import (
    Family,
    Request,
    fits,
    subject,
)
from gemm_core.planner.choice import best_candidate
from gemm_core.planner.recipe import Effort, Schedule
from gemm_core.planner.rules import run_rules
from gemm_core.spec import GemmSpec

# No choice of backend avoids these.
_ON_EVERY_BACKEND = ("no-gpu", "sum-overflow")


class Choice(NamedTuple):
    """What tuning may decide: a backend, its configuration, and the passes made for speed."""

    backend: str | None = None
    config: str | None = None
    effort: Effort = "auto"


class Decision(NamedTuple):
    """`schedule` is None if the GEMM is refused, and `refusals` then says why."""

    request: Request
    choice: Choice
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]
    refusals: tuple[Finding, ...]
    schedule: Schedule | None
    # The backend of each of the schedule's specs, and the name of the first.
    backends: dict[GemmSpec, BaseBackend]
    backend: str
    remedies: tuple[str, ...]


def was_asked_for(finding: Finding, spec: GemmSpec) -> bool:
    """Whether it only repeats the caller's choice: of less precision, or of cuBLAS over ours."""
    chosen = {"fp16": "fp16-accumulation", "tf32": "reduced-precision"}.get(spec.compute)
    return finding.code in (chosen, "slow-shape")


def decide(request: Request, choice: Choice = Choice()) -> Decision:  # noqa: B008
    spec, env, options = request[:3]
    found, unchecked = run_rules(spec, env)
    candidate = best_candidate(request, choice.backend, choice.effort, found)
    family, schedule, backends, remedies, cures, left, _ = candidate
    name = candidate.backend.name if all(backends) else ""

    binding = family.check(spec)
    findings = [
        _with_remedy(each, each in binding, cures, name) if name else each for each in found
    ]
    # The errors that only the schedule's own multiplies have.
    known = {subject(each) for each in binding if each.severity == "error"}
    errors = {subject(each): each for each in left if each.severity == "error"}
    findings += [each for key, each in errors.items() if key not in known]
    findings = [finding for finding in findings if not options.ignores(finding)]
    if options.device_kind == "cuda" and not env.has_gpu:
        message = f"a GPU was asked for, but {env.gpu_problem or 'there is none'}"
        others = [each for each in findings if each.code != "no-gpu"]
        findings = [error("no-gpu", message, 'Use device="cpu".'), *others]

    refusals = [each for each in findings if _refuses(each, request) and subject(each) not in cures]
    specs = schedule.specs or (spec,)
    is_forced = options.backend or request.needs_fixed_order
    if not name and (is_forced or all(each.severity != "error" for each in refusals)):
        explained = {each.code for each in refusals}
        closest = _closest(family, specs[backends.index(None)])
        added = [each for each in closest if each.code not in explained]
        findings += added
        refusals += added
    return Decision(
        request, choice, tuple(findings), tuple(unchecked), tuple(refusals),
        schedule if name and not refusals else None,
        {each: backend for each, backend in zip(specs, backends, strict=True) if backend},
        name, remedies,
    )  # fmt: skip


def _with_remedy(finding: Finding, binding: bool, cures: dict[str, str], backend: str) -> Finding:
    remedy = cures.get(subject(finding)) if binding else None
    if remedy is None and (fits(finding) if binding else finding.code not in _ON_EVERY_BACKEND):
        remedy = backend
    return finding.model_copy(update={"remedy": remedy}) if remedy else finding


def _refuses(finding: Finding, request: Request) -> bool:
    if finding.remedy or finding.severity == "info":
        return False
    strict = request.options.strict and not was_asked_for(finding, request.spec)
    return finding.severity == "error" or strict


def _closest(family: Family, spec: GemmSpec) -> list[Finding]:
    """The objections of the backend that has the fewest, among those for this device."""

    def distance(backend: BaseBackend) -> tuple[bool, int]:
        found = family.objections(backend, spec)
        return any(each.code in ("wrong-device", "no-gpu") for each in found), len(found)

    backend = min(family.backends, key=distance)
    objections = family.objections(backend, spec)
    return [error(each.code, f"{backend.name}: {each.message}", each.fix) for each in objections]
