"""The custom operator `gemm_core::grouped_gemm`, with its gradients."""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gemm_core.arrays.lookup import as_int32
from gemm_core.arrays.pytorch import KERNEL_READERS, TYPES
from gemm_core.dispatch.grouped import check_shapes
from gemm_core.dispatch.launch import run_grouped
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.errors import OperandError
from gemm_core.spec.activations import named_activation
from gemm_core.spec.dtypes import dtype_name
from gemm_core.torch.activations import FUNCTIONS, gradient_of_sums
from gemm_core.torch.custom_op import check_devices, one_by_one
from gemm_core.torch.routing import autocast_inputs, check_names

_NAME = "gemm_core::grouped_gemm"
# If `along` is "k", w is a matrix whose rows are in groups, as are x's columns. Each group then
# gives a matrix of its own, as the gradient of the weights needs.
torch.library.define(
    _NAME,
    "(Tensor x, Tensor w, Tensor ends, Tensor? bias, ScalarType out_dtype, str? activation, "
    "str along, str? backend) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_op = torch.ops.gemm_core.grouped_gemm.default
_NO_FORWARD_MODE = "grouped_gemm has no forward-mode gradients: use reverse mode"


def _kernel(x: Any, w: Any, ends: Any, bias: Any, *rest: Any) -> Any:
    if torch.autograd.forward_ad._current_level >= 0:
        raise OperandError(_NO_FORWARD_MODE)
    out_dtype, activation, along, backend = rest
    params = MatmulParams(out_dtype=out_dtype, activation=activation, grouped=along)
    with torch.no_grad(), torch._C._DisableAutocast():
        return run_grouped(KERNEL_READERS, dict(a=x, b=w, bias=bias, ends=ends), params, backend)


def _shapes(x: Any, w: Any, ends: Any, bias: Any, *rest: Any) -> Any:
    out_dtype, activation, along, _ = rest
    check_devices("x", x, w, ends, bias)
    check_shapes(tuple(x.shape), tuple(w.shape), tuple(ends.shape), along == "k")
    width = w.shape[-1] // 2 if named_activation(activation) == "swiglu" else w.shape[-1]
    return x.new_empty((*ends.shape * (along == "k"), x.shape[0], width), dtype=out_dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, w, ends, bias, _, activation, ctx.along, _ = inputs
    # Only a graph that was traced without gradients has an activation here.
    ctx.activation = named_activation(activation)
    ctx.save_for_backward(x, w, ends, bias if activation else None)
    ctx.bias_shape = None if bias is None else bias.shape


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    (x, w, ends, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.activation:  # Its sums were never stored, so they are computed again.
        sums = _apply(x, w, ends, bias, gradient.dtype, None, ctx.along, None)
        gradient = gradient_of_sums(gradient, sums, ctx.activation)
    # A float32 gradient may be out of float16's range.
    dtype = x.dtype if x.dtype is torch.bfloat16 else gradient.dtype

    def product(left: Any, right: Any, along: str, result: Any = x.dtype) -> Any:
        wide = dtype if result is x.dtype else result
        return _apply(left.to(wide), right.to(wide), ends, None, wide, None, along, None).to(result)

    for_x = for_w = for_bias = None
    if needs[0] and ctx.along == "k":
        for_x = product(w.conj(), gradient.mT, "m").mT
    elif needs[0]:
        for_x = product(gradient, w.mH, "m")
    if needs[1] and ctx.along == "k":
        for_w = product(x.mH, gradient, "m")
    elif needs[1] and w.stride(-1) != 1:  # Laid out as w is, so that autograd need not copy it.
        for_w = product(gradient.mT, x.conj(), "k").mT
    elif needs[1]:
        for_w = product(x.mH, gradient, "k")
    if needs[3]:
        sums = product(gradient.new_ones(1, x.shape[0]), gradient, "k", gradient.dtype)
        for_bias = sums.squeeze(1).sum_to_size(ctx.bias_shape)
    return for_x, for_w, None, for_bias, None, None, None, None


def _operations(x_shape: Any, w_shape: Any, *_: Any, **__: Any) -> Any:
    """As if every row were in a group, since only the device knows the ends."""
    return 2 * x_shape[0] * x_shape[1] * w_shape[-1]


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """torch.func cannot use an operator's own gradients."""

    forward = staticmethod(lambda *inputs: _op(*inputs))
    setup_context = staticmethod(_remember)
    backward = staticmethod(_gradients)
    vmap = staticmethod(lambda *given: one_by_one(_apply, *given))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise OperandError(_NO_FORWARD_MODE)


def _apply(*inputs: Any) -> Any:
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return _Transformable.apply(*inputs)
    return _op(*inputs)


register_flop_formula(torch.ops.gemm_core.grouped_gemm)(_operations)
torch.library.impl(_NAME, ("cpu", "cuda"))(_kernel)
torch.library.register_fake(_NAME, _shapes)
torch.library.register_autograd(_NAME, _gradients, setup_context=_remember)


def through_operator(
    arrays: dict[str, Any], params: MatmulParams, backend: str | None, stream: Any
) -> Any:
    x, w, ends, bias, out = (arrays[name] for name in ("a", "b", "ends", "bias", "out"))
    if isinstance(x, torch.Tensor) and isinstance(ends, (list, tuple)) and x.is_cpu:
        ends = torch.tensor(ends if torch.compiler.is_compiling() else as_int32(ends, "ends"))
    given = x, w, ends, *(each for each in (bias, out) if each is not None)
    if stream is not None or not all(isinstance(each, torch.Tensor) for each in given):
        raise OperandError("where PyTorch follows the call, give only tensors, and no stream")
    check_names(params.activation, backend)
    check_shapes(tuple(x.shape), tuple(w.shape), tuple(ends.shape), False)
    if out is None:
        x, w, is_cast = autocast_inputs(x, w)
    try:
        chosen = params.out_dtype or (x if out is None else out).dtype
        out_dtype = TYPES[dtype_name(chosen)]
    except ValueError as problem:
        raise OperandError(str(problem)) from None
    if out is None and is_cast and bias is not None:
        bias = bias.to(out_dtype)
    activation = named_activation(params.activation) or params.activation
    if activation == "swiglu" and w.shape[-1] % 2:
        raise OperandError("swiglu needs two halves of w's columns: gate, and then up")
    # An activation is fused only where no gradient can be wanted.
    fused = None if torch.is_grad_enabled() and activation in FUNCTIONS else activation
    result = _apply(x, w, ends, bias, out_dtype, fused, "m", backend)
    result = result if fused == activation else FUNCTIONS[activation](result)
    if out is not None and (out.shape, out.dtype) != (result.shape, out_dtype):
        raise OperandError(f"out is {out.dtype} {out.shape}: give {out_dtype} {result.shape}")
    return result if out is None else out.copy_(result)
