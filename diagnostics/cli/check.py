"""gemm-doctor check."""

from gemm_core.calls.dispatch import decision_for
from gemm_core.diagnostics.cli.output import print_json, report_json, show, show_report, text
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
from gemm_core.environment import Environment
from gemm_core.options import Options
from gemm_core.verdicts import report_of


@command(with_specs, with_machine, with_options, with_policy, with_required_gpus, with_json)
def check(
    specs: Specs,
    described: Environment | None,
    options: Options,
    policy: Policy,
    required_gpus: int,
    as_json: bool,
) -> None:
    """Check GEMMs against a machine: the findings, each backend's verdict, and the plan."""
    missing = tuple(policy.kept(too_few_gpus(required_gpus, described)))
    reports = [
        report_of(decision_for(request))
        for request in requests_of(specs, described, options, policy)
    ]
    reports = [
        report.model_copy(update={"findings": missing + report.findings}) for report in reports
    ]
    env, counts = reports[0].environment, [count for _, count in specs]
    if as_json:
        print_json(
            environment=env.model_dump(mode="json"), reports=list(map(report_json, reports, counts))
        )
    else:
        show(text(f"On {env}"))
        for report, count in zip(reports, counts, strict=True):
            show_report(report, count, backends=len(reports) == 1)
    policy.exit(finding for report in reports for finding in report.findings)
