"""Prints for people and for programs. Whatever came from outside is printed as text."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from gemm_core.diagnostics.phrases import printable
from gemm_core.diagnostics.snapshots import SCHEMA

_QUIET_SECONDS = 3
_QUOTED = 1000  # characters


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style, overflow="fold")


def show(*parts: RenderableType, indent: int = 0) -> None:
    """Strings must be our own: pass anything else through `text`."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 100)
    with console.capture() as capture:
        for part in parts:
            # Padded, an empty line would have no width, and print as nothing.
            console.print("" if part == "" else Padding(part, (0, 0, 0, indent), expand=False))
    print(re.sub(" +$", "", capture.get(), flags=re.MULTILINE), end="")


def complain(message: str) -> None:
    """It may quote input of any size, so a long one loses its middle."""
    if len(message) > 2 * _QUOTED:
        message = f"{message[:_QUOTED]} ... {message[-_QUOTED:]}"
    print(printable(message), file=sys.stderr)


def print_json(**content: Any) -> None:
    """It may hold models, and functions, whose call at their turn keeps a long list small."""
    document = {"schema": SCHEMA, **content}
    json.dump(document, sys.stdout, indent=2, allow_nan=False, default=_plain_data)
    print()


def _plain_data(part: BaseModel | Callable[[], object]) -> object:
    return part.model_dump(mode="json") if isinstance(part, BaseModel) else part()


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes each amount done. It draws on standard error.

    A terminal gets a bar; anything else gets a line every few seconds, so none for short work.
    """
    console = Console(stderr=True)
    if console.is_terminal:
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total or None)
            yield lambda amount: bar.advance(task, amount)
        return
    done, last = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last
        done += amount
        if total and time.monotonic() - last > _QUIET_SECONDS:
            last = time.monotonic()
            complain(f"{label}: {done / total:.0%}")

    yield advance


def grid(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Table:
    table = Table(*header, box=None, show_header=bool(header), pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    return table


def labelled(rows: Iterable[tuple[str, object]]) -> Table:
    """Those of the rows that have a value."""
    return grid((text(label, "bold"), value) for label, value in rows if value)
