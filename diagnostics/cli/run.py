"""gemm-doctor run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gemm_core import registry
from gemm_core.calls.dispatch import decision_for
from gemm_core.diagnostics.cli.output import (
    grid,
    plan_name,
    print_json,
    report_json,
    show,
    show_report,
    text,
)
from gemm_core.diagnostics.cli.parameters import (
    Policy,
    Specs,
    command,
    with_json,
    with_machine,
    with_options,
    with_policy,
    with_required_gpus,
    with_specs,
)
from gemm_core.diagnostics.cli.requests import requests_of, too_few_gpus
from gemm_core.diagnostics.cli.timings import HEADER, outcome_cells, outcome_json
from gemm_core.environment import Environment
from gemm_core.errors import CublasError, OperandError
from gemm_core.options import Options
from gemm_core.planner import Decision, decide
from gemm_core.spec import GemmSpec
from gemm_core.tuning.trial import Outcome, Trial
from gemm_core.verdicts import report_of


class Run(NamedTuple):
    name: str  # "plan", or a backend's
    decision: Decision
    outcome: Outcome | CublasError

    @property
    def verified(self) -> bool:
        return isinstance(self.outcome, Outcome) and self.outcome.verified


@command(with_specs, with_machine, with_options, with_policy, with_required_gpus, with_json)
def run(
    specs: Specs,
    described: Environment | None,
    options: Options,
    policy: Policy,
    required_gpus: int,
    as_json: bool,
) -> None:
    """Run GEMMs here on random data: verify and time our plan, and each backend called directly."""
    if described:
        raise OperandError("run uses this machine: to ask about another, use check")
    missing = tuple(policy.kept(too_few_gpus(required_gpus, None)))
    requests = requests_of(specs, None, options, policy)
    env, findings, entries, failed = requests[0].env, [*missing], [], False
    if not as_json:
        show(text(f"On {env}"))
    for request, (_, count) in zip(requests, specs, strict=True):
        decision = decision_for(request)
        report = report_of(decision)
        report = report.model_copy(update={"findings": missing + report.findings})
        if not as_json:
            show_report(report, count, backends=False)
        runs = list(_runs(decision))
        findings += report.findings
        failed |= not (runs and all(each.verified for each in runs))
        entries.append(
            {**report_json(report, count), "runs": [_json(request.spec, each) for each in runs]}
        )
        if runs and not as_json:
            show("", grid((_row(request.spec, each) for each in runs), ("Run", *HEADER)))
    if as_json:
        print_json(environment=env.model_dump(mode="json"), reports=entries)
    policy.exit(findings, failed)


def _runs(planned: Decision) -> Iterator[Run]:
    """A direct call that the checks refuse is left out: it might take the GPU down with it."""
    if planned.schedule is None:
        return
    request = planned.request
    decisions = {"plan": planned}
    for name in [request.options.backend or each.name for each in registry.backends()]:
        direct = request.options._replace(backend=name, remedies=False, ignore=frozenset())
        decisions[name] = decide(request._replace(options=direct))
    trial = Trial(request.spec, request.env)
    for name, decision in decisions.items():
        if decision.schedule:
            try:
                yield Run(name, decision, trial.run(decision))
            except CublasError as problem:
                yield Run(name, decision, problem)


def _json(spec: GemmSpec, each: Run) -> dict[str, Any]:
    how = {"name": each.name, "backend": each.decision.backend, "remedies": each.decision.remedies}
    if isinstance(each.outcome, CublasError):
        return {**how, "verified": False, "failure": str(each.outcome)}
    return {**how, **outcome_json(spec, each.outcome)}


def _row(spec: GemmSpec, each: Run) -> tuple[object, ...]:
    ours = f"plan ({plan_name(each.decision.backend, each.decision.remedies)})"
    label = text(ours, "bold") if each.name == "plan" else each.name
    if isinstance(each.outcome, CublasError):
        return label, "", "", "", text(each.outcome.status, "bold red")
    return label, *outcome_cells(spec, each.outcome)
