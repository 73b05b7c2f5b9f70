"""Snapshots: the output of `gemm-doctor env --json`."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from gemm_core.diagnostics.text_files import parse_json, read_text
from gemm_core.environment import Environment
from gemm_core.errors import OperandError
from gemm_core.findings import Finding
from gemm_core.spec import describe_invalid

# The version of every --json output. Keys may be added within it, but none changes its meaning.
SCHEMA = 1
LARGEST_SNAPSHOT = 4 * 2**20


class Snapshot(BaseModel):
    environment: Environment
    devices: tuple[Environment, ...] = ()
    findings: tuple[Finding, ...] = ()


def read_snapshot(path: Path) -> Snapshot:
    content = parse_json(read_text(path, LARGEST_SNAPSHOT), path)
    if not isinstance(content, dict) or not isinstance(content.get("environment"), dict):
        raise OperandError(f"{path} is not a snapshot: make one with `gemm-doctor env --json`")
    if content.get("schema") != SCHEMA:
        raise OperandError(
            f"{path} has schema {content.get('schema')!r}, and this gemm-doctor reads {SCHEMA}"
        )
    try:
        snapshot = Snapshot.model_validate(content)
    except ValidationError as problem:
        raise OperandError(f"{path}: {describe_invalid(problem)}") from None
    # Its GPUs are not those of this process, whatever index they had there.
    main, *devices = (
        each.model_copy(update={"device": None})
        for each in (snapshot.environment, *snapshot.devices)
    )
    return Snapshot(environment=main, devices=tuple(devices), findings=snapshot.findings)
