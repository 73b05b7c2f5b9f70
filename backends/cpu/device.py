"""The CPU as a device. Its steps, in NumPy, define what the CUDA kernels must compute."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gemm_core.errors import OutOfMemoryError
from gemm_core.runtime.devices import Memory
from gemm_core.runtime.executable import Launch, PythonCall, Slots
from gemm_core.runtime.steps import (
    NO_EXPONENT,
    SPLIT_EXPONENT,
    Balance,
    Copy,
    CopyPair,
    Epilogue,
    Fill,
    KernelStep,
    MaxExponent,
    Mirror,
    Permute,
    ScaleBlocks,
    Split,
    UnpackInt4,
    scalars_of,
)
from gemm_core.spec.activations import activate
from gemm_core.spec.dtypes import DTYPES, Number, sum_dtype
from gemm_core.spec.int4 import COLUMNS, unpack
from gemm_core.spec.operands import SCALE_BLOCK, SCALES
from gemm_core.spec.regions import Region, as_numpy, blocks, round_up

Array = np.ndarray[Any, Any]
_EPILOGUE_BLOCK = 2**20


def finish(
    step: Epilogue,
    sums: Array | None,
    part: tuple[slice, ...],
    slots: Slots,
    alpha: Number,
    beta: Number,
) -> None:
    """Write one part of the epilogue's dst, from `sums` in place of its src."""

    def read(region: Region) -> Array:
        return as_numpy(region, slots[region.buffer])[part]

    out, wide = read(step.dst), DTYPES[sum_dtype(step.dst.dtype)].numpy
    vectors = {name: read(region) for name, region in step.vectors.items()}
    if sums is None:
        values = np.zeros((*out.shape[:-1], out.shape[-1] << step.is_gated), wide)
    else:
        # Through int64, so that an int32 result wraps as it does on a GPU.
        values = (sums.astype(np.int64) if wide.kind == "i" else sums).astype(wide)
        if "a_exponents" in vectors:
            exponents = vectors["a_exponents"] + vectors["b_exponents"]
            values = np.ldexp(values, exponents - 2 * SPLIT_EXPONENT)
        for name in filter(vectors.__contains__, SCALES):
            values *= vectors[name]
        if alpha != 1:
            values *= wide.type(alpha)
    if beta != 0:
        # A complex product with one would turn an infinity into NaN.
        values += out.astype(wide) if beta == 1 else out.astype(wide) * wide.type(beta)
    if "bias" in vectors:
        values += vectors["bias"].astype(wide)
    out[...] = activate(values, step.activation)


def _padded_write(dst: Array, values: Array) -> None:
    if dst.shape != values.shape:
        dst[...] = 0
    corner: Any = (*map(slice, values.shape), ...)
    np.copyto(dst[corner], values, casting="unsafe")


def run(step: KernelStep, slots: Slots) -> None:
    def read(region: Region) -> Array:
        values = as_numpy(region, slots[region.buffer])
        values = values.conj() if region.conj else values
        return np.asarray(-values) if region.neg else values

    match step:
        case Copy():
            _padded_write(read(step.dst), read(step.src))
        case CopyPair():
            for copy in step:
                run(copy, slots)
        case Fill():
            read(step.dst)[...] = step.value
        case Epilogue():
            _, m, n = step.dst.shape
            columns = 2 * n if step.is_gated else min(n, _EPILOGUE_BLOCK)
            most = max(columns, _EPILOGUE_BLOCK)
            rows = min(m, most // columns)
            for part in blocks(step.dst.shape, (most // (rows * columns), rows, columns)):
                sums = read(step.src)[part] if step.src else None
                finish(step, sums, part, slots, *scalars_of(step, slots))
        case Mirror():
            (matrix,) = read(step.dst)
            for index, row in enumerate(matrix):
                matrix[:index, index] = row[:index].conj() if step.conjugates else row[:index]
                row[index] = row[index].real if step.conjugates else row[index]
        case MaxExponent():
            values = read(step.src)
            exponents = np.frexp(values)[1] - (read(step.minus)[:, None, :] if step.minus else 0)
            counts = np.isfinite(values) & (values != 0)
            read(step.dst)[...] = exponents.max(axis=2, where=counts, initial=NO_EXPONENT)
        case Balance():
            shifts = (read(step.a) - read(step.b)) // 2
            read(step.a)[...], read(step.b)[...] = shifts, -shifts
        case UnpackInt4():
            tiles, dst = read(step.tiles), read(step.dst)
            places = read(step.order) if step.order else slice(None)
            rows = max(_EPILOGUE_BLOCK // tiles[0].size // COLUMNS, 1)
            for top in range(0, len(tiles), rows):
                lines = dst[top * COLUMNS : (top + rows) * COLUMNS]
                lines[:, places] = unpack(tiles[top : top + rows])[: len(lines), : dst.shape[1]]
        case ScaleBlocks():
            values = read(step.src).astype(np.float32)
            factors = read(step.scales).repeat(step.height, 1)[:, : values.shape[1]]
            for index in range(factors.shape[2]):
                start = index * SCALE_BLOCK
                values[..., start : start + SCALE_BLOCK] *= factors[..., [index]]
            _padded_write(read(step.dst), values)
        case Permute():
            read(step.dst)[...] = read(step.src)[..., read(step.order)]
        case Split():
            scale = SPLIT_EXPONENT - read(step.lines)[:, :, None] - read(step.shifts)[:, None, :]
            values = np.ldexp(read(step.src), scale)
            high = values.astype(np.float16)
            finite = np.isfinite(high)
            _padded_write(read(step.high[0]), np.where(finite, high, 0))
            vanished = (read(step.src) != 0) & (high == 0)
            _padded_write(read(step.high[1]), np.where(vanished, np.copysign(2.0**-24, high), high))
            _padded_write(read(step.low), np.where(finite, values - high, 0))


_TIMING_SECONDS = 0.2


class HostMemory:
    def __init__(self, nbytes: int) -> None:
        try:
            self._block = np.empty(nbytes + 256, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host has no {nbytes:,} bytes for scratch") from None
        self.address = round_up(self._block.ctypes.data, 256)


class Cpu:
    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def compile(self, step: KernelStep) -> list[Launch]:
        def launch(slots: Slots) -> None:
            # A GPU overflows to infinity without a word, and so do we.
            with np.errstate(all="ignore"):
                run(step, slots)

        return [PythonCall(launch)]

    def scratch(self, nbytes: int, stream: int) -> Memory:
        return HostMemory(nbytes)

    def seconds(self, work: Callable[[int], None]) -> float:
        times: list[float] = []
        while sum(times) < _TIMING_SECONDS and len(times) < 25:
            start = time.perf_counter()
            work(0)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


CPU = Cpu()
