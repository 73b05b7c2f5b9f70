"""Snapshots: the output of `gemm-doctor env --json`."""

import json
from pathlib import Path

from pydantic import ValidationError

from gemm_core.environment import Environment
from gemm_core.errors import OperandError
from gemm_core.spec import describe_invalid

# The version of every --json output. Keys may be added within it, but none changes its meaning.
SCHEMA = 1


def read_snapshot(path: Path) -> Environment:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as problem:
        raise OperandError(f"{path} cannot be read: {problem}") from None
    if not isinstance(content, dict) or not isinstance(content.get("environment"), dict):
        raise OperandError(f"{path} is not a snapshot: make one with `gemm-doctor env --json`")
    if content.get("schema") != SCHEMA:
        raise OperandError(
            f"{path} has schema {content.get('schema')!r}, and this gemm-doctor reads {SCHEMA}"
        )
    try:
        # Its GPU is not one of this process, whatever index it had there.
        return Environment.model_validate(content["environment"] | {"device": None})
    except ValidationError as problem:
        raise OperandError(f"{path}: {describe_invalid(problem)}") from None
