"""Runs a test's body in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def in_new_process(function, *arguments, **variables):
    """What it prints. It must also exit cleanly: with status 0, and nothing on stderr."""
    program = f"from {function.__module__} import {function.__name__} as run; run(*{arguments!r})"
    answer = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", program],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=400,
    )
    print(answer.stdout)
    assert (answer.returncode, answer.stderr) == (0, ""), answer.stderr
    return answer.stdout
