"""Finds the adapter for an array, without importing a framework that the caller has not."""

import pkgutil
import sys
from typing import Any

import numpy as np

from gemm_core.arrays.adapter import Adapter
from gemm_core.arrays.device_array import DEVICE_ARRAYS, DeviceArray
from gemm_core.arrays.foreign import CUDA_INTERFACE, DLPACK
from gemm_core.arrays.host import NUMPY
from gemm_core.errors import OperandError
from gemm_core.spec.dtypes import INT32_MAX

# The module, its array classes, and our adapter.
_FRAMEWORKS = (
    ("torch", ("torch:Tensor",), "gemm_core.arrays.pytorch:TORCH"),
    ("cupy", ("cupy:ndarray",), "gemm_core.arrays.cupy_arrays:CUPY"),
    ("jax", ("jax:Array", "jax.core:Tracer"), "gemm_core.arrays.jax_arrays:JAX"),
)
ADAPTERS: dict[type, Adapter] = {np.ndarray: NUMPY, DeviceArray: DEVICE_ARRAYS}


def adapter_for(array: Any, name: str) -> Adapter:
    kind = type(array)
    if kind in ADAPTERS:
        return ADAPTERS[kind]
    for module, classes, location in _FRAMEWORKS:
        if sys.modules.get(module) and isinstance(array, tuple(map(pkgutil.resolve_name, classes))):
            adapter: Adapter = pkgutil.resolve_name(location)
            ADAPTERS[kind] = adapter
            return adapter
    if isinstance(array, np.ndarray | np.generic | list | tuple | memoryview):
        return NUMPY
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    if hasattr(array, "__cuda_array_interface__"):
        return CUDA_INTERFACE
    if hasattr(array, "__array_interface__"):
        return NUMPY
    hint = "For raw addresses, use plan(spec)." if isinstance(array, int) else "Try numpy.asarray."
    raise OperandError(
        f"{name} has type {kind.__name__}, which is not an array: give a NumPy, "
        "PyTorch, CuPy or JAX array, a list, or anything with __dlpack__ or "
        f"__cuda_array_interface__. {hint}"
    )


def as_int32(indices: Any, name: str) -> Any:
    """A framework's own cast of int64 needs no wait. The clamp keeps it from wrapping."""
    if isinstance(indices, list | tuple):
        try:
            indices = np.asarray(indices, None if indices else "int32")
        except (ValueError, TypeError, RuntimeError) as problem:
            raise OperandError(f"{name} is a list that makes no array: {problem}") from None
    dtype = str(getattr(indices, "dtype", "int32")).removeprefix("torch.")
    if dtype == "int64":
        clamped = indices.clip(-1, INT32_MAX)
        return clamped.int() if hasattr(clamped, "int") else clamped.astype("int32")
    if dtype != "int32":
        raise OperandError(f"{name} is {dtype}: give int32 or int64")
    return indices
