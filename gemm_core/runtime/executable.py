"""The executable: a prepared call, as a list of launches that a C loop can run.

A launch calls a C function with 64-bit words. That is all that cuBLAS takes, and a kernel is a call
of the driver's cuLaunchKernel. The words that differ from run to run are patched in.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from gemm_core.spec import GemmSpec, derive
from gemm_core.spec.regions import Region, round_up

# The host memory at the slot "locals", where a run may build descriptors and tensor maps.
LOCALS_BYTES, LOCALS_ALIGNMENT = 4096, 64


class Size(int):
    """A size that follows m. As an int it has its value at the top of the executable's range.

    It falls by `slope` with each step down the range. Sums and multiples follow m too. A quotient
    would not, so it must be taken of `int(size)`, as for a grid that may be too large.
    """

    slope: int

    def __new__(cls, top: int, slope: int) -> "Size":
        size = super().__new__(cls, top)
        size.slope = slope
        return size

    def at(self, steps_down: int) -> int:
        return int(self) - self.slope * steps_down

    def __add__(self, other: int) -> "Size":
        return Size(int(self) + int(other), self.slope + getattr(other, "slope", 0))

    def __mul__(self, other: int) -> "Size":
        if isinstance(other, Size):
            self._refuse()
        return Size(int(self) * other, self.slope * other)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: int) -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("this would not follow m: use int(size) for its largest value")

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__ = __mod__ = __lshift__ = __rshift__ = __or__ = __ror__ = __and__ = _refuse


def range_width(m: int) -> int:
    """There are four ranges of m from one power of two to the next."""
    return max(1 << (m - 1).bit_length() >> 3, 8)


def range_top(m: int) -> int:
    return round_up(m, range_width(m))


def at_range_top(spec: GemmSpec) -> GemmSpec:
    """With the largest m of its range, if it is of a form that can have one."""
    is_one_matrix = spec.batch == 1 or spec.grouped == "m"
    may_vary = is_one_matrix and (spec.layout, spec.trans_a) == ("row", "N") and spec.m > 1
    return derive(spec, m=range_top(int(spec.m))) if may_vary else spec


class Owned(int):
    """An address that keeps its memory alive."""

    memory: bytearray

    @classmethod
    def allocate(cls, nbytes: int) -> "Owned":
        memory = bytearray(nbytes)
        address = cls(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        address.memory = memory
        return address


class Slot(NamedTuple):
    """What the run has under `name`, plus an offset.

    The names are those of the operands, and scratch, workspace, stream, handle and locals.
    """

    name: str
    offset: int = 0


class Lookup(NamedTuple):
    """What cuBLAS's heuristic says at this m. `table` takes the steps down the range."""

    table: Callable[[int], Sequence[int]]
    column: int


class Scalar(NamedTuple):
    """In a `Struct`, "alpha", "beta" or a constant in this type, padded to whole words."""

    value: int | str
    dtype: str


class Struct(NamedTuple):
    """The address of these fields, which lie side by side for as long as the launch takes."""

    fields: "tuple[Word | Scalar, ...]"


Word = int | Slot | Lookup | Struct
Slots = dict[str, Any]


class Call(NamedTuple):
    """A C function that returns a status. `spec` is for the message, if that is not 0."""

    routine: str
    address: int
    arguments: tuple[Word, ...]
    spec: GemmSpec | None = None


class Assign(NamedTuple):
    """Changes a slot for the launches that follow."""

    name: str
    value: Slot


class Loop(NamedTuple):
    times: int
    launches: "tuple[Launch, ...]"


class PythonCall(NamedTuple):
    """A plug-in's launcher, or work on the CPU. Its slots have alpha and beta too."""

    function: Callable[[Slots], object]


Launch = Call | Assign | Loop | PythonCall


class Executable(NamedTuple):
    launches: tuple[Launch, ...]
    scratch_bytes: int = 0
    # Its workspace has the largest of these sizes.
    workspaces: tuple[int | Lookup, ...] = ()
    needs_handle: bool = False
    # The values of m that it runs. Empty if it has no `Size`, and so is for its own spec alone.
    rows: range = range(0)

    def steps_down(self, m: int) -> int:
        return (self.rows[-1] - m) // self.rows.step if self.rows else 0


def joined(parts: Sequence[Executable]) -> Executable:
    """One after the other, in the same scratch."""
    return Executable(
        tuple(launch for part in parts for launch in part.launches),
        max((part.scratch_bytes for part in parts), default=0),
        tuple(dict.fromkeys(size for part in parts for size in part.workspaces)),
        any(part.needs_handle for part in parts),
    )


def address_of(function: Any) -> int:
    """That of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def slot_of(region: Region) -> Slot:
    return Slot(region.buffer, region.offset)


def following(size: Size, function: Callable[[int], int]) -> Lookup:
    """A function of a size that no slope describes, such as a quotient."""
    return Lookup(lambda steps_down: (function(size.at(steps_down)),), 0)


def for_each_m(
    spec: GemmSpec, ask: Callable[[GemmSpec], Sequence[int]], columns: int
) -> Sequence[int | Lookup]:
    """The answer for the spec. If its m is a `Size`, each m is asked about when it first comes."""
    m = spec.m
    if not isinstance(m, Size):
        return ask(spec)
    table = lru_cache(1024)(lambda steps_down: ask(derive(spec, m=m.at(steps_down))))
    return [Lookup(table, column) for column in range(columns)]
