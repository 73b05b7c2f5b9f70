"""Finds the adapter for an array, without importing a framework that the caller has not."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gemm_core.arrays.adapter import Adapter, Glance, name_of
from gemm_core.arrays.device_array import DEVICE_ARRAYS, DeviceArray
from gemm_core.arrays.foreign import CUDA_INTERFACE, DLPACK
from gemm_core.arrays.host import NUMPY
from gemm_core.errors import OperandError
from gemm_core.steps import Buffer

# The module, its array classes, and our adapter.
_FRAMEWORKS = (
    ("torch", ("torch:Tensor",), "gemm_core.arrays.pytorch:TORCH"),
    ("cupy", ("cupy:ndarray",), "gemm_core.arrays.cupy_arrays:CUPY"),
    ("jax", ("jax:Array", "jax.core:Tracer"), "gemm_core.arrays.jax_arrays:JAX"),
)
_adapters: dict[type, Adapter] = {np.ndarray: NUMPY, DeviceArray: DEVICE_ARRAYS}
# By the type of `a`, for the types seen so far that have one.
GLANCES: dict[type, Callable[[Any, Any, Any], Glance | None] | None] = {np.ndarray: NUMPY.glance}


def adapter_for(array: Any, buffer: Buffer) -> Adapter:
    kind = type(array)
    if kind in _adapters:
        return _adapters[kind]
    for module, classes, name in _FRAMEWORKS:
        if sys.modules.get(module) and isinstance(array, tuple(map(pkgutil.resolve_name, classes))):
            adapter: Adapter = pkgutil.resolve_name(name)
            _adapters[kind] = adapter
            if adapter.glance:
                GLANCES[kind] = adapter.glance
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
        f"{name_of(buffer)} is a {kind.__name__}, not an array: give a NumPy, PyTorch, CuPy or "
        f"JAX array, a list, or anything with __dlpack__ or __cuda_array_interface__. {hint}"
    )
