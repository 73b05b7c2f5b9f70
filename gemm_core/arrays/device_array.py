"""A small GPU array, for people who have no framework."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from gemm_core import registry
from gemm_core.arrays import dlpack
from gemm_core.arrays.adapter import READERS, Adapter, Operand, Reader
from gemm_core.arrays.host import NUMPY
from gemm_core.environment import parse_device
from gemm_core.errors import OperandError
from gemm_core.runtime.devices import Gpu
from gemm_core.spec.dtypes import DTYPES, dtype_name
from gemm_core.spec.regions import Region, as_numpy, packed_strides, raw_view


class _Storage:
    """Memory that is freed in the order of the default stream, unless others have its address."""

    shared = False

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu = gpu
        with gpu.activate(), gpu.outside_capture():
            self.memory = gpu.scratch(nbytes, 0)

    def share(self) -> None:
        """Others use streams of their own, so we wait for the GPU now, and again before freeing."""
        self.shared = True
        with self._gpu.activate():
            self._gpu.synchronize()

    def __del__(self) -> None:
        if self.shared:
            self._gpu.settle()


class DeviceArray:
    """An array in GPU memory, with undefined contents until it is written.

    Its work goes on the default stream unless a call names another. Other libraries can take it,
    without a copy, through DLPack or `__cuda_array_interface__`.
    """

    def __init__(
        self, shape: int | Iterable[int], dtype: Any, device: int | str | None = None
    ) -> None:
        try:
            extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
            name = dtype_name(dtype)
        except (TypeError, ValueError) as problem:
            raise OperandError(
                f"no DeviceArray has shape {shape!r} and type {dtype!r}: {problem}"
            ) from None
        kind, index = parse_device(device)
        if kind == "cpu" or min(extents, default=0) < 0:
            raise OperandError(f"no DeviceArray has shape {extents} on device {device or 'cuda'!r}")
        self._region = Region("a", 0, name, extents, packed_strides(extents))
        self._gpu = registry.gpus().device(index)
        self._storage = _Storage(self._gpu, self.nbytes)

    @classmethod
    def from_numpy(cls, array: Any, device: int | str | None = None) -> "DeviceArray":
        """Upload a host array."""
        source = NUMPY.read(array, "a")
        data = np.asarray(source.keepalive, order="C")
        result = cls(data.shape, source.region.dtype, device)
        with result._gpu.activate():
            result._gpu.upload(result._address, data.ctypes.data, data.nbytes, 0)
        return result

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """Wait for the GPU, and download."""
        data = np.empty(self.nbytes, np.uint8)
        with self._gpu.activate():
            self._gpu.synchronize()
            self._gpu.download(data.ctypes.data, self._address, self.nbytes, 0)
        return as_numpy(self._region, data.ctypes.data, data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._region.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self._region.dtype].numpy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def address(self) -> int:
        """The device address of the first element."""
        if not self._storage.shared:
            self._storage.share()
        return self._address

    @property
    def _address(self) -> int:
        return self._storage.memory.address

    @property
    def device(self) -> int:
        """The GPU's index."""
        return self._gpu.index

    @property
    def mT(self) -> "DeviceArray":
        """A view with the last two axes swapped."""
        if len(self.shape) < 2:
            raise OperandError(f"an array of shape {self.shape} has no two axes to swap")
        view = self.__copy__()
        view._region = self._region.transposed()
        return view

    def __copy__(self) -> "DeviceArray":
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__)
        return view

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot be pickled or deep-copied: use to_numpy()")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype.type.__module__ != "numpy":
            raise AttributeError(
                f"__cuda_array_interface__ has no name for {self.dtype}: use DLPack"
            )
        self._storage.share()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": tuple(stride * self.dtype.itemsize for stride in self._region.strides),
            "data": (self.address if self.nbytes else 0, False),
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place: use to_numpy() for a copy")
        self._storage.share()
        # NumPy builds the capsule, over an address that it never reads, and we relabel it. Its
        # deleter is in C, so a consumer may call it on any thread, and during shutdown.
        view: Any = raw_view(self._region, self._address, self._storage)
        versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
        capsule = view.__dlpack__(max_version=max_version) if versioned else view.__dlpack__()
        tensor, _ = dlpack.open_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = DTYPES[self._region.dtype].dlpack_code
        return capsule


class Exported:
    """A vector of int32 whose address has been taken. Its interface never waits for the GPU."""

    def __init__(self, words: DeviceArray) -> None:
        self._words = words
        data = words.address, False
        self.__cuda_array_interface__ = dict(version=2, shape=words.shape, typestr="<i4", data=data)


class DeviceArrayAdapter(Adapter):
    waits = False

    def read(self, array: DeviceArray, name: str) -> Operand:
        region = array._region._replace(buffer=name)
        return Operand(region, array._address, array.device, self, array, stream=0)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: int | None) -> Any:
        return DeviceArray(shape, dtype, device)

    def finish(self, result: Any, like: Any, transposed: bool) -> Any:
        return result.mT if transposed else result


def _peek(array: DeviceArray) -> tuple[Any, ...]:
    _, _, name, shape, strides, _, _ = array._region
    dtype = DTYPES[name]
    return array._address, dtype.cuda_code, array.device, dtype.size, dtype.size, shape, strides


DEVICE_ARRAYS = DeviceArrayAdapter()
READERS[DeviceArray] = Reader(None, _peek)
