"""The groups of options that commands share."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from gemm_core.diagnostics.cli.output import complain
from gemm_core.diagnostics.snapshots import read_snapshot
from gemm_core.diagnostics.spec_files import make_spec, read_specs
from gemm_core.environment import Environment
from gemm_core.errors import GemmError, OperandError
from gemm_core.findings import Finding
from gemm_core.options import Options, parse_options
from gemm_core.spec import GemmSpec

FOUND, BAD_INPUT = 1, 2
Specs = list[tuple[GemmSpec, int]]


class Group(NamedTuple):
    """Options that reach a command as one argument, `name`, which `build` makes of them."""

    name: str
    options: dict[str, tuple[Any, Any]]  # each one's annotation and default
    build: Callable[..., Any]


def command(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these groups, and turn our errors into a message and an exit status."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def run(**values: Any) -> None:
            try:
                parts = [{name: values.pop(name) for name in group.options} for group in groups]
                built = {
                    group.name: group.build(**part)
                    for group, part in zip(groups, parts, strict=True)
                }
                function(**values, **built)
            except GemmError as problem:
                complain(f"gemm-doctor: {problem}")
                raise typer.Exit(
                    BAD_INPUT if isinstance(problem, OperandError) else FOUND
                ) from None

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = inspect.signature(function).parameters
        names = {group.name for group in groups}
        parameters = [each.replace(kind=keyword) for name, each in own.items() if name not in names]
        for group in groups:
            for name, (annotation, default) in group.options.items():
                parameters.append(
                    inspect.Parameter(name, keyword, default=default, annotation=annotation)
                )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def option(kind: Any, flag: str, description: str, metavar: str | None = None) -> tuple[Any, Any]:
    """A flag if `kind` is bool, and else an option that defaults to None."""
    declaration = typer.Option(flag, help=description, metavar=metavar, show_default=False)
    return (
        (Annotated[bool, declaration], False)
        if kind is bool
        else (Annotated[kind | None, declaration], None)
    )


def _specs(file: Path | None, **fields: Any) -> Specs:
    given = {name: value for name, value in fields.items() if value not in (None, False)}
    if file is not None and given:
        raise OperandError(f"give a file or a spec's options, not both ({', '.join(given)})")
    if file is not None:
        return read_specs(file, complain)
    if not given:
        raise OperandError(
            "give a GEMM, as in -m 4096 -n 4096 -k 4096 --dtype bf16, or a file of them"
        )
    return [(make_spec(given), 1)]


with_specs = Group(
    "specs",
    {
        "file": (
            Annotated[Path | None, typer.Argument(help="CSV or JSON, with a spec's field names.")],
            None,
        ),
        **{
            name: option(
                bool if field.annotation is bool else str,
                f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}",
                field.description or "",
                None if field.annotation is bool else "N" if field.annotation is int else "NAME",
            )
            for name, field in GemmSpec.model_fields.items()
        },
    },
    _specs,
)


def _described(snapshot: Path | None, **description: str | None) -> Environment | None:
    given = [f"--{name}" for name, value in description.items() if value is not None]
    if snapshot is not None and given:
        raise OperandError(f"--env describes the whole machine: drop {', '.join(given)}")
    if snapshot is not None:
        return read_snapshot(snapshot).environment
    return Environment.describe(**description) if given else None


# None stands for this machine.
with_machine = Group(
    "described",
    {
        "gpu": option(str, "--gpu", "Describe another machine: its GPU, as in 'RTX 4090'.", "NAME"),
        "cc": option(str, "--cc", "Its compute capability, as in 8.9.", "X.Y"),
        "cuda": option(str, "--cuda", "Its CUDA toolkit, as in 12.4 or 12.4u1.", "VERSION"),
        "cublas": option(str, "--cublas", "Its cuBLAS, as in 12.4.5.", "VERSION"),
        "driver": option(str, "--driver", "Its driver, as in 550.54.15.", "VERSION"),
        "snapshot": option(Path, "--env", "All of these, from its `env --json`.", "SNAPSHOT"),
    },
    _described,
)


def _named(here: bool, **description: Any) -> Environment | None:
    described = _described(**description)
    if here and described:
        raise OperandError("--here is this machine: drop the options that describe another")
    return Environment.current() if here else described


# For text that may come from anywhere. None stands for a machine of which nothing is known.
with_named_machine = Group(
    "described",
    with_machine.options | {"here": option(bool, "--here", "It happened on this machine.")},
    _named,
)


class Policy(NamedTuple):
    """Which findings make the exit status 1."""

    strict: bool
    ignore: tuple[str, ...]

    def kept(self, findings: Iterable[Finding]) -> list[Finding]:
        options = parse_options(None, None, True, False, self.ignore, False)
        return [finding for finding in findings if not options.ignores(finding)]

    def exit(self, findings: Iterable[Finding], failed: bool = False) -> None:
        failing = ("error", "warning") if self.strict else ("error",)
        if failed or any(finding.severity in failing for finding in self.kept(findings)):
            raise typer.Exit(FOUND)


with_policy = Group(
    "policy",
    {
        "strict": option(bool, "--strict", "Exit with 1 for a warning too."),
        "ignore": option(
            list[str], "--ignore", "Excuse a code or a bug id; may be repeated.", "CODE"
        ),
    },
    lambda strict, ignore: Policy(
        strict, tuple(code for each in ignore or () for code in each.split(","))
    ),
)


def _options(backend: str | None, device: str | None, no_remedies: bool) -> Options:
    return parse_options(backend, device, not no_remedies, False, (), False)


with_options = Group(
    "options",
    {
        "backend": option(str, "--backend", "Use this backend for every multiply.", "NAME"),
        "device": option(str, "--device", "cpu, cuda or cuda:1.", "DEVICE"),
        "no_remedies": option(bool, "--no-remedies", "Plan the direct call."),
    },
    _options,
)
with_required_gpus = Group(
    "required_gpus",
    {
        "require_gpus": option(
            int, "--require-gpus", "Fewer usable GPUs than this is an error.", "N"
        )
    },
    lambda require_gpus: require_gpus or 0,
)
with_json = Group(
    "as_json", {"json": option(bool, "--json", "Print one JSON object.")}, lambda json: json
)
