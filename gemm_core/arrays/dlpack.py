"""Reads and writes DLPack capsules. The layout is that of dlpack.h 1.3."""

import ctypes
from typing import Any

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own: those on ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: Any) -> tuple[Tensor, bool]:
    """The tensor inside, and whether writing to it changes the producer's array.

    The capsule is not consumed: it keeps the memory alive, and its own destructor lets go.
    """
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return Tensor.from_address(pointer), True
    if name != b"dltensor_versioned":
        raise BufferError(f"the capsule is named {name!r}")
    managed = _Versioned.from_address(pointer)
    if managed.major != 1:
        raise BufferError(f"the capsule is of DLPack {managed.major}, not 1")
    return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
