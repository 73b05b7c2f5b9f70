"""Reads the tables of facts in data/."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def table(name: str) -> dict[str, Any]:
    return tomllib.loads((files("gemm_core") / "data" / f"{name}.toml").read_text("utf-8"))
