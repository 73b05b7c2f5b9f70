"""CuPy arrays. This module is imported only once the caller has passed one."""

from typing import Any

import cupy

from gemm_core.arrays.adapter import READERS, Adapter, Borrowed, Operand, Reader, unsupported_dtype
from gemm_core.arrays.device_array import DeviceArray, Exported
from gemm_core.arrays.foreign import gpu_region
from gemm_core.errors import OutOfMemoryError
from gemm_core.runtime.devices import Gpu, Memory
from gemm_core.spec.dtypes import DTYPES, supported_name


class CupyAdapter(Adapter):
    waits = False

    def read(self, array: Any, name: str) -> Operand:
        if not (dtype := supported_name(array.dtype)):
            raise unsupported_dtype(name, array.dtype, '{}.astype("float32")')
        data = array.data
        region = gpu_region(name, dtype, array.shape, array.strides)
        stream = self.current_stream(data.device_id)
        return Operand(region, data.ptr, data.device_id, self, array, stream=stream)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: int | None) -> Any:
        return cupy.empty(shape, DTYPES[dtype].numpy)

    def view_of(self, words: Any) -> Any:
        if not isinstance(words, DeviceArray):
            return words
        with cupy.cuda.Device(words.device):
            return cupy.asarray(Exported(words))

    def scratch(self, gpu: Gpu, nbytes: int, stream: int) -> Memory:
        # CuPy's pool would hand the block out again while a captured graph still uses it.
        if gpu.is_capturing(stream):
            return gpu.scratch(nbytes, stream)
        try:
            block = cupy.cuda.alloc(nbytes)
        except cupy.cuda.memory.OutOfMemoryError as problem:
            message = f"the GPU is full: CuPy has no {nbytes:,} bytes for scratch"
            raise OutOfMemoryError(message) from problem
        return Borrowed(block.ptr, block)

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)


def _peek(array: Any) -> tuple[Any, ...]:
    data, dtype = array.data, array.dtype
    return data.ptr, dtype.num, data.device_id, 1, dtype.itemsize, array.shape, array.strides


CUPY = CupyAdapter()
READERS[cupy.ndarray] = Reader(None, _peek, None, CUPY.current_stream)
