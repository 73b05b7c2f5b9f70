"""Pieces of text that several commands print."""

import re
from collections.abc import Iterable

# Control characters, and those that reorder text, could rewrite the terminal.
# Lone surrogates, which stand for undecodable bytes, cannot be written at all.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def plan_name(backend: str, remedies: Iterable[str]) -> str:
    return " + ".join((backend, *remedies))
