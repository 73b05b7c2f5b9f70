"""Prints for people and for programs. Whatever came from outside is printed as text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gemm_core.diagnostics.snapshots import SCHEMA
from gemm_core.findings import Finding, Report

# Control characters, and those that reorder text, could rewrite the terminal.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}


def text(value: object, style: str = "") -> Text:
    return Text(
        _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)), style, overflow="fold"
    )


def show(*parts: RenderableType, indent: int = 0) -> None:
    """Strings must be our own: pass anything else through `text`."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 100)
    with console.capture() as capture:
        for part in parts:
            console.print(Padding(part, (0, 0, 0, indent), expand=False))
    print(re.sub(" +$", "", capture.get(), flags=re.MULTILINE), end="")


def complain(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(text(message))


def print_json(**content: Any) -> None:
    print(json.dumps({"schema": SCHEMA, **content}, indent=2, allow_nan=False))


def grid(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Table:
    table = Table(*header, box=None, show_header=bool(header), pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    return table


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        show(text(finding.severity, _STYLES[finding.severity]) + text(f" {finding.code}", "bold"))
        rows = [("fix", finding.fix), ("remedy", finding.remedy), ("source", finding.source)]
        show(text(finding.message), indent=2)
        if filled := [(text(label, "dim"), value) for label, value in rows if value]:
            show(grid(filled), indent=2)
    if not findings:
        show(text("No findings.", "green"))


def plan_name(backend: str, remedies: Iterable[str]) -> str:
    return " + ".join((backend, *remedies))


def report_json(report: Report, count: int = 1) -> dict[str, Any]:
    return {"count": count, **report.model_dump(mode="json", exclude={"environment"})}


def show_report(report: Report, count: int = 1, backends: bool = True) -> None:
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
    needs: dict[str, list[str]] = {}
    for item in report.unchecked:
        needs.setdefault(item.needs, []).append(item.code)
    for need, codes in needs.items():
        show(text(f"Not checked, for want of {need}: {', '.join(dict.fromkeys(codes))}", "dim"))
    plan = (
        text(plan_name(report.plan.backend, report.plan.remedies))
        if report.plan
        else text("none", "red")
    )
    show(text("Plan: ", "bold") + plan)
