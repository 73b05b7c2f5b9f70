"""The steps that a plan is made of. They are plain data, so any device can run them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gemm_core.runtime.executable import Slot, slot_of
from gemm_core.spec import GemmSpec
from gemm_core.spec.dtypes import Number
from gemm_core.spec.operands import OPERANDS
from gemm_core.spec.regions import Region, Regions


class Multiply(NamedTuple):
    """One GEMM by a backend. `alpha` and `beta` are numbers, or the names of the caller's."""

    spec: GemmSpec
    operands: Regions
    alpha: int | str = "alpha"
    beta: int | str = "beta"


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

    All regions have dst's shape (batch, m, n), but for swiglu the others are twice as wide as dst.
    `vectors` has the operands that there are, by name, and may have the int32 a_exponents and
    b_exponents, which undo what `Split` scaled. dst is read only if beta is not zero.
    """

    src: Region | None
    dst: Region
    vectors: Regions
    activation: str | None = None
    alpha: int | str = "alpha"
    beta: int | str = "beta"

    @property
    def is_gated(self) -> bool:
        return self.activation == "swiglu"


class Mirror(NamedTuple):
    """Copies what lies below the diagonal of one matrix to its place above it.

    If it `conjugates`, the diagonal becomes real.
    """

    dst: Region
    conjugates: bool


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

    An infinity times zero would be NaN. So only the second `high`, which meets no low half, gets
    what is not finite, and there a value that would vanish becomes float16's smallest instead.
    """

    src: Region
    lines: Region
    shifts: Region
    high: tuple[Region, Region]
    low: Region


class UnpackInt4(NamedTuple):
    """dst[j, i] = the value in column j and row i of some of an Int4Matrix's tiles.

    With an `order`, it goes to dst[j, order[i]].
    """

    tiles: Region
    group: int
    dst: Region
    order: Region | None = None


class ScaleBlocks(NamedTuple):
    """dst[0, i, j] = src[0, i, j] * scales[0, i // height, j // 128]. Padding becomes zero."""

    src: Region
    scales: Region
    height: int
    dst: Region


class Permute(NamedTuple):
    """dst[0, i, j] = src[0, i, order[j]]."""

    src: Region
    order: Region
    dst: Region


KernelStep = (
    Copy | CopyPair | Fill | Epilogue | Mirror | MaxExponent | Balance | Split
    | UnpackInt4 | ScaleBlocks | Permute
)  # fmt: skip
Step = Multiply | KernelStep


def row_major_slots(step: Multiply) -> dict[str, Slot]:
    """Its operands, by the names that they have once its spec is read in the row layout."""
    is_mirrored = step.spec.layout == "col"
    return {
        OPERANDS[name].mirror if is_mirrored else name: slot_of(region)
        for name, region in step.operands.items()
    }


def bias_stride(step: Multiply) -> int:
    """The elements from one group's bias to the next."""
    return step.operands["bias"].strides[0] if step.spec.grouped and step.spec.bias else 0


def regions_in(part: object) -> Iterator[Region]:
    """Those of a step, or of any part of one."""
    if isinstance(part, Region):
        yield part
    elif isinstance(part, tuple | dict):
        for each in part.values() if isinstance(part, dict) else part:
            yield from regions_in(each)


def scalars_of(step: Multiply | Epilogue, slots: Mapping[str, Any]) -> list[Number]:
    return [slots[each] if isinstance(each, str) else each for each in (step.alpha, step.beta)]
