"""Runs a command with both cuBLAS logs on."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gemm_core.errors import OperandError

_STDERR = 2


def record(arguments: Sequence[str], folder: Path, *, output_to_stderr: bool) -> int:
    """Leave its logs in `folder`, and return its exit status: negative for a signal."""
    # Child processes inherit these, and cuBLAS puts each one's process id in the place of %i.
    variables = os.environ | {
        "CUBLAS_LOGINFO_DBG": "1",
        "CUBLAS_LOGDEST_DBG": str(folder / "api.%i.log"),
        "CUBLASLT_LOG_LEVEL": "2",
        "CUBLASLT_LOG_FILE": str(folder / "lt.%i.log"),
    }
    variables.pop("CUBLASLT_LOG_MASK", None)
    # Ctrl-C reaches the command too. It stops that, and what was logged until then is audited.
    previous = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        output = _STDERR if output_to_stderr else None
        return subprocess.run(arguments, env=variables, stdout=output, check=False).returncode
    except OSError as problem:
        raise OperandError(f"{arguments[0]} cannot be run: {problem.strerror}") from None
    finally:
        signal.signal(signal.SIGINT, previous)
