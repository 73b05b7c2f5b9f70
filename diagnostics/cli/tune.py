"""gemm-doctor tune."""

from typing import Any

from gemm_core.diagnostics.cli.output import (
    complain,
    grid,
    plan_name,
    print_json,
    show,
    show_findings,
    text,
)
from gemm_core.diagnostics.cli.parameters import (
    Policy,
    Specs,
    command,
    with_json,
    with_options,
    with_specs,
)
from gemm_core.diagnostics.cli.requests import requests_of
from gemm_core.diagnostics.cli.timings import HEADER, outcome_cells, outcome_json
from gemm_core.errors import GemmError
from gemm_core.options import Options
from gemm_core.planner import decide
from gemm_core.spec import GemmSpec
from gemm_core.tuning import search
from gemm_core.tuning.cache import cache_path


@command(with_specs, with_options, with_json)
def tune(specs: Specs, options: Options, as_json: bool) -> None:
    """Time backends, algorithms and remedies on this GPU, and keep the fastest that is right."""
    policy = Policy(strict=False, ignore=())
    requests = requests_of(specs, None, options, policy)
    env, entries, failed = requests[0].env, [], False
    if not env.has_gpu:
        raise GemmError(f"tuning needs a GPU: {env.gpu_problem or 'the CPU was asked for'}")
    if not as_json:
        show(text(f"On {env}"))
    for request in requests:
        spec, default = request.spec, decide(request)
        tuned = search.tune(request) if default.schedule and default.schedule.specs else None
        failed |= default.schedule is None or bool(tuned and not tuned.saved)
        entries.append(
            {
                "spec": spec.model_dump(mode="json"),
                "refusals": [each.model_dump(mode="json") for each in default.refusals],
                "winner": tuned and _json(spec, tuned.winner),
                "candidates": [_json(spec, each) for each in tuned.candidates] if tuned else [],
                "saved": bool(tuned and tuned.saved),
            }
        )
        if tuned and not tuned.saved:
            complain(f"gemm-doctor: {cache_path(env)} cannot be written: set GEMM_CORE_CACHE_DIR")
        if not as_json:
            show("", text(spec, "bold"))
            if tuned:
                show(
                    grid(
                        (_row(spec, tuned, each) for each in tuned.candidates),
                        ("", "Plan", "Algorithm", *HEADER),
                    )
                )
            else:
                show_findings(default.refusals)
    if as_json:
        print_json(
            environment=env.model_dump(mode="json"), cache=str(cache_path(env)), results=entries
        )
    elif any(entry["saved"] for entry in entries):
        show("", text(f"Kept in {cache_path(env)}"))
    policy.exit((), failed)


def _json(spec: GemmSpec, candidate: search.Candidate) -> dict[str, Any]:
    backend, variant, _ = candidate.choice
    how = {"backend": backend, "algorithm": variant, "remedies": candidate.remedies}
    return {**how, **outcome_json(spec, candidate.outcome)}


def _row(spec: GemmSpec, tuned: search.Tuned, candidate: search.Candidate) -> tuple[object, ...]:
    backend, variant, effort = candidate.choice
    name = plan_name(backend or "", candidate.remedies) + (
        f" ({effort})" if effort in ("pad", "peel") else ""
    )
    mark = text("kept", "bold green") if candidate is tuned.winner else ""
    return mark, name, variant, *outcome_cells(spec, candidate.outcome)
