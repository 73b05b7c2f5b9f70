"""gemm-doctor env."""

from gemm_core import registry
from gemm_core.diagnostics.cli.output import grid, print_json, show, show_findings, text
from gemm_core.diagnostics.cli.parameters import (
    Policy,
    command,
    with_json,
    with_machine,
    with_policy,
    with_required_gpus,
)
from gemm_core.diagnostics.cli.requests import too_few_gpus
from gemm_core.diagnostics.rules.machine import check_environment
from gemm_core.environment import Environment
from gemm_core.findings import Finding, Unchecked
from gemm_core.spec import GemmSpec

_SAMPLE = GemmSpec(m=64, n=64, k=64, dtype="float32")


@command(with_machine, with_policy, with_required_gpus, with_json)
def env(described: Environment | None, policy: Policy, required_gpus: int, as_json: bool) -> None:
    """Show the GPUs, the driver, cuBLAS and the backends, and what is wrong among them."""
    main = described or Environment.current()
    if described:
        devices = [described] if described.has_gpu else []
    else:
        devices = [Environment.current(index) for index in range(registry.gpus().count())]
    results = list(
        dict.fromkeys(result for each in devices or [main] for result in check_environment(each))
    )
    findings = policy.kept(
        too_few_gpus(required_gpus, described)
        + [each for each in results if isinstance(each, Finding)]
    )
    verdicts = {
        each.name: list(each.objections(_SAMPLE, main) or ()) for each in registry.backends()
    }
    if as_json:
        print_json(
            environment=main.model_dump(mode="json"),
            devices=[each.model_dump(mode="json") for each in devices],
            findings=[each.model_dump(mode="json") for each in findings],
            unchecked=[
                each.model_dump(mode="json") for each in results if isinstance(each, Unchecked)
            ],
            backends=[
                {"name": name, "objections": [each.model_dump(mode="json") for each in objections]}
                for name, objections in verdicts.items()
            ],
        )
    else:
        absent = "unknown" if described else "none"
        rows = [
            (
                f"GPU {each.device or 0}",
                f"{each.gpu or 'unknown'}, compute capability {each.cc or 'unknown'}",
            )
            for each in devices
        ] or [("GPU", "none")]
        runs = f" (runs CUDA up to {main.driver_cuda})" if main.driver_cuda else ""
        rows.append(("Driver", f"{main.driver or ('unknown' if runs else absent)}{runs}"))
        rows.append(
            ("cuBLAS", f"{main.cublas} (CUDA {main.cuda or 'unknown'})" if main.cublas else absent)
        )
        rows += [("", path) for path in (main.cublas_path, main.cublas_lt_path) if path]
        rows += [("Variable", f"{name}={value}") for name, value in main.variables]
        rows.append(
            ("Backends", ", ".join(name for name in verdicts if not verdicts[name]) or "none")
        )
        show(grid((text(label, "bold"), value) for label, value in rows), "")
        show_findings(findings)
    policy.exit(findings)
