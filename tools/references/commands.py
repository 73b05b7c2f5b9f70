"""gemm-doctor's commands. Typer's own help is not used: it varies with version and terminal."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import typer

from gemm_core.diagnostics.cli import app
from tools.references.markdown import code, link, table

_MOST_LISTED = 6


class Parameter(NamedTuple):
    flag: str  # Empty for an argument.
    value: str
    meaning: str


def page() -> Iterator[str]:
    doctor: Any = typer.main.get_command(app)
    takers: dict[Parameter, list[str]] = defaultdict(list)
    for name, command in doctor.commands.items():
        for parameter in _parameters(command):
            takers[parameter].append(name)
    # Each option is described once: those that the same commands take share a section.
    shared: dict[tuple[str, ...], list[Parameter]] = defaultdict(list)
    for parameter, commands in takers.items():
        if parameter.flag and len(commands) > 1:
            shared[tuple(commands)].append(parameter)

    yield "# Commands"
    yield "[gemm-doctor](../doctor.md) shows the commands at work."
    yield ", ".join(link(code(name), name) for name in doctor.commands)
    yield "## gemm-doctor"
    yield inspect.cleandoc(doctor.help)
    yield _table(_parameters(doctor))
    for name, command in doctor.commands.items():
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        if own := [
            each for each in _parameters(command) if not each.flag or takers[each] == [name]
        ]:
            yield _table(own)
        links = [link(_flags(shared[group]), _title(group)) for group in shared if name in group]
        if links:
            yield f"Shared options: {'; '.join(links)}."
    yield "## Shared options"
    for group, parameters in shared.items():
        yield f"### {_title(group)}"
        yield _table(parameters)


def _parameters(command: Any) -> list[Parameter]:
    return [
        Parameter(each.opts[0], "" if each.is_flag else each.metavar or "VALUE", each.help)
        if each.param_type_name == "option"
        else Parameter("", each.metavar or each.name.upper(), _help(command, each.name))
        for each in command.params
    ]


def _help(command: Any, argument: str) -> str:
    """As it was declared, since an old typer on a new click loses an argument's help."""
    declaration = inspect.signature(command.callback).parameters[argument].annotation
    return str(declaration.__metadata__[0].help)


def _table(parameters: Sequence[Parameter]) -> str:
    rows = [(code(f"{each.flag} {each.value}".strip()), each.meaning) for each in parameters]
    return table(("Argument", "Meaning"), rows)


def _title(commands: Sequence[str]) -> str:
    return f"For {', '.join(commands[:-1])} and {commands[-1]}"


def _flags(parameters: Sequence[Parameter]) -> str:
    listed = ", ".join(code(each.flag) for each in parameters[:_MOST_LISTED])
    more = len(parameters) - _MOST_LISTED
    return f"{listed} and {more} more" if more > 0 else listed
