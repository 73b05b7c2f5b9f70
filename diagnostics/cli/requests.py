"""From a command's options to the planner's requests."""

from gemm_core import registry
from gemm_core.calls.dispatch import request_for
from gemm_core.diagnostics.cli.parameters import Policy, Specs
from gemm_core.environment import Environment
from gemm_core.findings import Finding, error
from gemm_core.options import Options, parse_options
from gemm_core.planner import Request


def requests_of(
    specs: Specs, described: Environment | None, options: Options, policy: Policy
) -> list[Request]:
    ignore = parse_options(None, None, True, False, policy.ignore, False).ignore
    return [request_for(spec, described, options._replace(ignore=ignore)) for spec, _ in specs]


def too_few_gpus(required: int, described: Environment | None) -> list[Finding]:
    if not required:
        return []
    return fewer_gpus(required, int(described.has_gpu) if described else registry.gpus().count())


def fewer_gpus(required: int, count: int) -> list[Finding]:
    if count >= required:
        return []
    return [
        error(
            "no-gpu",
            f"{required} GPUs are required, and {count} can be used",
            "See `gemm-doctor env`.",
        )
    ]
