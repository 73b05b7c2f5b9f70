"""The Python examples of each page run in order, and print their `#>` lines."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, capsys):
    names = {}
    for block in PAGES[page]:
        for optional in re.findall(r"^import (torch|dask)", block, re.MULTILINE):
            pytest.importorskip(optional)
        exec(block, names)
        assert capsys.readouterr().out.splitlines() == re.findall(r"^#> (.*)", block, re.MULTILINE)
