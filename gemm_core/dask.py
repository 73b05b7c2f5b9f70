"""`gemm` on Dask arrays. This module is imported only once the caller has passed one."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gemm_core.dispatch.arguments import Arguments, is_number
from gemm_core.dispatch.launch import run_gemm
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.errors import OperandError
from gemm_core.lazy import as_multiplied, checked, dummy, finished
from gemm_core.planner.options import Options
from gemm_core.spec import is_gated
from gemm_core.spec.activations import activate
from gemm_core.spec.dtypes import DTYPES, FIRST_WRAPPING_K, sum_dtype


def _product(a: Any, b: Any, params: MatmulParams, options: Options, dtype: Any) -> Any:
    """One pair of blocks, on the worker's own device, with an axis for k's block."""
    block = run_gemm(Arguments({"a": a, "b": b}), params, options)
    return block.astype(dtype, copy=False)[..., None, :]


def _as_dask(name: str, value: Any) -> Any:
    if value is None or is_number(value) or isinstance(value, list | tuple):
        return value
    if not isinstance(value, da.Array) and not hasattr(value, "__array_function__"):
        raise OperandError(f"{name} is a {type(value).__name__}: give a Dask, NumPy or CuPy array")
    array = value if isinstance(value, da.Array) else da.from_array(value)
    if np.isnan(array.shape).any():
        raise OperandError(f"{name} has chunks of unknown size: call {name}.compute_chunk_sizes()")
    return array


def _dummy(value: Any) -> Any:
    if not isinstance(value, da.Array):
        return value
    # Masked blocks must still look masked, so that they are refused.
    is_masked = isinstance(value._meta, np.ma.MaskedArray)
    return np.ma.masked_array(dummy(value)) if is_masked else dummy(value)


def lazy_gemm(arguments: Arguments, params: MatmulParams, options: Options) -> Any:
    if arguments.arrays["out"] is not None or arguments.stream is not None:
        raise OperandError(
            "a Dask result is lazy, so it takes no out and no stream: use c, and dask.array.store"
        )
    given = {name: _as_dask(name, value) for name, value in arguments.arrays.items()}

    dummies = {name: _dummy(value) for name, value in given.items()}
    call, spec = checked(arguments._replace(arrays=dummies), params, options)
    arrays = {
        name: given[name] if isinstance(given[name], da.Array) else da.from_array(operand.array)
        for name, operand in call.operands.items()
    }

    a = as_multiplied(arrays["a"], "a", params.trans_a)
    b = as_multiplied(arrays["b"], "b", params.trans_b)
    if options.batch_invariant and spec.out_dtype != "int32":
        # Dask's own choice of chunks along k, and its order of adding them, follow a's size.
        a, b = a.rechunk({-1: -1}), b.rechunk({-2: -1})
    wide = DTYPES[sum_dtype(spec.out_dtype)].numpy
    exact = spec.dtype == "int8" and max(a.chunks[-1]) < FIRST_WRAPPING_K
    block_dtype = "int32" if exact else spec.out_dtype if spec.compute == "fp16" else wide.name
    compute = None if spec.dtype == "int8" else spec.compute
    multiply = partial(
        _product,
        params=MatmulParams(out_dtype=block_dtype, compute=compute, algo=params.algo),
        options=options,
        dtype=wide,
    )
    # Batch axes line up from the right. Dask cuts the chunks of k anew where a's and b's differ.
    batch = tuple(f"batch{axis}" for axis in range(max(a.ndim, b.ndim) - 2))
    pieces = da.blockwise(
        multiply, (*batch, "m", "k", "n"),
        a, (*batch[len(batch) + 2 - a.ndim :], "m", "k"),
        b, (*batch[len(batch) + 2 - b.ndim :], "k", "n"),
        adjust_chunks={"k": 1}, dtype=wide, token="gemm",
        meta=np.empty_like(a._meta, wide, shape=(0,) * (len(batch) + 3)),
    )  # fmt: skip
    total = pieces.sum(axis=-2, dtype=wide)
    total = finished(total if call.alpha else da.zeros_like(total), arrays, call)
    if is_gated(spec):
        half = spec.n // 2
        total = total[..., :half].map_blocks(activate, "silu", meta=total._meta) * total[..., half:]
    elif spec.activation:
        total = total.map_blocks(activate, spec.activation, meta=total._meta)
    return total.astype(DTYPES[spec.out_dtype].numpy)
