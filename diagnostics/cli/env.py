"""gemm-doctor env."""

import getpass
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import gemm_core
from gemm_core import registry
from gemm_core.backend import BaseBackend
from gemm_core.backends.cublas.rules.machine import check_environment
from gemm_core.backends.cuda.nvrtc import find_nvrtc
from gemm_core.diagnostics.cli.options import AsJson, Context, RequiredGpus, option, too_few_gpus
from gemm_core.diagnostics.cli.output import grid, print_json, show, show_findings, text
from gemm_core.diagnostics.installs.survey import Copy, Survey, setting_findings, survey
from gemm_core.diagnostics.terms import printable
from gemm_core.environment import Environment
from gemm_core.errors import OperandError
from gemm_core.findings import Finding, Unchecked
from gemm_core.machine.versions import dotted, parse_version
from gemm_core.runtime import native
from gemm_core.spec import GemmSpec

_SAMPLE = GemmSpec(m=64, n=64, k=64, dtype="float32", trans_b="T")


def _obstacles(backend: BaseBackend, machine: Environment) -> list[Finding]:
    """That the sample is not among a specialist's shapes says nothing about the machine."""
    found = backend.objections(_SAMPLE, machine)
    return [each for each in found if each.severity == "error" or not backend.is_specialist]


_Rows = list[tuple[str, str]]
_HOMES = re.compile(r"(/home/|/Users/|/users/|:\\Users\\)[^/\\\s]+")


def env(
    context: Context,
    python: Annotated[
        str | None, option("--python", "Look at this Python's environment.", "PATH")
    ] = None,
    modules: Annotated[
        list[str] | None, option("--import", "Show the cuBLAS that this loads.", "MODULE")
    ] = None,
    markdown: Annotated[
        bool, option("--markdown", "For a bug report: no user or host names.")
    ] = False,
    required_gpus: RequiredGpus = 0,
    as_json: AsJson = False,
) -> None:
    """Show the GPUs, the driver, each cuBLAS and the backends, and what is wrong among them."""
    described, policy = context.described, context.policy
    if described and (python or modules):
        raise OperandError("--python and --import look at this machine, and not a described one")
    if markdown and as_json:
        raise OperandError("give --markdown or --json, not both")
    found = Survey([described], [], []) if described else survey(python, modules or ())
    main, devices = found.environments[0], [each for each in found.environments if each.has_gpu]
    results = dict.fromkeys(
        result
        for each in found.environments
        for result in (*check_environment(each), *setting_findings(each))
    )
    # The survey knows a crash for what it is, where the rules see only that something is missing.
    crashes = tuple(each.message for each in found.findings)
    findings = policy.kept(
        too_few_gpus(required_gpus, len(devices))
        + [e for e in results if isinstance(e, Finding) and not e.message.endswith(crashes)]
        + found.findings
    )
    backends = [
        {"name": each.name, "objections": _obstacles(each, main)} for each in registry.backends()
    ]
    # These two are about this gemm-core, whatever machine is described.
    nvrtc = _nvrtc_version(Environment() if described else main)
    if as_json:
        print_json(
            environment=main,
            devices=devices,
            libraries=found.copies,
            findings=findings,
            unchecked=[each for each in results if isinstance(each, Unchecked)],
            backends=backends,
            native=native.extension is not None,
            native_problem=native.problem,
            nvrtc=nvrtc,
        )
    else:
        rows = _rows(main, devices, found.copies, absent="unknown" if described else "none")
        able = [str(each["name"]) for each in backends if not each["objections"]]
        rows.append(("Backends", ", ".join(able) or "none"))
        if not described:
            rows.append(("NVRTC", nvrtc or "none, so no kernel of ours can run"))
            rows.append(("Runtime", f"Python, as {native.problem}" if native.problem else "C"))
        if markdown:
            print(_markdown(rows, findings))
        else:
            show(grid((text(label, "bold"), value) for label, value in rows), "")
            show_findings(findings)
    policy.exit(findings)


def _nvrtc_version(env: Environment) -> str | None:
    major, minor = env.capability or (9, 0)
    nvrtc = find_nvrtc(
        parse_version(env.driver_cuda) if env.driver_cuda else None, 10 * major + minor
    )
    return dotted(nvrtc.version) if nvrtc else None


def _rows(main: Environment, devices: list[Environment], copies: list[Copy], absent: str) -> _Rows:
    rows = [
        (
            f"GPU {each.device or 0}",
            f"{each.gpu or 'unknown'}, compute capability {each.cc or 'unknown'}",
        )
        for each in devices
    ] or [("GPU", "none")]
    runs = f" (runs CUDA up to {main.driver_cuda})" if main.driver_cuda else ""
    rows.append(("Driver", f"{main.driver or ('unknown' if runs else absent)}{runs}"))
    library = f"{main.cublas} (CUDA {main.cuda or 'unknown'})"
    rows.append(("cuBLAS", library if main.cublas else absent))
    rows += [("", path) for path in (main.cublas_path, main.cublas_lt_path) if path]
    for copy in copies:
        state = ", loads" if copy.loads else ""
        rows.append(("Copy", f"{copy.version or 'broken'} ({copy.origin}{state}) {copy.path}"))
    return rows + [("Variable", f"{name}={value}") for name, value in main.variables]


def _markdown(rows: _Rows, findings: list[Finding]) -> str:
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    rows = [("System", f"{system}, gemm-core {gemm_core.__version__}"), *rows]
    lines = [f"{label:<10}{_anonymous(value)}" for label, value in rows]
    lines += ["", *([_anonymous(str(each)) for each in findings] or ["No findings."])]
    body = printable("\n".join(lines))
    # Inside a fence that nothing in it can close, paths and messages stay text.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"


def _anonymous(text: str) -> str:
    """Without the names of people and machines, for a public bug report."""
    host = platform.node()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    with suppress(RuntimeError):
        if len(home := str(Path.home())) > 1:
            text = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text)
    text = _HOMES.sub(r"\1USER", text)
    for name, placeholder in names.items():
        if name:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", placeholder, text)
    return text
