"""`gemm` on JAX's tracers. This module is imported only once the caller has passed one.

The product is a primitive, with rules for gradients and batching. On a GPU it lowers to a call of
the C runtime, on XLA's stream, and elsewhere to JAX's own product. XLA fuses what follows it.
"""

import hashlib
from collections.abc import Hashable
from functools import cache, partial
from math import prod
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from gemm_core import registry
from gemm_core.arrays.jax_arrays import JAX
from gemm_core.dispatch.arguments import Arguments
from gemm_core.dispatch.cache import Prepared, prepared_for
from gemm_core.dispatch.signature import MatmulParams, Signature
from gemm_core.errors import IncompatibleError, OperandError
from gemm_core.lazy import as_multiplied, checked, dummy, finished
from gemm_core.planner.options import Options
from gemm_core.runtime import native
from gemm_core.runtime.devices import Gpu
from gemm_core.runtime.interpreter import workspace_bytes
from gemm_core.spec import parse_op
from gemm_core.spec.alignment import ALIGNMENT
from gemm_core.spec.dtypes import DTYPES, FIRST_WRAPPING_K, FP8, sum_dtype
from gemm_core.spec.regions import Region, packed_strides, round_up


def _swiglu(sums: Any) -> Any:
    gate, up = jnp.split(sums, 2, axis=-1)
    return jax.nn.silu(gate) * up


_TARGET = "gemm_core"
_ACTIVATIONS = {
    None: lambda sums: sums,
    "relu": jax.nn.relu,
    "gelu_tanh": jax.nn.gelu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "swiglu": _swiglu,
}
_PRECISIONS = {"tf32": jax.lax.Precision.HIGH}
# By a product's bytecode: its key, the scratch that it needs, and what keeps it valid.
_offered: dict[Hashable, tuple[int, int, list[Prepared]]] = {}
_new_handle = cache(lambda index: registry.gpus().device(index).new_handle())

# a and b have the same batch axes. `params` has booleans for the transposes, and an out_dtype.
_product = Primitive("gemm")


def traced_gemm(arguments: Arguments, params: MatmulParams, options: Options) -> Any:
    if arguments.arrays["out"] is not None or arguments.stream is not None:
        raise OperandError("JAX's tracers take no out and no stream: use c, and the result")
    for name, scalar in (("alpha", arguments.alpha), ("beta", arguments.beta)):
        if isinstance(scalar, jax.core.Tracer):
            raise OperandError(f"{name} is traced: make it static, or scale the arrays by it")
    given = {name: each for name, each in arguments.arrays.items() if isinstance(each, jax.Array)}
    dummies = arguments.arrays | {name: dummy(each) for name, each in given.items()}
    call, spec = checked(arguments._replace(arrays=dummies), params, options)
    JAX.require_dtype(spec.out_dtype)
    arrays = {
        name: given[name] if name in given else jnp.asarray(operand.array)
        for name, operand in call.operands.items()
    }

    # Whatever follows the product sees unrounded sums.
    is_bare = arrays.keys() == {"a", "b"} and call.alpha == 1 and not spec.activation
    wide = spec.out_dtype if is_bare or spec.compute == "fp16" else sum_dtype(spec.out_dtype)
    exact = spec.dtype == "int8" and (spec.k < FIRST_WRAPPING_K or spec.compute == "int32")
    compute = None if spec.dtype == "int8" else spec.compute
    bare = MatmulParams(out_dtype="int32" if exact else wide, compute=compute, algo=spec.algo)
    sums = _multiply(arrays["a"], arrays["b"], params, bare, options).astype(wide)
    sums = finished(sums if call.alpha else jnp.zeros_like(sums), arrays, call)
    return _ACTIVATIONS[spec.activation](sums).astype(spec.out_dtype)


def _multiply(a: Any, b: Any, given: MatmulParams, params: MatmulParams, options: Options) -> Any:
    """Brings the batch axes into line. A transpose stays a flag, or XLA would copy the array."""
    turned_a, turned_b = (
        each.ndim > 1 and parse_op(op) != "N"
        for each, op in ((a, given.trans_a), (b, given.trans_b))
    )
    a, b = as_multiplied(a, "a", given.trans_a), as_multiplied(b, "b", given.trans_b)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if b.ndim == 2 < a.ndim:  # A batch that shares b is one product.
        a, batch, turned_a = a.reshape(prod(shape[:-1]), a.shape[-1]), (), False
    a, b = a.mT if turned_a else a, b.mT if turned_b else b
    a, b = (jnp.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))
    params = params._replace(trans_a=turned_a, trans_b=turned_b)
    # Only JAX's own product can be partitioned, and knows which gradients to sum over a mesh.
    is_sharded = not all(jax.typeof(each).sharding.mesh.empty for each in (a, b))
    product = _by_jax if is_sharded else _product.bind
    return product(a, b, params=params, options=options).reshape(shape)


def _result(a: Any, b: Any, *, params: MatmulParams, options: Options) -> Any:
    m, n = a.shape[-1 if params.trans_a else -2], b.shape[-2 if params.trans_b else -1]
    return jax.core.ShapedArray((*a.shape[:-2], m, n), DTYPES[params.out_dtype].numpy)


def _transposed(gradient: Any, a: Any, b: Any, *, params: MatmulParams, options: Options) -> Any:
    """The gradient of the input that is undefined, laid out as that input is."""
    if isinstance(gradient, ad.Zero):
        return None, None
    for_a = ad.is_undefined_primal(a)
    dtype, other = (a.aval.dtype, b) if for_a else (b.aval.dtype, a)
    # bfloat16 has any gradient's range. For narrower types the other input is widened instead.
    common = dtype if dtype == jnp.bfloat16 else gradient.dtype
    compute = params.compute if common == dtype else "tf32" if common == jnp.float32 else None
    gradient, other = gradient.astype(common), other.astype(common)
    # With A and B as multiplied, their gradients are G @ B^T and A^T @ G, turned if they are.
    if for_a:
        factors = [(gradient, False), (other, not params.trans_b)]
    else:
        factors = [(other, not params.trans_a), (gradient, False)]
    if params.trans_a if for_a else params.trans_b:
        factors = [(array, not turned) for array, turned in reversed(factors)]
    (left, left_turned), (right, right_turned) = factors
    params = MatmulParams(left_turned, right_turned, common.name, compute, None, params.algo)
    result = _product.bind(left, right, params=params, options=options).astype(dtype)
    return (result, None) if for_a else (None, result)


def _batched(arrays: Any, axes: Any, *, params: MatmulParams, options: Options) -> tuple[Any, int]:
    a, b = (
        each if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(arrays, axes, strict=True)
    )
    return _multiply(a, b, params, params, options), 0


def _by_jax(a: Any, b: Any, *, params: MatmulParams, options: Options) -> Any:
    if options.batch_invariant and a.size and b.size and params.out_dtype != "int32":
        raise IncompatibleError(
            "batch_invariant needs a GPU, the C runtime and arrays that are not sharded: "
            "JAX's own product cannot promise it"
        )
    a, b = a.mT if params.trans_a else a, b.mT if params.trans_b else b
    if a.dtype.name in FP8:  # They may be of two types, and bfloat16 holds both.
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    precision = _PRECISIONS.get(params.compute, jax.lax.Precision.HIGHEST)
    sums = jnp.matmul(a, b, precision=precision, preferred_element_type=sum_dtype(params.out_dtype))
    return sums.astype(params.out_dtype)


def _by_us(a: Any, b: Any, *, params: MatmulParams, options: Options) -> Any:
    result = _result(a, b, params=params, options=options)
    regions = tuple(
        Region(name, 0, each.dtype.name, each.shape, packed_strides(each.shape))
        for name, each in (("a", a), ("b", b))
    )
    offer = _offer(regions, params, options) if a.size and b.size else None
    if offer is None:
        return _by_jax(a, b, params=params, options=options)
    key, nbytes = offer
    results = [
        jax.ShapeDtypeStruct(result.shape, result.dtype),
        jax.ShapeDtypeStruct((nbytes,), "u1"),
    ]
    return jax.ffi.ffi_call(_TARGET, results)(a, b, key=np.int64(key))[0]


def _offer(
    regions: tuple[Region, ...], params: MatmulParams, options: Options
) -> tuple[int, int] | None:
    """Prepares the product on each GPU, since XLA chooses later. None if C cannot run it."""
    gpus = registry.gpus()
    if not (native.extension and gpus.count()) or options.device_kind == "cpu":
        return None
    operands = tuple((region, ALIGNMENT) for region in regions)
    signatures = [
        Signature(operands, False, False, True, False, params, options, gpus.environment(index))
        for index in range(gpus.count())
    ]
    everywhere = [prepared_for(signature, exact=True) for signature in signatures]
    codes = tuple(each.bytecode.code for each in everywhere if each.bytecode)
    if len(codes) < len(everywhere):
        return None
    if codes not in _offered:
        # The same in every process, so that XLA's cache of compiled code can serve the next one.
        plans = [
            (
                each.lowering.spec,
                each.decision.backend,
                each.executable.scratch_bytes,
                each.executable.workspaces,
            )
            for each in everywhere
        ]
        key = int.from_bytes(hashlib.sha256(repr((regions, params, plans)).encode()).digest()[:7])
        offset = round_up(max(each.executable.scratch_bytes for each in everywhere), 256)
        workspace = max(workspace_bytes(each.executable, 0) for each in everywhere)
        for each, code in zip(everywhere, codes, strict=True):
            gpu = cast(Gpu, each.gpu)
            handle = _new_handle(gpu.index) if each.executable.needs_handle else 0
            entry = key, gpu.context, gpu.address_of("cuCtxGetCurrent"), offset, handle
            handler = native.extension.offer_to_xla(native.packed(entry), code)
        if not _offered:
            jax.ffi.register_ffi_target(_TARGET, handler, platform="CUDA")
        _offered[codes] = key, max(offset + workspace, 1), everywhere
    return _offered[codes][:2]


_product.def_abstract_eval(_result)
_product.def_impl(partial(xla.apply_primitive, _product))
ad.defjvp(
    _product,
    lambda tangent, a, b, **settings: _product.bind(tangent, b, **settings),
    lambda tangent, a, b, **settings: _product.bind(a, tangent, **settings),
)
ad.primitive_transposes[_product] = _transposed
batching.primitive_batchers[_product] = _batched
mlir.register_lowering(_product, mlir.lower_fun(_by_jax, multiple_results=False))
mlir.register_lowering(_product, mlir.lower_fun(_by_us, multiple_results=False), platform="cuda")
