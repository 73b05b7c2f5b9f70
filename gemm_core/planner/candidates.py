"""Candidates: backends, with the rewrite passes that their findings call for, and their cost."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, cast

from gemm_core import registry
from gemm_core.backend import BaseBackend
from gemm_core.environment import Environment
from gemm_core.findings import Finding, error
from gemm_core.planner.cost import Change, margin, schedule_seconds
from gemm_core.planner.options import Options
from gemm_core.planner.panels import Direct, Panels
from gemm_core.planner.passes import EPILOGUE_PASSES, PASSES, unfuse, unpack
from gemm_core.planner.peel import Peeled
from gemm_core.planner.recipe import Effort, PassContext, Recipe, Schedule, plain_recipe
from gemm_core.planner.rules import run_rules, undefined_product
from gemm_core.planner.split import split
from gemm_core.planner.symmetry import Symmetry
from gemm_core.runtime.steps import Multiply
from gemm_core.spec import GemmSpec, derive, format_of, has_product
from gemm_core.spec.alignment import misalignments
from gemm_core.spec.regions import Region

# In `Request.failed`, this stands for our copy, epilogue and split kernels.
KERNELS = "our kernels"
_NEEDS_SYMMETRY = "it needs one GPU array as both a and b, a real alpha, and NVRTC"
_INVARIANCE_FIX = (
    "Name no backend and use a GPU, with a floating-point type of 16 bits or more; "
    "or give batch_invariant=False to the call, or to configure."
)
_SEVERITIES = ("info", "warning", "error")


class Request(NamedTuple):
    spec: GemmSpec
    env: Environment
    options: Options
    scratch_limit: int
    # The matrices that BLAS strides cannot express.
    views: tuple[Region, ...] = ()
    # The part of the scratch that the caller needs for itself.
    reserved: int = 0
    # Set if a and b are one matrix and its transpose.
    symmetry: Symmetry | None = None
    # The backends that have failed to prepare it.
    failed: frozenset[str] = frozenset()

    @property
    def can_mirror(self) -> bool:
        return self.symmetry is not None and KERNELS not in self.failed

    @property
    def needs_fixed_order(self) -> bool:
        """Whether its sums must be added alike in every call. Integers are exact in any order."""
        spec = self.spec
        return self.options.batch_invariant and has_product(spec) and spec.out_dtype != "int32"

    def specialists(self) -> Iterator[BaseBackend]:
        """Those that take its spec as it is. An epilogue step costs far less than unpacking b."""
        spec = derive(self.spec, activation=None, ldc=None) if self.spec.int4_group else self.spec
        for backend in registry.backends():
            if backend.is_specialist and not any(self.objections(backend, spec)):
                yield backend

    def objections(self, backend: BaseBackend, spec: GemmSpec) -> Iterator[Finding]:
        """To `spec`, which is its own or that of a part of it."""
        if (needed := format_of(spec)) and needed not in backend.formats:
            yield error("dtype-unsupported", f"it takes no {needed}", "Name no backend.")
            return
        if self.needs_fixed_order and not backend.is_batch_invariant(spec, self.env):
            place = "this GPU" if self.env.has_gpu else "the CPU"
            message = f"it cannot promise batch invariance for {self.spec.dtype} on {place}"
            yield error("bad-argument", message, _INVARIANCE_FIX)
            return
        objects = False
        for objection in backend.objections(spec, self.env):
            # A warning only says that cuBLAS would be faster, which is then no rival.
            if objection.severity == "error" or not self.needs_fixed_order:
                objects = True
                yield objection
        if objects or not (backend.needs_symmetry and has_product(self.spec)):
            return
        is_whole = (spec.m, spec.n, spec.k) == (self.spec.m, self.spec.n, self.spec.k)
        if self.views or not (self.can_mirror and is_whole):
            yield error("bad-argument", _NEEDS_SYMMETRY)


class Candidate(NamedTuple):
    family: "Family"
    schedule: Schedule
    # For each spec of the schedule. None where every backend objects.
    backends: list[BaseBackend | None]
    remedies: tuple[str, ...]
    # The pass that did away with each of the spec's findings, by `subject`.
    cures: dict[str, str]
    # What its multiplies still have.
    findings: list[Finding]
    effort: Effort

    @property
    def backend(self) -> BaseBackend:
        return cast(BaseBackend, self.backends[0])

    @property
    def is_viable(self) -> bool:
        request = self.family.request
        steps = islice(self.schedule.steps(), 512) if KERNELS in request.failed else ()
        errors = [each for each in self.findings if each.severity == "error"]
        return (
            all(self.backends)
            and all(each.remedy or fits(each) or request.options.ignores(each) for each in errors)
            and all(isinstance(step, Multiply) for step in steps)
        )

    @property
    def seconds(self) -> float:
        env = self.family.request.env
        return schedule_seconds(self.schedule, env, partial(self.family.lead.estimate, env=env))


def fits(finding: Finding) -> bool:
    """Whether it is about sizes, which a backend with no objection takes, as the _64 calls do."""
    return finding.code == "int32-overflow" and finding.severity == "error"


def _is_slow(finding: Finding, options: Options) -> bool:
    is_warning = (finding.code, finding.severity) == ("misaligned", "warning")
    return is_warning and not options.ignores(finding)


def subject(finding: Finding) -> str:
    return finding.bug or finding.code


class Family:
    """Backends that are planned for together. Each multiply goes to the first with no objection.

    `lead` has their rules and their estimate. A backend of no library is a family by itself, and
    its objections stand in for rules.
    """

    def __init__(self, request: Request, lead: BaseBackend, backends: list[BaseBackend]) -> None:
        self.request, self.lead, self.backends = request, lead, backends
        self.rules = (*lead.rules, *registry.rules())
        self.checked: dict[GemmSpec, list[Finding]] = {}
        self._objections: dict[tuple[str, GemmSpec], list[Finding]] = {}

    def check(self, spec: GemmSpec) -> list[Finding]:
        if spec not in self.checked:
            self.checked[spec] = run_rules(spec, self.request.env, self.rules)[0]
        return self.checked[spec] + ([] if self.lead.library else self.objections(self.lead, spec))

    def objections(self, backend: BaseBackend, spec: GemmSpec) -> list[Finding]:
        if backend.name in self.request.failed:
            return [error("bad-argument", "it failed to prepare this GEMM")]
        if (key := (backend.name, spec)) not in self._objections:
            named = self.request.options.backend is not None
            found = self.request.objections(backend, spec)
            self._objections[key] = [e for e in found if e.severity == "error" or not named]
        return self._objections[key]

    def _obstacles(self, spec: GemmSpec) -> Iterator[set[str]]:
        for backend in self.backends:
            yield {objection.code for objection in self.objections(backend, spec)}

    def _select(self, spec: GemmSpec) -> BaseBackend | None:
        return next((each for each in self.backends if not self.objections(each, spec)), None)

    def candidate(self, effort: Effort) -> Candidate:
        """Offers the spec to each pass in turn, and checks again whatever a pass makes of it."""
        spec, env, options, limit, views, reserved = self.request[:6]
        schedule: Schedule = Direct(spec, views)
        findings, backend = self.check(spec), self._select(spec)
        if not (has_product(spec) or backend or undefined_product(spec)):
            # With nothing to multiply any backend will do, if the types make sense at all.
            backend = self._select(GemmSpec(m=2, n=2, k=2, dtype="float32", trans_b="T"))
        ordinary = backend and not (findings or views) and spec.k <= self.lead.longest_k
        ordinary = ordinary and not self.lead.misaligned_matrices(spec)
        if (ordinary and spec.compute != "fp32_split") or (
            not has_product(spec) or undefined_product(spec)
        ):
            return Candidate(self, schedule, [backend], (), {}, findings, effort)

        room = max(limit - reserved, limit // 4)
        recipe = plain_recipe(spec, views, room, self.request.needs_fixed_order)
        context = PassContext(
            recipe, (recipe.spec,), findings, env, effort, self.lead, self.check, self._obstacles
        )
        remedies: dict[str, None] = {}
        cures: dict[str, str] = {}
        if views:
            schedule, context = self._adopt(recipe, "copy", context, cures)
        for rewrite in PASSES if env.has_gpu else (unpack, unfuse):
            is_remedy = rewrite not in EPILOGUE_PASSES
            amended = rewrite(context) if options.remedies or not is_remedy else None
            if amended is not None and amended != context.recipe:
                name = rewrite.__name__ if is_remedy or rewrite is unpack else "epilogue"
                schedule, context = self._adopt(amended, name, context, cures)
                # Where a split would not pay, that pass only asks for plain float32.
                if is_remedy and (rewrite is not split or amended.split):
                    remedies[name] = None
        for finding in context.findings:
            if finding.severity == "error":
                cures.pop(subject(finding), None)
        backends = list(map(self._select, schedule.specs))
        return Candidate(self, schedule, backends, tuple(remedies), cures, context.findings, effort)

    def _adopt(
        self, recipe: Recipe, name: str, context: PassContext, cures: dict[str, str]
    ) -> tuple[Schedule, PassContext]:
        schedule: Schedule = Peeled(recipe) if recipe.peel else Panels(recipe)
        # A slow edge costs little, but an error anywhere stands against the whole plan.
        largest, *edges = map(self.check, schedule.specs)
        left = largest + [each for edge in edges for each in edge if each.severity == "error"]
        standing = {(subject(each), each.severity) for each in left}
        for finding in context.findings:
            # Cured means less severe: a refused alignment may have become merely a slow one.
            levels = _SEVERITIES[_SEVERITIES.index(finding.severity) :]
            if standing.isdisjoint((subject(finding), level) for level in levels):
                cures.setdefault(subject(finding), name)
        return schedule, context._replace(recipe=recipe, specs=schedule.specs, findings=left)

    def _efforts(self, plain: Candidate) -> tuple[list[Effort], Change]:
        """Those that may beat the plain candidate, and the margin that they must promise."""
        spec, env, options = self.request[:3]
        if not (options.remedies and env.has_gpu):
            return [], "remedy"
        if copyable := self.lead.misaligned_matrices(spec):
            return ["pad", "copy_one"] if len(copyable) == 2 else ["pad"], "backend"
        splits = spec.compute == "fp32_split" and not self.request.needs_fixed_order
        if not (splits or any(finding.code == "misaligned" for finding in plain.findings)):
            return [], "remedy"
        only_out = {fault.matrix for fault in misalignments(spec)} == {"out"}
        return ["pad", "peel"] if only_out else ["pad"], "split" if splits else "remedy"

    def best(self, effort: Effort) -> Candidate:
        if effort != "auto" and (chosen := self.candidate(effort)).is_viable:
            return chosen
        _, env, options = self.request[:3]
        plain = self.candidate("auto")
        efforts, change = self._efforts(plain)
        others = [each for each in map(self.candidate, efforts) if each.remedies != plain.remedies]
        # Where an axis may not be cut, even the smallest block may be over the limit.
        room = max(self.request.scratch_limit, plain.schedule.scratch_bytes)
        others = [e for e in others if e.schedule.scratch_bytes <= room or not plain.is_viable]
        if viable := [each for each in (plain, *others) if each.is_viable]:
            if options.strict and any(_is_slow(each, options) for each in plain.findings):
                # The plain call would be refused, so a remedy need not gain anything.
                viable = [each for each in viable if each is not plain] or viable
            return cheapest(viable, plain, margin(change, env))
        # A pass for speed may need more than the backend can do.
        direct = self.candidate("direct")
        return direct if direct.is_viable else plain


def cheapest(
    candidates: list[Candidate], default: Candidate | None, gain: float, saving: float = 0
) -> Candidate:
    """Any but `default` must promise this `gain` and `saving` over it. The earlier wins a tie."""
    if len(candidates) == 1:
        return candidates[0]
    costs = [
        each.seconds if each is default else each.seconds * gain + saving for each in candidates
    ]
    return candidates[costs.index(min(costs))]
