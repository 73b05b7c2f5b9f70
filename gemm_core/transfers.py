"""Takes host arrays to a GPU and back, with a plain upload and download."""

from math import prod

import numpy as np

from gemm_core.dtypes import DTYPES
from gemm_core.memory import byte_range, raw_view
from gemm_core.protocols import Gpu, Memory
from gemm_core.steps import Region, packed_strides


def _distinct(region: Region) -> Region:
    """With each broadcast axis cut to one element."""
    axes = zip(region.shape, region.strides, strict=True)
    return region._replace(
        shape=tuple(extent if stride else min(extent, 1) for extent, stride in axes)
    )


def _is_dense(region: Region) -> bool:
    return byte_range(region) == (0, prod(_distinct(region).shape) * DTYPES[region.dtype].size)


def travelling_layout(region: Region) -> Region:
    """How a host array lies on the GPU: as it does on the host, unless that has gaps."""
    if _is_dense(region):
        return region
    packed = packed_strides(_distinct(region).shape)
    strides = [step if stride else 0 for step, stride in zip(packed, region.strides, strict=True)]
    return region._replace(strides=tuple(strides))


def upload(gpu: Gpu, region: Region, address: int, layout: Region, memory: Memory) -> None:
    nbytes = byte_range(layout)[1]
    if layout == region:
        gpu.upload(memory.address, address, nbytes, 0)
        return
    staging = np.empty(nbytes, np.uint8)
    raw_view(_distinct(layout), staging.ctypes.data)[...] = raw_view(_distinct(region), address)
    gpu.upload(memory.address, staging.ctypes.data, nbytes, 0)


def download(gpu: Gpu, region: Region, address: int, layout: Region, memory: Memory) -> None:
    nbytes = byte_range(layout)[1]
    if layout == region and _is_dense(region):
        gpu.download(address, memory.address, nbytes, 0)
        return
    # The gaps between the elements are not ours to write.
    staging = np.empty(nbytes, np.uint8)
    gpu.download(staging.ctypes.data, memory.address, nbytes, 0)
    raw_view(region, address)[...] = raw_view(layout, staging.ctypes.data)
