"""From a spec, a machine and options to a decision. Nothing here touches a device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gemm_core import registry
from gemm_core.environment import Environment
from gemm_core.errors import GemmError
from gemm_core.findings import Finding, Unchecked, error
from gemm_core.options import Options
from gemm_core.products import undefined_product
from gemm_core.protocols import Backend
from gemm_core.remedies.direct import Direct
from gemm_core.remedies.epilogue import dequantize, unfuse
from gemm_core.remedies.panels import Panels
from gemm_core.remedies.peel import Peeled
from gemm_core.remedies.realign import realign
from gemm_core.remedies.recipe import (
    NO_VIEWS,
    Effort,
    Recipe,
    Schedule,
    Situation,
    Views,
    plain_recipe,
)
from gemm_core.remedies.relayout import relayout
from gemm_core.remedies.split import split
from gemm_core.remedies.tile import LONGEST_K, tile
from gemm_core.remedies.widen import widen
from gemm_core.settings import settings
from gemm_core.spec import GemmSpec, has_product

# In order: types, then layout, then sizes. Those with no name finish what the caller asked for,
# and repair nothing, so remedies=False leaves them on.
_AMENDMENTS: tuple[tuple[str | None, Callable[[Situation], Recipe | None]], ...] = (
    (None, dequantize),
    ("split", split),
    ("widen", widen),
    ("relayout", relayout),
    ("realign", realign),
    ("tile", tile),
    (None, unfuse),
)

# What befalls cuBLAS alone, and so not a plan on the CPU.
_CUBLAS_ONLY = (
    "bad-layout", "driver-too-old", "dtype-unsupported", "fp16-accumulation", "int32-overflow",
    "known-bug", "library-mismatch", "misaligned", "reduced-precision",
)  # fmt: skip


class Choice(NamedTuple):
    """What tuning may decide: a backend to try first, its algorithm, and the effort to make."""

    backend: str | None = None
    variant: int = 0
    effort: Effort = "auto"


class Request(NamedTuple):
    spec: GemmSpec
    env: Environment
    options: Options
    views: Views = NO_VIEWS
    # Scratch memory that the caller of the plan needs for itself.
    reserved: int = 0


class Decision(NamedTuple):
    """`schedule` is None if the GEMM is refused, and `refusals` then says why."""

    request: Request
    choice: Choice
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]
    refusals: tuple[Finding, ...]
    schedule: Schedule | None
    # The backend of each multiply, in the schedule's order, and the name of the first.
    backends: tuple[Backend, ...]
    backend: str
    remedies: tuple[str, ...]


def run_rules(spec: GemmSpec, env: Environment) -> tuple[list[Finding], list[Unchecked]]:
    findings, unchecked = [], []
    for rule in registry.rules():
        for result in rule(spec, env) or ():
            if isinstance(result, Finding):
                findings.append(result)
            elif isinstance(result, Unchecked):
                unchecked.append(result)
            else:
                raise GemmError(f"the rule {rule!r} gave {result!r}, which is not a Finding")
    return findings, unchecked


def was_asked_for(finding: Finding, spec: GemmSpec) -> bool:
    """Whether the finding only repeats the caller's own choice of a lower precision."""
    chosen = {"fp16": "fp16-accumulation", "tf32": "reduced-precision"}.get(spec.compute)
    return finding.code == chosen


def decide(request: Request, choice: Choice = Choice()) -> Decision:  # noqa: B008
    decision = _Planner(request, choice).decide()
    if decision.schedule is None and decision.remedies and choice.effort != "direct":
        # A remedy for speed may need more than the chosen backend can do.
        plain = _Planner(request, choice._replace(effort="direct")).decide()
        return plain if plain.schedule else decision
    return decision


class _Planner:
    def __init__(self, request: Request, choice: Choice) -> None:
        self.request, self.choice = request, choice
        self.spec, self.env, self.options = request[:3]
        if self.options.backend is not None:
            self.backends: tuple[Backend, ...] = (registry.backend_named(self.options.backend),)
        elif choice.backend is not None:
            self.backends = tuple(
                sorted(registry.backends(), key=lambda b: b.name != choice.backend)
            )
        else:
            self.backends = registry.backends()

    def check(self, spec: GemmSpec) -> list[Finding]:
        return run_rules(spec, self.env)[0]

    def objections(self, backend: Backend, spec: GemmSpec) -> list[Finding]:
        found = list(backend.objections(spec, self.env) or ())
        if self.options.backend is not None:
            return [objection for objection in found if objection.severity == "error"]
        return found

    def obstacles(self, spec: GemmSpec) -> Iterator[set[str]]:
        for backend in self.backends:
            yield {objection.code for objection in self.objections(backend, spec)}

    def select(self, spec: GemmSpec) -> Backend | None:
        return next((each for each in self.backends if not self.objections(each, spec)), None)

    def decide(self) -> Decision:
        spec, env = self.spec, self.env
        findings, unchecked = run_rules(spec, env)
        schedule: Schedule = Direct(spec, self.request.views[2])
        cures: dict[str, str] = {}
        remedies: list[str] = []
        chosen = [self.select(spec)]
        ordinary = (
            not findings and chosen[0] and self.request.views == NO_VIEWS and spec.k <= LONGEST_K
        )
        if not has_product(spec):
            chosen = [chosen[0] or self.select(_as_single_product(spec))]
        elif not ordinary and undefined_product(spec) is None:
            schedule = self.amend(schedule, findings, cures, remedies)
            if not isinstance(schedule, Direct):
                chosen = [self.select(each) for each in schedule.specs]
                findings = self.with_new_errors(findings, schedule, cures)

        backends = tuple(backend for backend in chosen if backend)
        runnable = len(backends) == len(chosen)
        name = backends[0].name if runnable else ""
        findings = [
            self.with_remedy(finding, cures, name) if runnable else finding
            for finding in findings
            if not self.options.ignores(finding)
        ]
        refusals = [finding for finding in findings if self.refuses(finding)]
        if self.options.device_kind == "cuda" and not env.has_gpu:
            missing = error(
                "no-gpu",
                f"a GPU was asked for, but {env.gpu_problem or 'there is none'}",
                'Use device="cpu".',
            )
            findings = [missing, *(each for each in findings if each.code != "no-gpu")]
            refusals.append(missing)
        if not runnable:
            stuck = (schedule.specs or (spec,))[chosen.index(None)]
            reasons = [each for each in refusals if _key(each) not in cures]
            explained = {each.code for each in reasons}
            if self.options.backend or not any(each.severity == "error" for each in reasons):
                added = [each for each in self.closest(stuck) if each.code not in explained]
                findings += added
                reasons += added
            refusals = reasons
        return Decision(
            self.request,
            self.choice,
            tuple(findings),
            tuple(unchecked),
            tuple(refusals),
            None if refusals else schedule,
            backends,
            name,
            tuple(remedies),
        )

    def amend(
        self, schedule: Schedule, findings: list[Finding], cures: dict[str, str], applied: list[str]
    ) -> Schedule:
        """Offer each remedy in turn, and run the rules again on what it makes."""
        request = self.request
        recipe = plain_recipe(self.spec, request.views, settings.scratch_limit - request.reserved)
        multiply = recipe.spec
        if request.views != NO_VIEWS:
            schedule = Panels(recipe)
            multiply, before = schedule.specs[0], findings
            findings = self.check(multiply)
            _note_cures(before, findings, "copy", cures)
        for name, amendment in _AMENDMENTS:
            # NumPy has none of cuBLAS's troubles.
            if (name and not self.options.remedies) or (
                amendment is not unfuse and not self.env.has_gpu
            ):
                continue
            amended = amendment(
                Situation(
                    recipe,
                    multiply,
                    findings,
                    self.env,
                    self.choice.effort,
                    self.check,
                    self.obstacles,
                )
            )
            if amended is None or amended == recipe:
                continue
            recipe = amended
            schedule = Peeled(recipe) if recipe.peel else Panels(recipe)
            multiply, before = schedule.specs[0], findings
            findings = self.check(multiply)
            _note_cures(before, findings, name or "epilogue", cures)
            if name:
                applied.append(name)
        return schedule

    def with_new_errors(
        self, findings: list[Finding], schedule: Schedule, cures: dict[str, str]
    ) -> list[Finding]:
        """An error in any multiply, an edge's too, stands against the whole plan."""
        known = {_key(finding) for finding in findings if finding.severity == "error"}
        added = []
        for spec in schedule.specs:
            for finding in self.check(spec):
                if finding.severity == "error":
                    cures.pop(_key(finding), None)
                    if _key(finding) not in known:
                        known.add(_key(finding))
                        added.append(finding)
        return findings + added

    def with_remedy(self, finding: Finding, cures: dict[str, str], backend: str) -> Finding:
        remedy = cures.get(_key(finding))
        # A backend with no objection takes such sizes, as the _64 calls do.
        fits = finding.code == "int32-overflow" and finding.severity == "error"
        if remedy is None and (fits or (not self.env.has_gpu and finding.code in _CUBLAS_ONLY)):
            remedy = backend
        return finding.model_copy(update={"remedy": remedy}) if remedy else finding

    def refuses(self, finding: Finding) -> bool:
        if finding.remedy or finding.severity == "info":
            return False
        strict = self.options.strict and not was_asked_for(finding, self.spec)
        return finding.severity == "error" or strict

    def closest(self, spec: GemmSpec) -> list[Finding]:
        """The objections of the backend that has the fewest, among those for this device."""
        verdicts = [(backend.name, self.objections(backend, spec)) for backend in self.backends]
        name, objections = min(
            verdicts,
            key=lambda verdict: (
                any(each.code in ("wrong-device", "no-gpu") for each in verdict[1]),
                len(verdict[1]),
            ),
        )
        return [error(each.code, f"{name}: {each.message}", each.fix) for each in objections]


def _key(finding: Finding) -> str:
    return finding.bug or finding.code


def _note_cures(
    before: list[Finding], after: list[Finding], remedy: str, cures: dict[str, str]
) -> None:
    left = {(_key(finding), finding.severity) for finding in after}
    for finding in before:
        key = _key(finding)
        if not left & {(key, finding.severity), (key, "error"), (key, "warning")}:
            cures.setdefault(key, remedy)


def _as_single_product(spec: GemmSpec) -> GemmSpec:
    """With nothing to multiply any backend will do, if the types make sense at all."""
    if undefined_product(spec):
        return spec
    return GemmSpec(m=1, n=1, k=1, dtype="float32")
