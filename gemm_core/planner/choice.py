"""Chooses among the library, the plug-ins and the specialists."""

from gemm_core import registry
from gemm_core.findings import Finding
from gemm_core.planner.candidates import Candidate, Family, Request, cheapest
from gemm_core.planner.cost import least_gain, margin, shortest_for
from gemm_core.planner.grouped import grouped_candidate
from gemm_core.planner.recipe import Effort
from gemm_core.planner.rules import all_rules
from gemm_core.planner.symmetry import Mirrored
from gemm_core.runtime.executable import at_range_top
from gemm_core.spec import has_product
from gemm_core.spec.dtypes import HALVES


def best_candidate(
    request: Request, tuned: str | None, effort: Effort, findings: list[Finding]
) -> Candidate:
    """`tuned` names a backend to take if it can run. `findings` are those of all the rules."""
    spec, options = request.spec, request.options
    if spec.grouped:
        return grouped_candidate(request)
    if request.needs_fixed_order:
        return _batch_invariant(request, effort)
    is_open = (tuned, effort) == (None, "auto") and _has_rivals(request, findings)
    winner = (is_open and _as_at_range_top(request)) or _contest(request, tuned, effort, findings)
    # In 16 bits a step that mirrors would slow the call, so only the triangle backend does it.
    if request.symmetry and request.can_mirror and winner.is_viable and spec.dtype not in HALVES:
        by_default = options.remedies and not options.backend
        if by_default or winner.backend.needs_symmetry:
            mirrored = Mirrored(winner.schedule, spec, request.views, request.symmetry)
            return winner._replace(schedule=mirrored)
    return winner


def _batch_invariant(request: Request, effort: Effort) -> Candidate:
    """Only the types and the GPU choose the backend, so that every batch meets the same one."""
    spec, env, options = request[:3]
    able = (each for each in registry.backends() if each.is_batch_invariant(spec, env))
    if options.backend:
        backend = registry.backend_named(options.backend)
    else:
        backend = next(able, None) or registry.library_for(env)
    named = request._replace(options=options._replace(backend=backend.name), symmetry=None)
    return Family(named, backend, [backend]).best(effort)


def _has_rivals(request: Request, findings: list[Finding]) -> bool:
    """Whether estimates may decide between built-in candidates."""
    spec, env, options = request[:3]
    if not (options.remedies and env.has_gpu and has_product(spec)):
        return False
    if spec.compute == "fp32_split" or any(finding.code == "misaligned" for finding in findings):
        return True
    return not options.backend and any(request.specialists())


def _as_at_range_top(request: Request) -> Candidate | None:
    """What wins at the top of a range of m runs all of it. So one executable can serve a range."""
    top = at_range_top(request.spec)
    has_own_rows = request.symmetry or any(view.buffer != "b" for view in request.views)
    if top.m == request.spec.m or has_own_rows or registry.has_plug_ins():
        return None
    model = _contest(request._replace(spec=top), None, "auto", None)
    if not model.is_viable:
        return None
    same = Family(request, model.family.lead, model.family.backends).candidate(model.effort)
    return same if same.is_viable and same.remedies == model.remedies else None


def _contest(
    request: Request, tuned: str | None, effort: Effort, findings: list[Finding] | None
) -> Candidate:
    spec, env, options = request[:3]
    named = options.backend is not None
    backends = (registry.backend_named(options.backend or ""),) if named else registry.backends()
    library = Family(request, registry.library_for(env), [])
    if findings is not None and library.rules == all_rules():
        library.checked[spec] = findings
    families = [library]
    specialists: list[Family] = []
    for backend in sorted(backends, key=lambda backend: backend.name != tuned):
        if backend.is_specialist:
            (families if named else specialists).append(Family(request, backend, [backend]))
        elif backend.library or backend.estimate(spec, env) is None:
            library.backends.append(backend)
        else:
            families.append(Family(request, backend, [backend]))
    candidates = [family.best(effort) for family in families if family.backends]
    viable = [each for each in candidates if each.is_viable]
    first, *others = (
        [each for each in viable if each.backend.name == tuned] or viable or candidates[:1]
    )
    default, gain = first if first.family is library else None, margin("backend", env)
    if not (viable and has_product(spec)):
        return first
    if others and default and not default.backend.library:  # A plug-in that gives no estimate.
        return max(default, cheapest(others, None, gain), key=lambda each: each.backend.priority)
    winner = cheapest([first, *others], default, gain)
    if options.remedies and winner.backend.library:
        return _against_specialists(winner, specialists, tuned, effort)
    return winner


def _against_specialists(
    default: Candidate, specialists: list[Family], tuned: str | None, effort: Effort
) -> Candidate:
    """They must beat the best way to call the library, which therefore decides what is refused."""
    request = default.family.request
    takers = set(request.specialists())
    able = [each for each in specialists if each.lead in takers]
    if tuned_ones := [each for each in able if each.lead.name == tuned]:
        rival = tuned_ones[0].best(effort)
        return rival if rival.is_viable else default
    # Tuning has timed all but those that need symmetry.
    if default.backend.name == tuned or effort in ("pad", "peel"):
        able = [each for each in able if each.lead.needs_symmetry]
    able = [each for each in able if default.seconds >= shortest_for(each.lead.name)]
    best = default
    # They come by priority, so one that was made for this very shape is met first.
    for rival in (each.best(effort) for each in able):
        gain = margin("specialist" if best is default else "takeover", request.env)
        best = cheapest([best, rival], best, gain, least_gain()) if rival.is_viable else best
    return best
