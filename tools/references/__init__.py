"""Generates docs/reference from the code. `make docs` writes it."""

from pathlib import Path

from tools.references import api, commands, rules

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
_NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"


def pages() -> dict[Path, str]:
    makers = {"api.md": api.page, "commands.md": commands.page, "rules.md": rules.page}
    return {FOLDER / name: "\n\n".join([_NOTICE, *page()]) + "\n" for name, page in makers.items()}
