"""Opens text as people have it: gzipped or not, in UTF-8 or UTF-16, with any line ends."""

import codecs
import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import IO, Any, cast

from gemm_core.errors import OperandError

# What a damaged or cut-off file raises as it is read.
READ_ERRORS = (OSError, EOFError, zlib.error)
_COLOURS = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)")


def decoded(raw: IO[bytes]) -> io.TextIOWrapper:
    """Bytes that fit no character become U+FFFD. Closing the result closes `raw`."""
    stream: Any = raw if hasattr(raw, "peek") else io.BufferedReader(cast(Any, raw))
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    return io.TextIOWrapper(stream, _encoding(stream.peek(256)[:256]), errors="replace")


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, UTF-16 shows in that every other byte of ASCII text is zero.
    for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if head[high::2].count(0) > len(head) // 4 and 0 not in head[low::2]:
            return encoding
    return "utf-8-sig"


def plain(text: str) -> str:
    """Without a terminal's colours, or the no-break spaces of text that was copied from a page."""
    return (_COLOURS.sub("", text) if "\x1b" in text else text).replace("\xa0", " ")


def unreadable(name: object, problem: Exception) -> OperandError:
    return OperandError(f"{name} cannot be read: {getattr(problem, 'strerror', None) or problem}")


def read_stream(raw: IO[bytes], name: object, limit: int) -> str:
    """All of it, unless it unpacks to more than `limit` characters."""
    try:
        with decoded(raw) as stream:
            text = stream.read(limit + 1)
    except READ_ERRORS as problem:
        raise unreadable(name, problem) from None
    if len(text) > limit:
        raise OperandError(f"{name} is larger than {limit // 2**20} MiB, which is the limit")
    return text


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as raw:
            return read_stream(raw, path, limit)
    except OSError as problem:
        raise unreadable(path, problem) from None


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise unreadable(name, problem) from None
