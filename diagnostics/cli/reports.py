"""Prints findings, and the report on one GEMM."""

from collections.abc import Iterable, Sequence
from typing import Any

from gemm_core.diagnostics.cli.output import grid, show, text
from gemm_core.diagnostics.phrases import plan_name
from gemm_core.findings import Finding, Report, Unchecked

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        show(text(finding.severity, _STYLES[finding.severity]) + text(f" {finding.code}", "bold"))
        rows = [("fix", finding.fix), ("remedy", finding.remedy), ("source", finding.source)]
        show(text(finding.message), indent=2)
        if filled := [(text(label, "dim"), value) for label, value in rows if value]:
            show(grid(filled), indent=2)
    if not findings:
        show(text("No findings.", "green"))


def show_unchecked(unchecked: Iterable[Unchecked]) -> None:
    needs: dict[str, list[str]] = {}
    for item in unchecked:
        needs.setdefault(item.needs, []).append(item.code)
    for need, codes in needs.items():
        show(text(f"Not checked, for want of {need}: {', '.join(dict.fromkeys(codes))}", "dim"))


def report_json(report: Report, count: int) -> dict[str, Any]:
    return {"count": count, **report.model_dump(mode="json", exclude={"environment"})}


def show_report(report: Report, count: int, *, backends: bool) -> None:
    show("", text(report.spec, "bold") + text(f"  ({count} calls)" if count != 1 else ""))
    show_findings(report.findings)
    if backends:
        chosen = report.plan and report.plan.backend
        rows = [
            (
                text(verdict.name, "bold" if verdict.name == chosen else ""),
                text("; ".join(each.message for each in verdict.objections), "dim")
                or text("able", "green"),
            )
            for verdict in report.backends
        ]
        show("", grid(rows, ("Backend", "Called directly")), "")
    show_unchecked(report.unchecked)
    plan = (
        text(plan_name(report.plan.backend, report.plan.remedies))
        if report.plan
        else text("none", "red")
    )
    show(text("Plan: ", "bold") + plan)
