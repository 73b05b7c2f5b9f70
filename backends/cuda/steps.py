"""The launches of each step that is a kernel of ours."""

import struct
from collections.abc import Iterable, Iterator
from math import prod

from gemm_core.backends.cuda import driver
from gemm_core.backends.cuda.copies import copy_launches
from gemm_core.backends.cuda.launcher import Launcher, pieces
from gemm_core.backends.cuda.nvrtc import KERNELS_FOLDER, THREADS, Kernel
from gemm_core.runtime.executable import Call, Launch, Scalar, Slot, Word, slot_of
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
)
from gemm_core.spec.activations import ACTIVATIONS
from gemm_core.spec.operands import VECTORS
from gemm_core.spec.regions import Region

_EPILOGUE, _SPLIT, _UNPACK = (
    KERNELS_FOLDER / f"{name}.cu" for name in ("epilogue", "split", "unpack")
)
# In the order of epilogue.cu's fields.
_EPILOGUE_VECTORS = (*VECTORS, "a_exponents", "b_exponents")
_PER_THREAD = 8  # As in common.cuh.
_RUN = 32  # As in split.cu.
_SIDE = 32  # As in mirror.cu.


def launches_for(step: KernelStep, launcher: Launcher) -> list[Launch]:
    match step:
        case Copy() | CopyPair():
            return copy_launches(step, launcher)
        case Fill():
            return [_fill(step.dst, struct.pack("f", step.value))]
        case Epilogue():
            return [_epilogue(step, launcher)]
        case Mirror():
            return [_mirror(step, launcher)]
        case MaxExponent():
            return [_fill(step.dst, struct.pack("i", NO_EXPONENT)), _max_exponent(step, launcher)]
        case Balance():
            count = prod(step.a.shape)
            fields = tuple(_strided(each._replace(strides=(0, 0, 0)) for each in step))
            kernel = Kernel(_SPLIT, "balance")
            return [launcher.launch(kernel, pieces(count, THREADS), (*fields, count))]
        case Split():
            return [_split(step, launcher)]
        case UnpackInt4():
            return [_unpack_int4(step, launcher)]
        case ScaleBlocks():
            blocks, tiling = _tiling(step.dst.shape)
            kernel = Kernel(_UNPACK, f"scale_blocks<{step.src.dtype}, {step.height}>")
            fields = (*_strided((step.src, step.scales, step.dst)), *tiling, *step.src.shape[1:])
            return [launcher.launch(kernel, blocks, fields)]
        case Permute():
            blocks, tiling = _tiling(step.dst.shape)
            fields = (*_strided((step.src, step.dst)), *tiling, slot_of(step.order))
            return [launcher.launch(Kernel(_UNPACK, f"permute<{step.dst.dtype}>"), blocks, fields)]


def _fill(dst: Region, pattern: bytes) -> Call:
    (bits,), count = struct.unpack("I", pattern), prod(dst.shape)
    return driver.launch("cuMemsetD32Async", slot_of(dst), bits, count, Slot("stream"))


def _spread(vector: Region, axis: int) -> Region:
    """A (batch, length) region as a matrix that repeats it along `axis`."""
    shape, strides = list(vector.shape), list(vector.strides)
    shape.insert(axis, 1)
    strides.insert(axis, 0)
    return vector._replace(shape=tuple(shape), strides=tuple(strides))


def _strided(regions: Iterable[Region | None]) -> Iterator[Word]:
    """common.cuh's `Strided`, for each."""
    for region in regions:
        yield slot_of(region) if region else 0
        yield from region.strides if region else (0, 0, 0)


def _tiling(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The number of blocks, and common.cuh's `Tiling`."""
    batch, rows, columns = shape
    log_width = min((pieces(columns, _PER_THREAD) - 1).bit_length(), THREADS.bit_length() - 1)
    down, across = pieces(rows, THREADS >> log_width), pieces(columns, _PER_THREAD << log_width)
    return batch * down * across, (rows, columns, log_width, down, across)


def _epilogue(step: Epilogue, launcher: Launcher) -> Call:
    dst, terms = step.dst, [step.src, *map(step.vectors.get, _EPILOGUE_VECTORS)]
    starts = (0, dst.shape[-1])[: 1 + step.is_gated]
    regions = [
        dst,
        *(each and each.block((0, 0, at), dst.shape) for at in starts for each in terms),
    ]
    if dst.runs_down():
        regions, dst = [each and each.transposed() for each in regions], dst.transposed()
    blocks, tiling = _tiling(dst.shape)
    kernel = Kernel(_EPILOGUE, f"epilogue<{(step.src or dst).dtype}, {dst.dtype}, {len(starts)}>")
    activation = (None, *ACTIVATIONS).index(step.activation)
    fields = (*_strided(regions), *tiling, activation, 2 * SPLIT_EXPONENT)
    scalars = Scalar(step.alpha, "complex128"), Scalar(step.beta, "complex128")
    return launcher.launch(kernel, blocks, (*fields, *scalars))


def _mirror(step: Mirror, launcher: Launcher) -> Call:
    dst, side = step.dst, step.dst.shape[-1]
    kernel = Kernel(KERNELS_FOLDER / "mirror.cu", f"mirror<{dst.dtype}, {step.conjugates:d}>")
    across = pieces(side, _SIDE)
    return launcher.launch(kernel, across**2, (*_strided([dst]), side, across))


def _unpack_int4(step: UnpackInt4, launcher: Launcher) -> Call:
    tiles, group, dst, order = step
    count = prod(tiles.shape[:2])
    addresses = slot_of(tiles), slot_of(dst), slot_of(order) if order else 0
    fields = (*addresses, tiles.strides[0], tiles.shape[1], count, *dst.shape, dst.strides[0])
    kernel = Kernel(_UNPACK, f"unpack_int4<{dst.dtype}, {group}>")
    return launcher.launch(kernel, pieces(count, THREADS // 32), fields)


def _max_exponent(step: MaxExponent, launcher: Launcher) -> Call:
    batch, lines, length = step.src.shape
    # A thread reads _RUN values of a line; where lines are contiguous, a warp shares each one.
    team = 1 if step.src.runs_down() else 32
    runs = pieces(length, _RUN * team)
    regions = [step.src, step.minus and _spread(step.minus, 1), _spread(step.dst, 2)]
    fields = (*_strided(regions), batch, lines, length, runs, NO_EXPONENT)
    blocks = pieces(batch * lines * runs * team, THREADS)
    return launcher.launch(Kernel(_SPLIT, f"max_exponent<{team}>"), blocks, fields)


def _split(step: Split, launcher: Launcher) -> Call:
    regions = [step.src, _spread(step.lines, 2), _spread(step.shifts, 1), *step.high, step.low]
    if step.low.runs_down():
        regions = [each.transposed() for each in regions]
    blocks, tiling = _tiling(regions[-1].shape)
    fields = (*_strided(regions), *tiling, *regions[0].shape[1:], step.src.neg, SPLIT_EXPONENT)
    return launcher.launch(Kernel(_SPLIT, "split"), blocks, fields)
