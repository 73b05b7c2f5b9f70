"""Sends a `gemm` call through the custom operator, when PyTorch needs to see it.

torch.compile traces this file, so it keeps to plain Python and tensor operations.
"""

from typing import Any

import torch

from gemm_core import config
from gemm_core.arrays.host import array_from_list
from gemm_core.arrays.int4_matrix import Int4Matrix
from gemm_core.arrays.pytorch import TYPES, is_watched
from gemm_core.dispatch.arguments import Arguments, number
from gemm_core.dispatch.launch import run_gemm
from gemm_core.dispatch.planning import options_for
from gemm_core.dispatch.quantized import check_int4_call
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.errors import OperandError
from gemm_core.spec import parse_op
from gemm_core.spec.activations import named_activation
from gemm_core.spec.dtypes import default_out_dtype, dtype_name
from gemm_core.spec.operands import OPERANDS, SCALES
from gemm_core.torch.activations import FUNCTIONS
from gemm_core.torch.custom_op import Settings, apply

_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def check_names(*words: Any) -> None:
    for word in words:
        if word is not None and not isinstance(word, str):
            raise OperandError(f"compute, activation, backend and ignore take names, not {word!r}")


def settings_of(params: MatmulParams, *options: Any) -> Settings:
    backend, device, remedies, strict, ignore, tune, batch_invariant = options
    codes = (ignore,) if isinstance(ignore, str) else ignore
    if not isinstance(codes, (list, tuple, set, frozenset)):
        raise OperandError(f'ignore is {ignore!r}: give codes or bug ids, as ["K51"]')
    check_names(params.compute, params.activation, backend, *codes)
    return Settings(
        params.compute,
        None if params.algo is None else str(params.algo),
        backend,
        None if device is None else str(device),
        bool(remedies),
        bool(strict),
        ",".join(codes),
        bool(tune),
        None if batch_invariant is None else bool(batch_invariant),
    )


def _oriented(name: str, matrix: Any, op: str) -> Any:
    if matrix.dim() == 0:
        raise OperandError(f"{name} has no axes: give a vector or a matrix, and scale with alpha")
    matrix = matrix.conj() if op == "C" else matrix
    if matrix.dim() == 1:
        return matrix.unsqueeze(0 if name == "a" else 1)
    return matrix if op == "N" else matrix.mT


def _tensor(name: str, value: Any, like: Any, dtype: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        raise OperandError(f"{name} is a sparse tensor: give a dense one")
    if value is None or isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, (int, float, complex, list, tuple)):
        raise OperandError(
            f"{name} is a {type(value).__name__}, which PyTorch cannot follow: make it a tensor"
        )
    if not torch.compiler.is_compiling():
        array_from_list(value, name, dtype_name(dtype))  # Refuses what the type cannot hold.
    return torch.tensor(value, dtype=dtype, device=like.device)


def autocast_inputs(a: Any, b: Any) -> tuple[Any, Any, bool]:
    """With whether autocast applies."""
    kind = a.device.type
    is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    if not (is_on and a.dtype in _AUTOCAST and b.dtype in _AUTOCAST):
        return a, b, False
    return a.to(torch.get_autocast_dtype(kind)), b.to(torch.get_autocast_dtype(kind)), True


def with_int4(arguments: Arguments, params: MatmulParams, options: tuple[Any, ...]) -> Any:
    """The operator cannot hold an Int4Matrix, so one that PyTorch must follow is dequantized."""
    arrays = dict(arguments.arrays)
    a, tensors = arrays["a"], [each for each in arrays.values() if isinstance(each, torch.Tensor)]
    if not isinstance(a, torch.Tensor):
        raise OperandError(f"a is a {type(a).__name__}, which PyTorch cannot follow: give a tensor")
    if arrays["out"] is None:
        arrays["a"], _, is_cast = autocast_inputs(a, a)
        for name in ("c", "bias") if is_cast and params.out_dtype is None else ():
            if isinstance(arrays[name], torch.Tensor):
                arrays[name] = arrays[name].to(arrays["a"].dtype)
    if not (is_watched() or (torch.is_grad_enabled() and any(e.requires_grad for e in tensors))):
        return run_gemm(arguments._replace(arrays=arrays), params, options_for(*options))
    dtype = str(arrays["a"].dtype).removeprefix("torch.")
    check_int4_call(dtype, params.trans_b, any(arrays[name] is not None for name in SCALES))
    arrays["b"], settings = _constant(arrays["b"], dtype), settings_of(params, *options)
    return through_operator(arguments._replace(arrays=arrays), params, settings)


def _constant(matrix: Int4Matrix, dtype: str) -> Any:
    """Its values as a plain tensor, made where no mode, transform or tracer sees it."""
    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
            device = "cpu" if matrix.device is None else f"cuda:{matrix.device}"
            return matrix.dequantize(dtype, like=torch.empty(1, device=device))
    finally:
        torch._C._set_tracing_state(tracer)


def through_operator(arguments: Arguments, params: MatmulParams, settings: Settings) -> Any:
    arrays, alpha, beta, stream, _ = arguments
    a, b, out, c, bias, a_scale, b_scale, _ = [arrays.get(name) for name in OPERANDS]
    if stream is not None:
        raise OperandError(
            "stream cannot be given where PyTorch follows the call: use torch.cuda.stream"
        )
    alpha = number("alpha", alpha)
    beta = (0 if c is None else 1) if beta is None else number("beta", beta)
    if c is None and beta != 0:
        if out is None:
            raise OperandError(f"beta is {beta}, but there is nothing to scale: pass c or out")
        c = out
    like = next(
        each for each in (a, b, c, bias, a_scale, b_scale, out) if isinstance(each, torch.Tensor)
    )
    a, b = _tensor("a", a, like, like.dtype), _tensor("b", b, like, like.dtype)

    autocast = False
    if out is None and settings.compute != "fp32_split":  # Whoever asks for that wants float32.
        a, b, autocast = autocast_inputs(a, b)
    try:
        ops = parse_op(params.trans_a), parse_op(params.trans_b)
        if params.out_dtype is not None:
            out_dtype = TYPES[dtype_name(params.out_dtype)]
        elif out is not None:
            out_dtype = out.dtype
        else:
            scaled = a_scale is not None or b_scale is not None
            out_dtype = TYPES[default_out_dtype(dtype_name(a.dtype), scaled)]
    except ValueError as problem:
        raise OperandError(str(problem)) from None
    c, bias = _tensor("c", c, like, out_dtype), _tensor("bias", bias, like, out_dtype)
    if autocast:
        c, bias = (
            each.to(out_dtype) if each is not None and each.dtype in _AUTOCAST else each
            for each in (c, bias)
        )
    # Numbers become part of alpha, as in a plain call. Only int8's types depend on being scaled.
    if a.dtype is not torch.int8:
        if isinstance(a_scale, (int, float)):
            alpha, a_scale = alpha * a_scale, None
        if isinstance(b_scale, (int, float)):
            alpha, b_scale = alpha * b_scale, None
    a_scale = _tensor("a_scale", a_scale, like, torch.float32)
    b_scale = _tensor("b_scale", b_scale, like, torch.float32)

    # The operator takes matrices, so a vector's missing axis is put in, and later taken out.
    if a_scale is not None and a.dim() == a_scale.dim() == 1:
        a_scale = a_scale.unsqueeze(0)
    if c is not None and b.dim() == 1 and c.dim():
        c = c.unsqueeze(-1)
    if c is not None and a.dim() == 1 and c.dim():
        c = c.unsqueeze(-2)
    # The gradient of a fused activation costs one more product. That is worth it only where
    # training must have the bits of inference.
    activation = named_activation(params.activation) or params.activation
    differentiable = torch.is_grad_enabled() and out_dtype.is_floating_point
    invariant = settings.batch_invariant
    invariant = config.settings.batch_invariant if invariant is None else invariant
    fused = None if differentiable and not invariant and activation in FUNCTIONS else activation
    left, right = _oriented("a", a, ops[0]), _oriented("b", b, ops[1])
    if activation == "swiglu" and (c is not None or right.shape[-1] % 2):
        raise OperandError("swiglu needs two halves of b's columns, gate and up, and takes no c")
    result = apply(left, right, c, bias, a_scale, b_scale, alpha, beta, out_dtype, fused, *settings)
    if a.dim() == 1:
        result = result.squeeze(-2)
    if b.dim() == 1:
        result = result.squeeze(-1)
    if fused != activation:
        result = FUNCTIONS[activation](result)
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != out_dtype:
        raise OperandError(
            f"out is {out.dtype} {out.shape}, but the result is {out_dtype} {result.shape}"
        )
    return out.copy_(result)
