"""What the child process of `env` does: it opens the driver, and then cuBLAS."""

import sys

from gemm_core import registry
from gemm_core.diagnostics.installs.children import send
from gemm_core.environment import Environment


def report(search_path: list[str] | None) -> None:
    """`search_path` is another Python's sys.path, whose wheels are to be found and not ours."""
    count = registry.gpus().count()
    send("the driver answers")
    if search_path is not None:
        sys.path[:] = search_path
    send([Environment.current(index).model_dump(mode="json") for index in range(count or 1)])
