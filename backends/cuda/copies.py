"""Chooses and sets up the kernel for a copy."""

from math import prod

from gemm_core.backends.cuda.launcher import Launcher, pieces
from gemm_core.backends.cuda.nvrtc import KERNELS_FOLDER, THREADS, Kernel
from gemm_core.runtime.executable import Call, Launch, Size, Word, slot_of
from gemm_core.runtime.steps import Copy, CopyPair
from gemm_core.spec.dtypes import DTYPES
from gemm_core.spec.regions import SCRATCH, Region, byte_range

_SOURCE = KERNELS_FOLDER / "copy.cu"
_CHUNK = 16
_TILE = 64
_SHORTEST_LINE = 16  # Below this, the kernels for long lines would leave most threads idle.
_MOST_BLOCKS = 2**20
_BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "complex128"}


def _arranged(copy: Copy) -> Copy:
    """The same copy, with the axes in the order that dst is stored, merged, and three at least."""
    src, dst = copy
    axes: list[tuple[int, int, int, int]] = []
    for axis in sorted(
        zip(src.shape, dst.shape, src.strides, dst.strides, strict=True),
        key=lambda each: -abs(each[3]),
    ):
        used, extent, src_stride, dst_stride = axis
        if extent == 1:
            continue
        whole = used == extent and not isinstance(extent, Size)
        if axes and whole and axes[-1][2:] == (extent * src_stride, extent * dst_stride):
            outer = axes.pop()
            axis = outer[0] * extent, outer[1] * extent, src_stride, dst_stride
        axes.append(axis)
    used_shape, shape, src_strides, dst_strides = zip(
        *[(1, 1, 0, 0)] * (3 - len(axes)), *axes, strict=True
    )
    return Copy(
        src._replace(shape=used_shape, strides=src_strides),
        dst._replace(shape=shape, strides=dst_strides),
    )


def _moves_bits(copy: Copy) -> bool:
    return copy.src.dtype == copy.dst.dtype and not (copy.src.conj or copy.src.neg)


def _along_lines(copy: Copy, src_axis: int) -> bool:
    """Whether dst's lines are contiguous, and src is contiguous along `src_axis`."""
    src, dst = copy
    return (
        _moves_bits(copy)
        and len(dst.shape) == 3
        and src.shape[0] == dst.shape[0]
        and src.strides[src_axis] == dst.strides[2] == 1
        and prod(dst.shape) < 2**30
    )


def _copy_lines(launcher: Launcher, copies: list[Copy]) -> Call:
    size = DTYPES[copies[0].dst.dtype].size
    fields: list[Word] = []
    blocks = 0
    for src, dst in copies:
        # A line that starts inside a chunk may reach into one more.
        chunks = pieces(dst.shape[2] * size, _CHUNK) + (not _starts_aligned(dst, size))
        total = dst.shape[0] * dst.shape[1] * chunks
        fields += slot_of(src), slot_of(dst)
        fields += [stride * size for stride in (*src.strides[:2], *dst.strides[:2])]
        fields += src.shape[1], src.shape[2] * size, dst.shape[1], dst.shape[2] * size
        fields += *byte_range(src), chunks, total, blocks
        blocks += pieces(total, THREADS)
    kernel = Kernel(_SOURCE, f"copy_lines<{_BITS[min(size, 8)]}, {len(copies)}>")
    return launcher.launch(kernel, blocks, fields)


def _starts_aligned(dst: Region, size: int) -> bool:
    """Only scratch has an address that is known beforehand."""
    moves = (dst.offset, dst.strides[0] * size, dst.strides[1] * size)
    return dst.buffer == SCRATCH and not any(move % _CHUNK for move in moves)


def _transpose(launcher: Launcher, copy: Copy) -> Call:
    src, dst = copy
    down, across = (pieces(extent, _TILE) for extent in dst.shape[1:])
    strides = (src.strides[0], src.strides[2], *dst.strides[:2])
    fields: tuple[Word, ...] = (
        slot_of(src),
        slot_of(dst),
        *strides,
        *src.shape[1:],
        *dst.shape[1:],
        down,
        across,
    )
    kernel = Kernel(_SOURCE, f"transpose<{_BITS[DTYPES[dst.dtype].size]}>")
    return launcher.launch(kernel, int(dst.shape[0]) * down * across, fields)


def _convert(launcher: Launcher, copy: Copy) -> Call:
    src, dst = copy
    total = prod(dst.shape)
    types = [_BITS[DTYPES[dst.dtype].size]] * 2 if _moves_bits(copy) else [src.dtype, dst.dtype]
    instance = (
        f"convert<{types[0]}, {types[1]}, {len(dst.shape)}, {'u32' if total < 2**31 else 'u64'}>"
    )
    axes = (*src.shape, *dst.shape, *src.strides, *dst.strides)
    fields: tuple[Word, ...] = (slot_of(src), slot_of(dst), total, src.conj, src.neg, *axes)
    blocks = min(pieces(total, THREADS), _MOST_BLOCKS)
    return launcher.launch(Kernel(_SOURCE, instance), blocks, fields)


def _copy(launcher: Launcher, copy: Copy) -> Call:
    if _along_lines(copy, 2):
        return _copy_lines(launcher, [copy])
    small = DTYPES[copy.dst.dtype].size <= 8  # A tile must fit in shared memory.
    if small and _along_lines(copy, 1) and min(copy.dst.shape[1:]) >= _SHORTEST_LINE:
        return _transpose(launcher, copy)
    return _convert(launcher, copy)


def copy_launches(step: Copy | CopyPair, launcher: Launcher) -> list[Launch]:
    copies = [_arranged(copy) for copy in (step if isinstance(step, CopyPair) else (step,))]
    sizes = {DTYPES[copy.dst.dtype].size for copy in copies}
    if len(sizes) == 1 and all(_along_lines(copy, 2) for copy in copies):
        return [_copy_lines(launcher, copies)]
    return [_copy(launcher, copy) for copy in copies]
