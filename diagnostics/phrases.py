"""Phrases that several commands print."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def plan_name(backend: str, remedies: Iterable[str]) -> str:
    return " + ".join((backend, *remedies))
