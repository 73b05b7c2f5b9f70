"""What the two log readers make of a record, and the tally that they keep."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gemm_core.backends.cublas.screening import Kernel

# It bounds the memory of an audit, whatever the size of the logs.
MOST_DISTINCT = 10_000


class Call(NamedTuple):
    """One logged GEMM, without its addresses."""

    routine: str
    # GemmSpec's fields, as far as they could be read.
    fields: tuple[tuple[str, Any], ...] = ()
    # Why no spec can express it.
    obstacle: str | None = None
    # The math mode or compute type, if it lets cuBLAS round float32 inputs.
    rounding: str | None = None
    # Only cuBLASLt's log has these two.
    kernel: Kernel | None = None
    sums_in_result_type: bool = False

    @property
    def is_lt(self) -> bool:
        return self.routine.startswith("cublasLt")

    @property
    def is_internal(self) -> bool:
        """Whether a classic call made it: those show under names such as cublasLtHSHMatmul."""
        return self.is_lt and self.routine != "cublasLtMatmul" and bool(self.fields)


PAST_THE_LIMIT = Call("any", obstacle=f"they came after {MOST_DISTINCT:,} other distinct records")


@dataclass
class Tally:
    calls: Counter[Call] = field(default_factory=Counter)
    unreadable: int = 0
    # Whether there was any record of cuBLAS's, a GEMM's or not.
    recognised: bool = False
    versions: set[str] = field(default_factory=set)
    _read: dict[Hashable, Call | None] = field(default_factory=dict)

    def read(self, reader: Callable[..., Call | None], *record: Hashable) -> Call | None:
        """Programs repeat a few GEMMs very many times, so each distinct record is read once."""
        if record not in self._read:
            if len(self._read) >= MOST_DISTINCT:
                return PAST_THE_LIMIT
            self._read[record] = reader(*record)
        return self._read[record]

    def add(self, call: Call | None, count: int = 1) -> None:
        """None stands for a record that could not be read."""
        if call is None:
            self.unreadable += count
        else:
            self.calls[call] += count


def alignment_of(address: str) -> int:
    """Up to 16 bytes, which its last hexadecimal digit tells."""
    digit = "0123456789abcdef".find(address.rstrip(") ")[-1:].lower())
    return digit & -digit if digit > 0 else 16
