"""What the checks find, and the report that gathers it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from gemm_core.environment import Environment
from gemm_core.spec import GemmSpec


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Finding(_Frozen):
    """What would happen to a direct cuBLAS call. `remedy` names how our plan avoids it.

    An `error` fails, crashes or may be wrong; a `warning` loses accuracy or much speed.
    `bug` is the id of a known bug, and `source` says where it is published.
    """

    code: str
    severity: Literal["error", "warning", "info"]
    message: str
    fix: str = ""
    remedy: str | None = None
    bug: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.severity} [{self.code}] {self.message}. {self.fix}".rstrip()


def error(code: str, message: str, fix: str = "") -> Finding:
    return Finding(code=code, severity="error", message=message, fix=fix)


def warning(code: str, message: str, fix: str = "") -> Finding:
    return Finding(code=code, severity="warning", message=message, fix=fix)


def info(code: str, message: str, fix: str = "") -> Finding:
    return Finding(code=code, severity="info", message=message, fix=fix)


class Unchecked(_Frozen):
    """A check that could not be made, and what it needs to know."""

    code: str
    needs: str


class Verdict(_Frozen):
    """A backend's answer: it supports the spec exactly when it has no objection."""

    name: str
    objections: tuple[Finding, ...]


class PlanSummary(_Frozen):
    """The backend of the largest multiply, and the remedies that the plan applies."""

    backend: str
    remedies: tuple[str, ...]


class Report(_Frozen):
    """The findings for one GEMM on one machine. `plan` is None if the GEMM would be refused.

    `limit_seconds` is the time that the GPU's memory and arithmetic allow. It is None on a CPU.
    """

    spec: GemmSpec
    environment: Environment
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]
    backends: tuple[Verdict, ...]
    plan: PlanSummary | None
    limit_seconds: float | None = None

    def __str__(self) -> str:
        lines = [f"{self.spec} on {self.environment}"]
        if self.plan:
            remedies = ", ".join(self.plan.remedies) or "none"
            lines.append(f"backend: {self.plan.backend}; remedies: {remedies}")
        else:
            lines.append("no plan")
        for finding in self.findings:
            lines.append(
                f"{finding} (remedy: {finding.remedy})" if finding.remedy else f"{finding}"
            )
        lines += [f"not checked: {item.code} needs {item.needs}" for item in self.unchecked]
        for verdict in self.backends:
            if not self.plan or verdict.name != self.plan.backend:
                reasons = "; ".join(objection.message for objection in verdict.objections)
                lines.append(f"not {verdict.name}: {reasons or 'able, but not the first choice'}")
        return "\n".join(lines)
