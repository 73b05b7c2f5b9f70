"""The steps that a plan is made of. They are plain data, so any device can run them."""

from enum import IntEnum
from typing import NamedTuple

from gemm_core.dtypes import DTYPES
from gemm_core.spec import GemmSpec


class Buffer(IntEnum):
    """Indexes the addresses of one call."""

    A = 0
    B = 1
    OUT = 2
    BIAS = 3
    A_SCALE = 4
    B_SCALE = 5
    C = 6
    SCRATCH = 7


class Region(NamedTuple):
    """A strided part of a buffer. `offset` is in bytes and `strides` are in elements.

    With `conj` or `neg`, the values are the conjugates or negatives of what is stored.
    """

    buffer: Buffer
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conj: bool = False
    neg: bool = False

    def block(self, starts: tuple[int, ...], shape: tuple[int, ...]) -> "Region":
        skipped = sum([start * stride for start, stride in zip(starts, self.strides, strict=True)])
        offset = self.offset + skipped * DTYPES[self.dtype].size
        return Region(self.buffer, offset, self.dtype, shape, self.strides, self.conj, self.neg)

    def runs_down(self) -> bool:
        """Whether neighbours in memory are rather in one column than in one row."""
        (rows, columns), (down, across) = self.shape[-2:], self.strides[-2:]
        return rows > 1 and (columns == 1 or abs(down) < abs(across))

    def transposed(self) -> "Region":
        """With the last two axes swapped."""
        (*batch, rows, columns), (*outer, down, across) = self.shape, self.strides
        shape, strides = (*batch, columns, rows), (*outer, across, down)
        return Region(self.buffer, self.offset, self.dtype, shape, strides, self.conj, self.neg)


class Multiply(NamedTuple):
    """One GEMM by a backend. An `alpha` or `beta` of None stands for the caller's."""

    spec: GemmSpec
    a: Region
    b: Region
    out: Region
    alpha: int | None = None
    beta: int | None = None
    bias: Region | None = None
    a_scale: Region | None = None
    b_scale: Region | None = None


class Copy(NamedTuple):
    """dst = src, converted to dst's type. Where dst is the larger, the rest becomes zero."""

    src: Region
    dst: Region


class CopyPair(NamedTuple):
    """Two copies that do not depend on each other, so that one launch may do both."""

    first: Copy
    second: Copy


class Fill(NamedTuple):
    """Sets a contiguous float32 region to one value."""

    dst: Region
    value: float


class Epilogue(NamedTuple):
    """dst = activation(alpha * a_scale * b_scale * src + beta * dst + bias), element by element.

    All regions have dst's shape (batch, m, n). Those that are None are left out. The exponents
    are int32, and undo what `Split` scaled. dst is read only if beta is not zero.
    """

    src: Region | None
    dst: Region
    bias: Region | None = None
    a_scale: Region | None = None
    b_scale: Region | None = None
    a_exponents: Region | None = None
    b_exponents: Region | None = None
    activation: str | None = None


# The exponent of a line with no finite, non-zero value: far below any real one.
NO_EXPONENT = -4096
# `Split` puts each line's largest value in [2^14, 2^15), the top of float16's range.
SPLIT_EXPONENT = 15


class MaxExponent(NamedTuple):
    """dst[b, i] = the largest exponent(src[b, i, j]) - minus[b, j], and at least NO_EXPONENT.

    The exponent is frexp's; zeros and non-finite values do not count. dst is contiguous.
    """

    src: Region
    minus: Region | None
    dst: Region


class Balance(NamedTuple):
    """Turns two contiguous vectors of exponents into shifts that cancel: a = (a - b) // 2 = -b."""

    a: Region
    b: Region


class Split(NamedTuple):
    """Writes x = src[b, i, j] * 2^(SPLIT_EXPONENT - lines[b, i] - shifts[b, j]) as float16 halves.

    Both `high` regions get float16(x) and `low` gets float16(x - high). Padding becomes zero.
    """

    src: Region
    lines: Region
    shifts: Region
    high: tuple[Region, Region]
    low: Region


Kernel = Copy | CopyPair | Fill | Epilogue | MaxExponent | Balance | Split
Step = Multiply | Kernel


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent or 1
    return tuple(reversed(strides))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Arena:
    """Lays regions out in the scratch buffer."""

    def __init__(self) -> None:
        self.size = 0

    def take(
        self, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> Region:
        strides = strides or packed_strides(shape)
        region = Region(Buffer.SCRATCH, self.size, dtype, shape, strides)
        span = max([extent * stride for extent, stride in zip(shape, strides, strict=True)])
        self.size += round_up(span * DTYPES[dtype].size, 256)
        return region


def matrix_regions(spec: GemmSpec) -> tuple[Region, Region, Region]:
    """A spec's a, b and out as they are multiplied: (batch, m, k), (batch, k, n), (batch, m, n)."""

    def region(
        buffer: Buffer, dtype: str, rows: int, cols: int, ld: int, stride: int, op: str
    ) -> Region:
        strides = (stride, ld, 1) if (spec.layout == "row") == (op == "N") else (stride, 1, ld)
        return Region(buffer, 0, dtype, (spec.batch, rows, cols), strides, op == "C")

    return (
        region(Buffer.A, spec.dtype, spec.m, spec.k, spec.lda, spec.stride_a, spec.trans_a),
        region(Buffer.B, spec.b_dtype, spec.k, spec.n, spec.ldb, spec.stride_b, spec.trans_b),
        region(Buffer.OUT, spec.out_dtype, spec.m, spec.n, spec.ldc, spec.stride_c, "N"),
    )


def vector_regions(spec: GemmSpec) -> tuple[Region | None, Region | None, Region | None]:
    """A spec's bias, a_scale and b_scale, each broadcast to out's shape."""
    shape = (spec.batch, spec.m, spec.n)
    bias = a_scale = b_scale = None
    if spec.bias:
        strides = (0, 0, 1) if spec.layout == "row" else (0, 1, 0)
        bias = Region(Buffer.BIAS, 0, spec.out_dtype, shape, strides)
    if spec.scaling:
        step = int(spec.scaling == "vector")
        a_scale = Region(Buffer.A_SCALE, 0, "float32", shape, (0, step, 0))
        b_scale = Region(Buffer.B_SCALE, 0, "float32", shape, (0, 0, step))
    return bias, a_scale, b_scale
