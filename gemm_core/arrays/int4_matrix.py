"""Int4Matrix: 4-bit weights, packed once for our kernels."""

from math import gcd
from typing import Any, cast

import numpy as np

from gemm_core import registry
from gemm_core.arrays.adapter import Adapter, Operand
from gemm_core.arrays.checkpoints import Codes, read_awq, read_gptq, rounded
from gemm_core.arrays.device_array import DeviceArray
from gemm_core.arrays.lookup import ADAPTERS, adapter_for, as_int32
from gemm_core.environment import parse_device
from gemm_core.errors import OperandError
from gemm_core.runtime import interpreter
from gemm_core.runtime.executable import Executable
from gemm_core.runtime.steps import UnpackInt4
from gemm_core.spec import int4
from gemm_core.spec.dtypes import REALS, dtype_name
from gemm_core.spec.int4 import Array, Packing
from gemm_core.spec.regions import Region, as_numpy, byte_range

_FORMAT_VERSION = 1


def _read(array: Any, name: str) -> Operand:
    array = array.detach() if hasattr(array, "detach") else array
    return adapter_for(array, name).read(array, name)


def _on_host(operand: Operand) -> Array:
    if operand.device is None:
        values = as_numpy(operand.region, operand.address, operand)
    else:
        (low, high), gpu = byte_range(operand.region), registry.gpus().device(operand.device)
        data = np.empty(high - low, np.uint8)
        with gpu.activate():
            gpu.synchronize()
            gpu.download(data.ctypes.data, operand.address + low, len(data), 0)
        values = as_numpy(operand.region, data.ctypes.data - low, data)
    return -values if operand.region.neg else values


class Int4Matrix:
    """A k x n matrix of 4-bit weights, to be `b` in `gemm`. It never changes.

    Make one with `quantize`, `from_gptq` or `from_awq`. It lies where their arrays did.
    """

    _packing: Packing
    _group: int | None
    _dtype: str
    _words: Any
    # By the type of the other operand: the words as an array of that type.
    _views: dict[type, Any]
    # An array of the kind that it was made from.
    _like: Any

    def __init__(self) -> None:
        raise OperandError("make an Int4Matrix with quantize, from_gptq or from_awq")

    @classmethod
    def quantize(cls, weight: Any, group: int | None = 128) -> "Int4Matrix":
        """Round a k x n matrix. Each `group` rows of a column share a scale and a zero.

        `group` is a multiple of 32, or None for whole columns.
        """
        source = _read(weight, "weight")
        if source.region.dtype not in REALS:
            raise OperandError(f"the weight is {source.region.dtype}: give {' or '.join(REALS)}")
        return cls._packed(rounded(_on_host(source), group), source)

    @classmethod
    def from_gptq(
        cls, qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, v2: bool = False
    ) -> "Int4Matrix":
        """From a 4-bit GPTQ layer. `v2` is for the checkpoint format "gptq_v2"."""
        given = _read(qweight, "qweight"), _read(qzeros, "qzeros"), _read(scales, "scales")
        groups = None if g_idx is None else _on_host(_read(as_int32(g_idx, "g_idx"), "g_idx"))
        words, zeros, factors = map(_on_host, given)
        return cls._packed(read_gptq(words, zeros, factors, groups, v2), given[2])

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any) -> "Int4Matrix":
        """From an AWQ layer of the version "gemm"."""
        given = _read(qweight, "qweight"), _read(qzeros, "qzeros"), _read(scales, "scales")
        return cls._packed(read_awq(*map(_on_host, given)), given[2])

    @classmethod
    def _packed(cls, plain: Codes, source: Operand) -> "Int4Matrix":
        # A longer group repeats its scale and its zero.
        (k, n), stored = plain.codes.shape, gcd(plain.group or 0, int4.DEPTH)
        rows = np.arange(0, k, stored) // (plain.group or k)
        packing = Packing(k, n, stored, plain.order is not None)
        words = int4.pack(plain.codes, plain.scales[rows], plain.zeros[rows], packing).reshape(-1)
        words = words if plain.order is None else np.concatenate((words, plain.order))
        dtype = source.region.dtype if source.region.dtype in REALS else "float32"
        matrix = object.__new__(cls)._fill(packing, plain.group, dtype, words, source.device)
        like = source.adapter.empty(source.array, (1,), "int32", source.device)
        matrix._like = source.adapter.finish(like, source.array, False)
        return matrix

    def _fill(
        self, packing: Packing, group: int | None, dtype: str, words: Array, device: int | None
    ) -> "Int4Matrix":
        self._packing, self._group, self._dtype, self._views = packing, group, dtype, {}
        self._like = self._words = (
            words if device is None else DeviceArray.from_numpy(words, device)
        )
        # Taking a DeviceArray's address makes it ready for any stream, until it is freed.
        self._address = words.ctypes.data if device is None else self._words.address
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """(k, n)."""
        return self._packing.k, self._packing.n

    @property
    def group(self) -> int | None:
        """The rows that share a scale, or None for whole columns."""
        return self._group

    @property
    def nbytes(self) -> int:
        return 4 * self._packing.words

    @property
    def device(self) -> int | None:
        """The GPU's index, or None on the host."""
        return self._words.device if isinstance(self._words, DeviceArray) else None

    def to(self, device: Any) -> "Int4Matrix":
        """The same matrix on "cpu", "cuda" or "cuda:1", or on another matrix's `device`."""
        kind, index = parse_device(device)
        index = registry.gpus().device(index).index if kind == "cuda" else None
        if index == self.device:
            return self
        moved = object.__new__(type(self))
        return moved._fill(self._packing, self._group, self._dtype, self._host_words(), index)

    def dequantize(self, dtype: Any = None, *, like: Any = None) -> Any:
        """Its values, by default in the type and the kind of the array that it was made from.

        `like` is an array of the kind to return. After `to` or a pickle, the default is NumPy's
        or a `DeviceArray`.
        """
        try:
            name = dtype_name(self._dtype if dtype is None else dtype)
        except ValueError as problem:
            raise OperandError(f"dtype: {problem}") from None
        model = _read(self._like if like is None else like, "like")
        if name not in REALS:
            raise OperandError(f"dtype is {name}, but an Int4Matrix becomes {' or '.join(REALS)}")
        if model.device != self.device:
            raise OperandError(f"like is not on the device of {self!r}: move one of them")
        (k, n), adapter = self.shape, model.adapter
        gpu = None if self.device is None else registry.gpus().device(self.device)
        with (device := gpu or registry.cpu()).activate():
            array = adapter.empty(model.array, (n, k), name, self.device)
            out, packing = _read(array, "out"), self._packing
            step = UnpackInt4(packing.tiles, packing.group, out.region, packing.order)
            slots = {"b": self._address, "out": out.address, "stream": out.stream or 0}
            interpreter.run(Executable(tuple(device.compile(step))), gpu, slots)
            if gpu and adapter.waits:
                gpu.synchronize(out.stream or 0)
        return adapter.finish(array, model.array, True)

    def __repr__(self) -> str:
        return f"Int4Matrix(shape={self.shape}, group={self.group}, device={self.device})"

    def _host_words(self) -> Array:
        return cast(Array, self._words if self.device is None else self._words.to_numpy())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int4Matrix":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION, "packing": tuple(self._packing), "group": self._group,
            "dtype": self._dtype, "words": self._host_words().tobytes(), "device": self.device,
        }  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It returns to its GPU if this machine has that one, and else stays on the host."""
        if state["version"] != _FORMAT_VERSION:
            raise OperandError("this Int4Matrix was stored by a later gemm-core: upgrade")
        device, words = state["device"], np.frombuffer(state["words"], np.int32).copy()
        device = device if device is not None and device < registry.gpus().count() else None
        self._fill(Packing(*state["packing"]), state["group"], state["dtype"], words, device)


def words_beside(a: Any, b: Int4Matrix) -> tuple[Any, Packing]:
    """b as the C extension can read it, which takes all of a call's arrays to be of one kind."""
    if (view := b._views.get(type(a))) is None:
        # A kind's adapter is known once a call has had one.
        adapter = ADAPTERS.get(type(a))
        if adapter is None or (view := adapter.view_of(b._words)) is None:
            return b, b._packing
        b._views[type(a)] = view
    return view, b._packing


class Int4Adapter(Adapter):
    waits = False

    def read(self, array: Int4Matrix, name: str) -> Operand:
        if name != "b":
            raise OperandError(f"{name} is an Int4Matrix, which can only be b in gemm")
        region = Region(name, 0, "int32", (array._packing.words,), (1,))
        return Operand(region, array._address, array.device, self, array, packing=array._packing)


ADAPTERS[Int4Matrix] = Int4Adapter()
