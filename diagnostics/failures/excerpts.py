"""Cuts a report down to the text that is worth weighing."""

import re
import traceback
from collections import Counter

from gemm_core.diagnostics.failures.statuses import find_status
from gemm_core.diagnostics.text_files import plain
from gemm_core.errors import OperandError

LONGEST_TEXT = 8 * 2**20
# Of a long log: its start, which names the machine, and what leads up to its first failure.
_START, _BEFORE, _AFTER = 2**16, 2**17, 2**15
_MOST_ALIKE = 8
# Patterns take quadratic time on endless words and lines, which no error message has.
_LONG_WORD, _LONG_LINE = re.compile(r"\b(\w{150})\w+"), re.compile(r"([^\n]{4000}\S{0,200})")
_NUMBERS = re.compile("[0-9]+")


def excerpt(error: object) -> str:
    text = _without_repeats(plain(_text_of(error)))
    text = "\n".join(map(_shortened, text.split("\n")))
    if len(text) <= _START + _BEFORE + _AFTER:
        return text
    failure, _ = find_status(text) or (len(text), None)
    return (
        f"{text[:_START]}\n{text[max(failure - _BEFORE, _START) : max(failure, _START) + _AFTER]}"
    )


def _shortened(line: str) -> str:
    line = _LONG_WORD.sub(r"\1", line) if len(line) > 150 else line
    return _LONG_LINE.sub("\\1\n", line) if len(line) > 4000 else line


def _text_of(error: object) -> str:
    if isinstance(error, BaseException):
        # With its causes, but not the source lines, whose words are no evidence.
        lines = "".join(traceback.format_exception(error)).splitlines()
        return "\n".join(line for line in lines if not line.startswith("    "))[-LONGEST_TEXT:]
    if not isinstance(error, str):
        raise OperandError(f"error is a {type(error).__name__}: give text, or an exception")
    if len(error) > LONGEST_TEXT:
        raise OperandError(
            f"the text is larger than {LONGEST_TEXT // 2**20} MiB, which is the limit: "
            "give the part around the first error"
        )
    return error


def _without_repeats(text: str) -> str:
    """Ranks, threads and training steps print the same line over and over, but for its numbers."""
    seen: Counter[str] = Counter()
    kept = []
    # Errors that were passed on as JSON or a repr have their line ends spelled out.
    for line in re.split(r"[\r\n]+|\\n(?![a-z])", text):
        seen[outline := _NUMBERS.sub("", line)] += 1
        # In cuBLASLt's log the numbers are the news, and the last call is the one that failed.
        if seen[outline] <= _MOST_ALIKE or "Adesc=" in line:
            kept.append(line)
    return "\n".join(kept)
