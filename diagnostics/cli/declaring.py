"""Declares a command from groups of options, which typer has no way to share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from gemm_core.diagnostics.cli.output import complain
from gemm_core.errors import GemmError, OperandError

FOUND, BAD_INPUT = 1, 2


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
