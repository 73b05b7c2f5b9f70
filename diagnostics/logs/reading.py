"""Streams a log file, in either format or both, into a tally."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from gemm_core.diagnostics.logs import lt_log
from gemm_core.diagnostics.logs.api_log import CONTINUING, OPENING, ApiLog
from gemm_core.diagnostics.logs.calls import Tally
from gemm_core.diagnostics.text_files import READ_ERRORS, decoded, plain, unreadable

_CHUNK = 2**16
_LONGEST_LINE = 2**12  # cuBLAS's longest have about 1,200 characters.
Advance = Callable[[int], None]


def read_log(path: Path, tally: Tally, advance: Advance) -> None:
    """`advance` is told of each stretch of the file's bytes as it is read."""
    try:
        with path.open("rb") as raw:
            read_stream(raw, tally, advance)
    except READ_ERRORS as problem:
        raise unreadable(path, problem) from None


def read_stream(raw: IO[bytes], tally: Tally, advance: Advance) -> None:
    api = ApiLog(tally)
    for lines in _batches(raw, tally, advance):
        for line in lines:
            prefix, mark, rest = line.partition(CONTINUING)
            if mark:
                api.extend(prefix, rest)
            elif lt_log.MARK in line:
                _read_lt(line, tally)
            elif OPENING in line:
                prefix, _, rest = line.partition(OPENING)
                api.open(prefix, rest)
    api.close()


def _read_lt(line: str, tally: Tally) -> None:
    tally.recognised = True
    # Two writers' events can share a line.
    parts = lt_log.LAUNCH.split(line) if "[Trace]" in line else ()
    for routine, message in zip(parts[1::2], parts[2::2], strict=True):
        record = lt_log.without_addresses(message.partition(lt_log.MARK)[0][:_LONGEST_LINE])
        tally.add(tally.read(lt_log.read_call, routine, *record))


def _batches(raw: IO[bytes], tally: Tally, advance: Advance) -> Iterator[list[str]]:
    unfinished, position = "", 0
    with decoded(raw) as stream:
        try:
            while chunk := stream.read(_CHUNK):
                whole, _, unfinished = (unfinished + chunk).rpartition("\n")
                unfinished = unfinished[-_LONGEST_LINE:]
                yield plain(whole).split("\n")
                with suppress(OSError):  # A pipe has no position.
                    advance(raw.tell() - position)
                    position = raw.tell()
        except EOFError:  # The gzip of a program that was killed. What came before is good.
            tally.add(None)
            return
    # A last line with no end may have lost digits, unless it is one that has no argument.
    if f"{CONTINUING}  " not in unfinished:
        yield [plain(unfinished)]
