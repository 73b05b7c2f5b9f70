"""Runs gemm-doctor."""

import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
from typer.main import get_command

from gemm_core.diagnostics.cli import app

ROOT = Path(__file__).parents[2]
# typer's own CliRunner builds this for every call, which takes longer than most commands do.
_COMMAND = get_command(app)


class Answer(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        content = json.loads(self.stdout, parse_constant=pytest.fail)
        assert content["schema"] == 1
        return content


def invoke(*arguments, stdin=b""):
    content = stdin.encode() if isinstance(stdin, str) else stdin
    streams = {
        name: io.TextIOWrapper(io.BytesIO(start), "utf-8", write_through=True)
        for name, start in (("stdin", content), ("stdout", b""), ("stderr", b""))
    }
    with patch.multiple(sys, **streams), pytest.raises(SystemExit) as end:
        _COMMAND.main(list(map(str, arguments)), "gemm-doctor")
    printed = (streams[name].buffer.getvalue().decode() for name in ("stdout", "stderr"))
    return Answer(end.value.code, *printed)


def doctor(command, status=0):
    """A command line as a shell would split it, which must end with this exit status."""
    answer = invoke(*shlex.split(command))
    assert answer.exit_code == status, answer.stdout + answer.stderr
    return answer


def doctor_json(command, *arguments, stdin=b""):
    answer = invoke(command, "--json", *arguments, stdin=stdin)
    assert answer.exit_code in (0, 1), answer.stderr
    return answer.json


def doctor_process(*arguments, **variables):
    """For what needs real file descriptors, or variables that are read at start-up."""
    return subprocess.run(
        [sys.executable, "-m", "gemm_core", *map(str, arguments)],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
