"""What `gemm` does for arrays that have no memory yet: Dask's, and JAX's tracers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gemm_core import registry
from gemm_core.dispatch.arguments import Arguments, Operation, fitted, validate
from gemm_core.dispatch.lowering import lower
from gemm_core.dispatch.signature import MatmulParams, signature_of
from gemm_core.environment import HOST
from gemm_core.errors import OperandError
from gemm_core.planner.options import Options
from gemm_core.spec import GemmSpec, format_of, parse_op
from gemm_core.spec.operands import OPERANDS, SCALES
from gemm_core.spec.regions import packed_strides


def dummy(array: Any) -> Any:
    """A host array of the same shape and type that takes no memory, for the checks to read."""
    return np.broadcast_to(np.zeros((), array.dtype.newbyteorder("=")), array.shape)


def checked(
    arguments: Arguments, params: MatmulParams, options: Options
) -> tuple[Operation, GemmSpec]:
    """Checks now, on dummies, what would otherwise fail only when the work runs."""
    if options.backend is not None:
        registry.backend_named(options.backend)
    call = validate(arguments, options, None, params.out_dtype)
    signature = signature_of(call, params, options, HOST)
    packed = tuple(
        (region._replace(strides=packed_strides(region.shape)), alignment)
        for region, alignment in signature.operands
    )
    spec = lower(signature._replace(operands=packed, alpha_is_zero=False), params).spec
    if needed := format_of(spec):
        raise OperandError(f"{needed} need arrays that have memory: not Dask's, or JAX's tracers")
    alpha, beta = fitted("alpha", call.alpha, spec), fitted("beta", call.beta, spec)
    return call._replace(alpha=alpha, beta=beta), spec


def as_multiplied(array: Any, name: str, trans: Any) -> Any:
    """A vector is a row on the left, and a column on the right."""
    op = parse_op(trans)
    array = array.conj() if op == "C" and array.dtype.kind == "c" else array
    if array.ndim == 1:
        return array[None] if name == "a" else array[:, None]
    return array if op == "N" else array.swapaxes(-1, -2)


def finished(sums: Any, arrays: Mapping[str, Any], call: Operation) -> Any:
    """All that follows the product but the activation, in the arrays' own operations."""
    wide = sums.dtype
    for name in filter(arrays.__contains__, SCALES if call.alpha else ()):
        scale, is_down = arrays[name], OPERANDS[name].axes == "m"
        is_vector = scale.ndim < 2 or scale.size == 1 or not is_down
        sums = sums * (scale.reshape((-1, 1) if is_down else -1) if is_vector else scale)
    if call.alpha not in (0, 1):
        sums = sums * wide.type(call.alpha)
    if "bias" in arrays:
        sums = sums + arrays["bias"].reshape(-1).astype(wide)
    sums = sums[(..., *(0 if arrays[name].ndim == 1 else slice(None) for name in "ab"))]
    return sums + arrays["c"].astype(wide) * wide.type(call.beta) if call.beta else sums
