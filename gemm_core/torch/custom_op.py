"""The custom operator `gemm_core::gemm`: its kernel, its shapes, its gradients and its batching."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from gemm_core.arrays.pytorch import KERNEL_READERS, PLAIN_TYPES, is_watched
from gemm_core.dispatch.arguments import Arguments
from gemm_core.dispatch.hits import try_hit
from gemm_core.dispatch.launch import run_gemm
from gemm_core.dispatch.planning import options_for
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.errors import OperandError
from gemm_core.planner.options import Options
from gemm_core.spec.activations import named_activation
from gemm_core.spec.operands import OPERANDS
from gemm_core.torch.activations import gradient_of_sums

_NAME = "gemm_core::gemm"
# a and b have two axes or more. The arguments from `compute` on are a `Settings`.
torch.library.define(
    _NAME,
    "(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? a_scale, Tensor? b_scale, "
    "Scalar alpha, Scalar beta, ScalarType out_dtype, str? activation, str? compute, str? algo, "
    "str? backend, str? device, bool remedies, bool strict, str ignore, bool tune, "
    "bool? batch_invariant=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_op = torch.ops.gemm_core.gemm.default
_TENSORS = 6
_NO_FORWARD_MODE = "gemm has no forward-mode gradients: use reverse mode, or torch.matmul"
# A `compute` that stands for whatever torch.matmul would do at the moment.
AS_TORCH = "as_torch"


class Settings(NamedTuple):
    """What a product hands on to the products of its gradients."""

    compute: str | None = None
    algo: str | None = None
    backend: str | None = None
    device: str | None = None
    remedies: bool = True
    strict: bool = False
    ignore: str = ""  # with commas between
    tune: bool = False
    batch_invariant: bool | None = None


def _options(settings: Settings) -> Options:
    _, _, backend, device, remedies, strict, ignore, *others = settings
    return options_for(backend, device, remedies, strict, filter(None, ignore.split(",")), *others)


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    try:
        return bool(matmul.fp32_precision == "tf32")
    except AttributeError:  # Before PyTorch 2.9.
        return bool(matmul.allow_tf32)


def _kernel(a: Any, b: Any, c: Any, bias: Any, a_scale: Any, b_scale: Any, *rest: Any) -> Any:
    # An exported or traced graph calls the bare operator, whose tangents would be zero.
    if torch.autograd.forward_ad._current_level >= 0:
        raise OperandError(_NO_FORWARD_MODE)
    alpha, beta, out_dtype, activation, compute = rest[:5]
    if compute == AS_TORCH:
        compute = "tf32" if a.dtype is torch.float32 and a.is_cuda and allows_tf32() else None
    given = a, b, None, c, bias, a_scale, b_scale
    keys = try_hit(KERNEL_READERS, (compute, rest[2:]), None, given, alpha, beta, None)
    if type(keys) is not tuple:
        return keys
    settings = Settings(*rest[4:])
    params = MatmulParams(False, False, out_dtype, compute, activation, settings.algo)
    # Autograd and autocast have had their turn.
    with torch.no_grad(), torch._C._DisableAutocast():
        arguments = Arguments(dict(zip(OPERANDS, given, strict=False)), alpha, beta, None, keys)
        return run_gemm(arguments, params, _options(settings))


def check_devices(name: str, first: Any, *others: Any) -> None:
    if any(each is not None and each.device != first.device for each in others):
        raise OperandError(
            f"{name} is on {first.device}, but another argument is not: move them to one device"
        )


def _shapes(a: Any, b: Any, *rest: Any) -> Any:
    check_devices("a", a, b, *rest[:4])
    torch._check(a.shape[-1] == b.shape[-2], lambda: f"a has shape {a.shape}, and b {b.shape}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    width = b.shape[-1] // 2 if named_activation(rest[7]) == "swiglu" else b.shape[-1]
    return a.new_empty((*batch, a.shape[-2], width), dtype=rest[6])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, c, bias, a_scale, b_scale, alpha, beta, _, activation = inputs[:10]
    for_a, for_b = a.requires_grad, b.requires_grad
    scales = [each for each in (a_scale, b_scale) if each is not None]
    is_quantized = scales or a.itemsize == 1
    if is_quantized and any(each.requires_grad for each in (a, b, *scales)):
        raise OperandError(
            "gradients do not pass through scales or fp8 inputs: "
            "detach those tensors, or scale a and b yourself"
        )
    ctx.activation = named_activation(activation)
    if activation:  # Its sums were never stored, so they are computed again.
        ctx.save_for_backward(*inputs[:_TENSORS])
    else:  # Each input is needed only for the other's gradient.
        ctx.save_for_backward(a if for_b else None, b if for_a else None)
    ctx.layouts = a.shape, a.stride(), b.shape, b.stride()
    ctx.addends = None if c is None else c.shape, None if bias is None else bias.shape
    ctx.scalars, ctx.dtype, ctx.settings = (alpha, beta), a.dtype, inputs[10:]


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    (a, b, *others), needs = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.activation:
        sums = apply(a, b, *others, *ctx.scalars, gradient.dtype, None, *ctx.settings)
        gradient = gradient_of_sums(gradient, sums, ctx.activation)
    alpha, beta = (each.conjugate() if isinstance(each, complex) else each for each in ctx.scalars)
    (a_shape, a_strides, b_shape, b_strides), (c_shape, bias_shape) = ctx.layouts, ctx.addends

    # A float32 gradient may be out of float16's range. TF32 has the same bits, and the range.
    widens = ctx.dtype is torch.float16 and gradient.dtype is torch.float32
    dtype = gradient.dtype if widens else ctx.dtype
    settings = Settings(*ctx.settings)
    settings = settings._replace(compute="tf32", backend=None) if widens else settings

    def product(left: Any, right: Any, shape: Any, strides: Any) -> Any:
        """Laid out as its input is, so that autograd need not copy it."""
        left, right = left.to(dtype), right.to(dtype)
        if by_columns := strides[-2] == 1 and strides[-1] != 1:
            left, right = right.mT, left.mT
        result = apply(left, right, None, None, None, None, alpha, 0, dtype, None, *settings)
        return (result.mT if by_columns else result).sum_to_size(shape).to(ctx.dtype)

    results: list[Any] = [None] * (10 + len(Settings._fields))
    narrow = gradient.to(dtype) if needs[0] or needs[1] else None
    if needs[0]:
        results[0] = product(narrow, b.mH, a_shape, a_strides)
    if needs[1] and narrow is not None:
        if len(b_shape) == 2:
            # A shared b: one long sum in the compute type, and not one product for each matrix.
            rows = math.prod(a_shape[:-1])
            a, narrow = a.reshape(rows, a_shape[-1]), narrow.reshape(rows, b_shape[-1])
        results[1] = product(a.mH, narrow, b_shape, b_strides)
    if needs[2]:
        results[2] = (gradient * beta).sum_to_size(c_shape)
    if needs[3]:
        results[3] = gradient.sum_to_size(bias_shape)
    return tuple(results)


def one_by_one(
    product: Callable[..., Any], info: Any, in_dims: tuple[int | None, ...], *inputs: Any
) -> tuple[Any, int]:
    """A rule for vmap that suits any operator."""
    pairs = list(zip(inputs, in_dims, strict=True))
    results = [
        product(*(each if dim is None else each.select(dim, index) for each, dim in pairs))
        for index in range(info.batch_size)
    ]
    return torch.stack(results), 0


def _batched(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Any, int]:
    tensors, rest = inputs[:_TENSORS], inputs[_TENSORS:]
    if any(dim is not None for dim in in_dims[2:_TENSORS]) or tensors[4] is not None:
        return one_by_one(apply, info, in_dims, *inputs)  # A bias or a scale belongs to one call.
    axes = max(tensors[side].dim() + (in_dims[side] is None) for side in (0, 1))
    matrices = list(tensors[:2])
    for side in (0, 1):
        if in_dims[side] is not None:
            matrices[side] = matrices[side].movedim(in_dims[side], 0)
            while matrices[side].dim() < axes:
                matrices[side] = matrices[side].unsqueeze(1)
    return apply(*matrices, *tensors[2:], *rest), 0


def _operations(a_shape: Any, b_shape: Any, *_: Any, out_shape: Any, **__: Any) -> Any:
    return 2 * math.prod(out_shape[:-1]) * b_shape[-1] * a_shape[-1]


register_flop_formula(torch.ops.gemm_core.gemm)(_operations)
torch.library.impl(_NAME, ("cpu", "cuda"))(_kernel)
torch.library.register_fake(_NAME, _shapes)
torch.library.register_autograd(_NAME, _gradients, setup_context=_remember)
if hasattr(torch.library, "register_vmap"):  # From 2.5 on. `apply` does without it.
    torch.library.register_vmap(_NAME, _batched)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """torch.func cannot use an operator's own gradients, and would give it zero tangents."""

    setup_context = staticmethod(_remember)
    backward = staticmethod(_gradients)
    vmap = staticmethod(_batched)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _op(*inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise OperandError(_NO_FORWARD_MODE)


class GemmCoreEager(torch.autograd.Function):  # type: ignore[misc]
    """For when only autograd is watching. The operator's dispatch takes several calls' time."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, c: Any, bias: Any, rest: tuple[Any, ...]) -> Any:
        if any(ctx.needs_input_grad):
            _remember(ctx, (a, b, c, bias, *rest), None)
        return _kernel(a, b, c, bias, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return _gradients(ctx, gradient)[:5]


def _needs_no_dispatch(a: Any, b: Any, c: Any, bias: Any, a_scale: Any, b_scale: Any) -> bool:
    if is_watched() or torch._C._len_torch_function_stack() or not (a_scale is b_scale is None):
        return False
    try:
        for each in (a, b, c, bias):
            # Autograd's zeros and batched gradients have the plain type, but no memory.
            if each is not None and not (type(each) in PLAIN_TYPES and each.data_ptr()):
                return False
    except RuntimeError:
        return False
    return bool(b.is_cuda if a.is_cuda else a.is_cpu and b.is_cpu)


def apply(*inputs: Any) -> Any:
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    if torch.compiler.is_compiling():
        if forward_mode:
            raise OperandError(_NO_FORWARD_MODE)
    elif forward_mode or torch._C._are_functorch_transforms_active():
        return _Transformable.apply(*inputs)
    elif _needs_no_dispatch(*inputs[:_TENSORS]):
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return _kernel(*inputs)
        # Function.apply itself only unwraps functorch's tensors, and takes as long again.
        return super(torch.autograd.Function, GemmCoreEager).apply(*inputs[:4], inputs[4:])
    return _op(*inputs)
