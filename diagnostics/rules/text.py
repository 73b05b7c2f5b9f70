"""The one text of each code, which feeds both the terminal and the docs."""

from collections.abc import Iterator
from typing import NamedTuple

from gemm_core.environment import HOST, Environment
from gemm_core.findings import Finding, Unchecked

Results = Iterator[Finding | Unchecked]

MANUAL = "https://docs.nvidia.com/cuda/cublas/index.html"
RELEASE_NOTES = "https://docs.nvidia.com/cuda/cuda-toolkit-release-notes/index.html"


class RuleText(NamedTuple):
    code: str
    what: str
    why: str
    # A shell command whose output has this code. The tests run it.
    example: str
    fix: str
    sources: tuple[str, ...]


def unknowns(code: str, env: Environment, *fields: str) -> Iterator[Unchecked]:
    """Say so if a check needs any of these fields of the environment, and they are not known."""
    needs = {
        "cc": "the GPU",
        "cuda": "the CUDA version",
        "cublas": "the cuBLAS version",
        "driver": "the driver",
    }
    if env == HOST:  # The CPU was chosen, so nothing about a GPU is wanted.
        return
    if missing := [needs[field] for field in fields if getattr(env, field) is None]:
        yield Unchecked(code=code, needs=" and ".join(missing))
