"""Reads specs from CSV and JSON files, whose names are those of GemmSpec's fields."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gemm_core.errors import OperandError
from gemm_core.spec import GemmSpec, describe_invalid


def make_spec(fields: Any, where: str = "") -> GemmSpec:
    try:
        return GemmSpec.model_validate(fields)
    except ValidationError as problem:
        raise OperandError(f"{where}{describe_invalid(problem)}") from None


def read_specs(path: Path, note: Callable[[str], None]) -> list[tuple[GemmSpec, int]]:
    """Each spec with its count. `note` is told of what was passed over."""
    try:
        text = path.read_text("utf-8-sig")
        is_json = text.lstrip().startswith(("{", "["))
        specs = _from_json(json.loads(text), path) if is_json else _from_csv(text, path, note)
    except (OSError, UnicodeError, json.JSONDecodeError, csv.Error) as problem:
        raise OperandError(f"{path} cannot be read: {problem}") from None
    if not specs:
        raise OperandError(f"{path} has no specs")
    return specs


def _from_json(content: Any, path: Path) -> list[tuple[GemmSpec, int]]:
    items = content.get("reports", [content]) if isinstance(content, dict) else content
    specs = []
    for number, item in enumerate(items, 1):
        report = item if isinstance(item, dict) and "spec" in item else {"spec": item}
        specs.append(
            (make_spec(report["spec"], f"{path}, item {number}: "), report.get("count", 1))
        )
    return specs


def _from_csv(text: str, path: Path, note: Callable[[str], None]) -> list[tuple[GemmSpec, int]]:
    rows = csv.DictReader(io.StringIO(text))
    if unknown := [name for name in rows.fieldnames or () if name not in GemmSpec.model_fields]:
        note(
            f"{path}: these columns are no fields of a spec, and are ignored: {', '.join(unknown)}"
        )
    return [
        (
            make_spec(
                {
                    name: value
                    for name, value in row.items()
                    if value and name in GemmSpec.model_fields
                },
                f"{path}, line {rows.line_num}: ",
            ),
            1,
        )
        for row in rows
    ]
