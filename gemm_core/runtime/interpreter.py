"""Runs an executable in Python. It defines what each launch means, and is not meant to be quick."""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

import numpy as np

from gemm_core.runtime.devices import Gpu
from gemm_core.runtime.executable import (
    LOCALS_ALIGNMENT,
    LOCALS_BYTES,
    Assign,
    Call,
    Executable,
    Launch,
    Lookup,
    Loop,
    PythonCall,
    Scalar,
    Size,
    Slot,
    Slots,
    Word,
)
from gemm_core.spec.dtypes import DTYPES, Number
from gemm_core.spec.regions import round_up


@cache
def c_function(address: int, arguments: int) -> Callable[..., int]:
    """Every platform with CUDA passes a narrower integer where it would pass a whole word."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arguments)(address)


def run(executable: Executable, gpu: Gpu | None, slots: Slots, m: int = 0) -> None:
    """`slots` has the addresses, alpha, beta and the stream. `m` is needed if there is a range."""
    slots = slots | reserve(executable, gpu, slots["stream"], m)
    Interpreter(gpu, slots, executable.steps_down(m)).run(executable.launches)


def workspace_bytes(executable: Executable, steps_down: int) -> int:
    """This asks each heuristic that has not met this m, so it may raise."""
    return max(map(Interpreter(None, {}, steps_down).value, executable.workspaces), default=0)


def reserve(executable: Executable, gpu: Gpu | None, stream: int, m: int) -> Slots:
    """The slots that the GPU supplies. They are taken before the first write."""
    nbytes = workspace_bytes(executable, executable.steps_down(m))
    return {
        "workspace": gpu.workspace(stream, nbytes).address if gpu and nbytes else 0,
        "handle": gpu.handle() if gpu and executable.needs_handle else 0,
    }


def scalar_bytes(number: Number, dtype: str) -> bytes:
    return np.array(number, DTYPES[dtype].numpy).tobytes().ljust(8, b"\0")


class Interpreter:
    def __init__(self, gpu: Gpu | None, slots: Slots, steps_down: int = 0) -> None:
        self._gpu, self._slots, self._steps_down = gpu, slots, steps_down
        self._structs: list[object] = []

    @cached_property
    def _locals(self) -> Any:
        return ctypes.create_string_buffer(LOCALS_BYTES + LOCALS_ALIGNMENT)

    def run(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            match launch:
                case Call(_, address, arguments):
                    if status := c_function(address, len(arguments))(*map(self.value, arguments)):
                        assert self._gpu
                        raise self._gpu.error(launch, status)
                    self._structs.clear()
                case Assign(name, word):
                    self._slots[name] = self.value(word)
                case Loop(times, body):
                    for _ in range(times):
                        self.run(body)
                case PythonCall(function):
                    function(self._slots)

    def value(self, word: Word) -> int:
        match word:
            case Size():
                return word.at(self._steps_down)
            case int():
                return word
            case Slot("locals", offset):
                return round_up(ctypes.addressof(self._locals), LOCALS_ALIGNMENT) + offset
            case Slot(name, offset):
                return int(self._slots[name] + offset)
            case Lookup(table, column):
                return table(self._steps_down)[column]
        data = b"".join(map(self._bytes, word.fields))
        # From 32 bytes on it is allocated apart, and so aligned as a cuDoubleComplex must be.
        self._structs.append(memory := ctypes.create_string_buffer(data, max(len(data), 32)))
        return ctypes.addressof(memory)

    def _bytes(self, field: Word | Scalar) -> bytes:
        if not isinstance(field, Scalar):
            return (self.value(field) % 2**64).to_bytes(8, "little")
        number = self._slots[field.value] if isinstance(field.value, str) else field.value
        return scalar_bytes(number, field.dtype)
