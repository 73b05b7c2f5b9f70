"""The few pieces of Markdown that the references use. A page is a series of paragraphs."""

import re
from collections.abc import Sequence


def anchor(heading: str) -> str:
    """The fragment that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(text: str, heading: str) -> str:
    return f"[{text}](#{anchor(heading)})"


def code(text: str) -> str:
    return f"`{text}`" if text else ""


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns that no row fills are left out."""
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return "\n".join(
        "| " + " | ".join(row[column].replace("|", r"\|") for column in filled) + " |"
        for row in (header, ["---"] * len(header), *rows)
    )
