"""Regions as addresses: their extent, whether two overlap, and NumPy views of them."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from gemm_core.dtypes import DTYPES
from gemm_core.steps import Region

_OVERLAP_EFFORT = 100_000


class _Exporter:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def raw_view(region: Region, address: int, owner: object = None) -> np.ndarray[Any, Any]:
    """The region's elements as bit patterns. `address` is that of its buffer."""
    size = DTYPES[region.dtype].size
    interface = {
        "version": 3,
        "shape": region.shape,
        "typestr": "<c16" if size == 16 else f"<u{size}",
        "strides": tuple([stride * size for stride in region.strides]),
        # NumPy refuses a null address, which is what empty arrays often have.
        "data": (address + region.offset or size, False),
    }
    return np.asarray(_Exporter(interface, owner))


def as_numpy(region: Region, address: int, owner: object = None) -> np.ndarray[Any, Any]:
    """A view of what is stored in host memory: `conj` and `neg` are not applied."""
    return raw_view(region, address, owner).view(DTYPES[region.dtype].numpy)


def byte_range(region: Region) -> tuple[int, int]:
    """Its first byte and the one after its last, relative to its first element."""
    if 0 in region.shape:
        return 0, 0
    low = high = 0
    for extent, stride in zip(region.shape, region.strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    size = DTYPES[region.dtype].size
    return low * size, (high + 1) * size


def overlap(one: Region, one_address: int, other: Region, other_address: int) -> bool:
    """Whether they share a byte. Two blocks of one matrix do not, though their ranges cross."""
    (low, high), (other_low, other_high) = byte_range(one), byte_range(other)
    if (
        one_address + low >= other_address + other_high
        or other_address + other_low >= one_address + high
    ):
        return False
    try:
        views = raw_view(one, one_address), raw_view(other, other_address)
        return bool(np.shares_memory(*views, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(region: Region) -> bool:
    """Whether two indices may name one element, as in a broadcast view."""
    if 0 in region.shape:
        return False
    reach = 1
    for stride, extent in sorted(zip(map(abs, region.strides), region.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += (extent - 1) * stride
    return False


def broadcast(region: Region, shape: tuple[int, ...]) -> Region | None:
    """The region stretched to `shape` by NumPy's rules, or None if it cannot be."""
    added = len(shape) - len(region.shape)
    if added < 0:
        return None
    strides = [0] * added
    for extent, stride, wanted in zip(region.shape, region.strides, shape[added:], strict=True):
        if extent not in (1, wanted):
            return None
        strides.append(stride if extent == wanted else 0)
    return region._replace(shape=shape, strides=tuple(strides))


def blocks(shape: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    return product(
        *(
            [slice(start, start + size) for start in range(0, extent, size)]
            for extent, size in zip(shape, sizes, strict=True)
        )
    )
