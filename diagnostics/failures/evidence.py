"""What is known of one failure, and what a piece of evidence is."""

from enum import IntEnum
from typing import Any, NamedTuple

from gemm_core.diagnostics.phrases import printable
from gemm_core.environment import Environment


class Weight(IntEnum):
    """A status's usual causes start between 1 and 10. A proof outweighs any sum of the others."""

    AGAINST = -8
    HINT = 6
    SIGN = 30
    # A rule refuses the call, though the text does not say that this is why it failed.
    RULE = 200
    PROOF = 1000


class Evidence(NamedTuple):
    code: str
    weight: Weight
    says: str
    fix: str = ""
    bug: str | None = None


class Failure(NamedTuple):
    text: str
    # A status without its prefix, or a symptom; None if only a clue tells of a failure.
    kind: str | None
    routine: str | None
    arguments: dict[str, Any]
    env: Environment


def quote(text: str, start: int, end: int) -> str:
    """The line around a match, cut to a length that can be read."""
    first, last = text.rfind("\n", 0, start) + 1, (text + "\n").find("\n", end)
    left, right = max(first, start - 60), min(last, end + 100, start + 240)
    line = printable(" ".join(text[left:right].split()))
    return f'"{"..." * (left > first)}{line}{"..." * (right < last)}"'
