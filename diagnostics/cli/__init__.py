"""gemm-doctor. Each command has a file of its name; the other files are what they share."""

import io
import sys

import typer

import gemm_core
from gemm_core.diagnostics.cli import (
    audit,
    bugs,
    check,
    env,
    explain,
    fleet,
    rules,
    run,
    selftest,
    tune,
)
from gemm_core.diagnostics.cli.declaring import command
from gemm_core.diagnostics.cli.parameters import with_json

app = typer.Typer(
    name="gemm-doctor", add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)  # fmt: skip
for _function in (
    env.env, explain.explain, audit.audit, check.check, run.run, tune.tune, selftest.selftest,
    fleet.fleet, bugs.bugs, rules.rules,
):  # fmt: skip
    _parser = audit.KeepsCommand if _function is audit.audit else None
    # With no short_help, the list of commands cuts each description off at the end of a line.
    app.command(cls=_parser, short_help=_function.__doc__)(_function)


@app.callback(invoke_without_command=True)
@command(with_json)
def _doctor(
    context: typer.Context,
    as_json: bool,
    version: bool = typer.Option(False, "--version", help="Print the version, and stop."),
) -> None:
    """Checks GEMMs against a GPU, its driver and its cuBLAS. With no command, it runs `env`.

    The exit status is 1 for a finding of severity error, and 2 for bad usage or input.
    """
    if version:
        print(f"gemm-doctor {gemm_core.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        app(["env", *["--json"] * as_json], prog_name="gemm-doctor")
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"json": True}}


def main() -> None:
    # The output quotes its input, which a pipe on Windows or an old locale may have no bytes for.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="gemm-doctor")
