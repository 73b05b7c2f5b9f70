import json
import shlex
from typing import NamedTuple

from typer.testing import CliRunner

from gemm_core.diagnostics.cli import app


class Answer(NamedTuple):
    stdout: str
    stderr: str

    @property
    def json(self):
        content = json.loads(self.stdout)
        assert content["schema"] == 1
        return content


def doctor(command, status=0):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return Answer(result.stdout, result.stderr)
