"""4-bit weights as plain arrays on the host: from GPTQ's and AWQ's tensors, or by rounding."""

from typing import NamedTuple

import numpy as np

from gemm_core.errors import OperandError
from gemm_core.spec.int4 import GROUPS, Array, level_scales

# The column that each of the eight fields of one of AWQ's words holds (AutoAWQ, packing_utils.py).
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
_GROUP_RULE = "groups must have a multiple of 32 rows, or be whole columns"


class Codes(NamedTuple):
    """The value at (i, j) is (codes[i, j] - zeros[g, j]) * scales[g, j], where g is i // group."""

    codes: Array
    scales: Array
    zeros: Array
    # None for whole columns.
    group: int | None
    # Where each row of codes belongs, unless that is where it stands.
    order: Array | None = None


def rounded(weight: Array, group: int | None) -> Codes:
    """To the nearest of 16 even steps that cover each group's values and 0."""
    if weight.ndim != 2 or not weight.size:
        raise OperandError(f"the weight has shape {weight.shape}: give a k x n matrix")
    group = int(group) if isinstance(group, np.integer) else group
    if group is not None and (type(group) is not int or group < 1 or group % GROUPS[0]):
        raise OperandError(f"group is {group!r}, but {_GROUP_RULE} (None)")
    size = group or len(weight)
    codes = np.empty(weight.shape, np.uint8)
    scales, zeros = np.empty((2, -(-len(weight) // size), weight.shape[1]), np.float32)
    for index, start in enumerate(range(0, len(weight), size)):
        with np.errstate(over="ignore"):
            values = weight[start : start + size].astype(np.float32)
        if not np.isfinite(values).all():
            raise OperandError("the weight has values that are not finite in float32")
        low, high = values.min(axis=0, initial=0), values.max(axis=0, initial=0)
        scales[index] = level_scales(high / 15 - low / 15)
        step = np.where(scales[index] > 0, scales[index], 1)
        zeros[index] = np.rint(-low / step).clip(0, 15)
        codes[start : start + size] = (np.rint(values / step) + zeros[index]).clip(0, 15)
    return Codes(codes, scales, zeros, group)


def _fields(words: Array, axis: int) -> Array:
    """Each word's eight, side by side along `axis`."""
    fields = [(words >> shift & 15).astype(np.uint8) for shift in range(0, 32, 4)]
    shape = [extent * (8 if index == axis else 1) for index, extent in enumerate(words.shape)]
    return np.stack(fields, axis + 1).reshape(shape)


def _group_sizes(qweight: Array, qzeros: Array, scales: Array, axis: int) -> list[int | None]:
    """Those that fit the tensors, equal groups first. qweight is packed along `axis`."""
    shapes = f"qweight has shape {qweight.shape}, qzeros {qzeros.shape} and scales {scales.shape}"
    if qweight.dtype != np.int32 or qzeros.dtype != np.int32 or scales.dtype.kind in "ic":
        raise OperandError(
            f"qweight is {qweight.dtype}, qzeros {qzeros.dtype} and scales {scales.dtype}: "
            "give int32, int32 and a real floating-point type"
        )
    fits = qweight.ndim == qzeros.ndim == scales.ndim == 2 and qweight.size and scales.size
    if fits:
        (groups, n), k = scales.shape, qweight.shape[0] * (8 if axis == 0 else 1)
        fits = 8 * qweight.size == k * n and (len(qzeros), 8 * qzeros.shape[1]) == scales.shape
    if not fits:
        packed = "(k / 8, n)" if axis == 0 else "(k, n / 8)"
        raise OperandError(f"{shapes}, but 4 bits need {packed}, (groups, n / 8) and (groups, n)")
    if not np.isfinite(scales.astype(np.float32)).all():
        raise OperandError("scales has values that are not finite")
    if groups == 1:
        return [None]
    # With one of the usual sizes, the last group may be short.
    usual = dict.fromkeys((k // groups, *(2**power for power in range(5, k.bit_length()))))
    sizes: list[int | None] = [
        size for size in usual if size and size % GROUPS[0] == 0 and -(-k // size) == groups
    ]
    if not sizes:
        raise OperandError(f"{shapes}, so {k} rows are in {groups} groups, but {_GROUP_RULE}")
    return sizes


def read_gptq(qweight: Array, qzeros: Array, scales: Array, g_idx: Array | None, v2: bool) -> Codes:
    sizes = _group_sizes(qweight, qzeros, scales, 0)
    # Version 1 stores each zero less one, so that its packer makes 15 of a 0.
    codes, zeros = _fields(qweight, 0), _fields(qzeros, 1) + (not v2) & 15
    k, group = len(codes), sizes[0]
    if g_idx is None:
        if len(sizes) > 1:
            raise OperandError(
                f"{k} rows make {len(scales)} groups of {sizes[0]}, or of {sizes[1]} with a short "
                f"last one: give g_idx, as in numpy.arange({k}) // group_size"
            )
        return Codes(codes, scales, zeros, group)
    if g_idx.shape != (k,):
        raise OperandError(
            f"g_idx has shape {g_idx.shape}, but qweight {qweight.shape} has {k} rows"
        )
    first = int((g_idx == 0).sum())
    group = first if first in sizes else group
    order = np.argsort(g_idx, kind="stable").astype(np.int32)
    if (g_idx[order] != np.arange(k) // (group or k)).any():
        raise OperandError(
            f"g_idx must put {group or k} rows into each of the groups 0 to {len(scales) - 1}, "
            f"as scales has shape {scales.shape}. Only the last may have fewer"
        )
    return Codes(codes[order], scales, zeros, group, None if (np.diff(order) > 0).all() else order)


def read_awq(qweight: Array, qzeros: Array, scales: Array) -> Codes:
    # AutoAWQ makes only equal groups.
    group, places = _group_sizes(qweight, qzeros, scales, 1)[0], np.argsort(_AWQ_COLUMNS)
    codes, zeros = (
        _fields(each, 1).reshape(len(each), -1, 8)[..., places].reshape(len(each), -1)
        for each in (qweight, qzeros)
    )
    return Codes(codes, scales, zeros, group)
