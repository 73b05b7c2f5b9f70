"""Linear layers that run through the planner, and how to put them into a model."""

from collections.abc import Iterator
from typing import Any

import torch

from gemm_core import registry
from gemm_core.config import settings
from gemm_core.dispatch.arguments import Arguments
from gemm_core.dispatch.planning import decision_for, request_for
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.environment import Environment
from gemm_core.errors import OperandError
from gemm_core.planner.options import Options
from gemm_core.spec import GemmSpec
from gemm_core.spec.alignment import misalignments
from gemm_core.spec.dtypes import dtype_name
from gemm_core.spec.regions import round_up
from gemm_core.torch.custom_op import AS_TORCH, Settings, allows_tf32, apply
from gemm_core.torch.routing import through_operator

# PyTorch's linear says nothing of speed, so neither does its stand-in.
_SETTINGS = Settings(compute=AS_TORCH, ignore="misaligned,no-tensor-cores")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# A call through the operator costs the host about this much more than PyTorch's own, so cuBLAS
# must be losing well over it. In seconds.
_WORTHWHILE_LOSS = 100e-6


def _needs_no_preparing(input: Any, weight: Any, bias: Any) -> bool:
    """Whether the operator takes them as they are. Preparing them would double the host's time."""
    return (
        input.dim() >= weight.dim() == 2
        and input.dtype in _FLOATS
        and input.layout is weight.layout is torch.strided
        and (bias is None or (isinstance(bias, torch.Tensor) and bias.shape == weight.shape[:1]))
        and not torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")
    )


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Stands in for `torch.nn.functional.linear`, with autocast and PyTorch's TF32 setting."""
    tensors = isinstance(input, torch.Tensor) and isinstance(weight, torch.Tensor)
    if tensors and _needs_no_preparing(input, weight, bias):
        return apply(input, weight.mT, None, bias, None, None, 1, 0, input.dtype, None, *_SETTINGS)
    for name, value in (("input", input), ("weight", weight), ("bias", bias)):
        if not isinstance(value, torch.Tensor) and (name != "bias" or value is not None):
            raise OperandError(f"{name} is a {type(value).__name__}: give a tensor")
    per_column = bias is None or (weight.dim() == 2 and bias.shape == weight.shape[:1])
    arguments = Arguments({"a": input, "b": weight, "bias" if per_column else "c": bias})
    return through_operator(arguments, MatmulParams(trans_b=True), _SETTINGS)


class AcceleratedLinear(torch.nn.Linear):  # type: ignore[misc]
    """What `accelerate` turns a layer into. Pickles refer to it by this name and module."""

    fewest_rows: int

    def forward(self, input: Any) -> Any:
        # Under torch.fx the input is a proxy, and the trace keeps PyTorch's own linear.
        on_gpu = isinstance(input, torch.Tensor) and input.is_cuda
        plain = on_gpu and input.layout is torch.strided and not input.is_nested
        # To choose by the number of rows would make a row's bits depend on it.
        if plain and (
            settings.batch_invariant or input.numel() >= self.fewest_rows * self.in_features
        ):
            return linear(input, self.weight, self.bias)
        return super().forward(input)


class Acceleration:
    """What `accelerate` did. `layers` has the names of the layers that it rerouted."""

    def __init__(self, rerouted: dict[str, Any], linear_layers: int, reason: str = "") -> None:
        self._rerouted, self._linear_layers, self._reason = rerouted, linear_layers, reason

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self._rerouted)

    def undo(self) -> None:
        """Give the layers back to PyTorch."""
        for layer in self._rerouted.values():
            _restore(layer)
        self._rerouted = {}

    def __str__(self) -> str:
        lines = [
            f"rerouted {len(self._rerouted)} of {self._linear_layers} linear layers{self._reason}"
        ]
        lines += [
            f"  {name or '(the model)'}: {layer.in_features} -> {layer.out_features}"
            for name, layer in self._rerouted.items()
        ]
        return "\n".join(lines)

    __repr__ = __str__


def accelerate(
    model: Any, *, tokens: int = 8192, dtype: Any = None, env: Environment | None = None
) -> Acceleration:
    """Reroute, in place, each `torch.nn.Linear` of `model` whose odd size slows cuBLAS.

    `tokens` is the most rows that a layer will see at once. `dtype` is the type that it will run
    in: by default autocast's if that is on, and else its weight's. `env` is by default the GPU of
    the weight, or the current one. Inputs too small to gain still go to PyTorch.
    """
    if not isinstance(model, torch.nn.Module):
        raise OperandError(f"model is a {type(model).__name__}: give a torch.nn.Module")
    if type(tokens) is not int or tokens < 1:
        raise OperandError(f"tokens is {tokens!r}: give a whole number, 1 or more")
    if env is not None and not isinstance(env, Environment):
        raise OperandError(f"env is {env!r}: give Environment.describe(...)")
    try:
        chosen = None if dtype is None else dtype_name(dtype)
    except ValueError as problem:
        raise OperandError(f"dtype: {problem}") from None

    layers = {
        name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)
    }
    fewest, reason = {}, ""
    for name, layer in layers.items():
        # A subclass, a patched forward or a quantized weight does something of its own.
        if type(layer) not in (torch.nn.Linear, AcceleratedLinear) or "forward" in vars(layer):
            continue
        weight = layer.weight
        if type(weight) not in (torch.nn.Parameter, torch.Tensor):
            continue
        machine = env or Environment.current(weight.device.index if weight.is_cuda else None)
        if not machine.has_gpu:
            reason = f": {machine.gpu_problem or 'there is no GPU'}"
        fewest[name] = _fewest_rows(layer, chosen or _running_dtype(weight), tokens, machine)
    # Nothing is changed until everything has been decided.
    for name, rows in fewest.items():
        _restore(layers[name])
        if rows is not None:
            layers[name].__class__, layers[name].fewest_rows = AcceleratedLinear, rows
    rerouted = {name: layers[name] for name, rows in fewest.items() if rows is not None}
    return Acceleration(rerouted, len(layers), reason)


def _restore(layer: Any) -> None:
    if type(layer) is AcceleratedLinear:
        layer.__class__ = torch.nn.Linear
        del layer.fewest_rows


def _running_dtype(weight: Any) -> str | None:
    cast = weight.dtype is torch.float32 and torch.is_autocast_enabled("cuda")
    try:
        return dtype_name(torch.get_autocast_dtype("cuda") if cast else weight.dtype)
    except ValueError:
        return None


def _sizes(tokens: int) -> Iterator[int]:
    yield from (2**power for power in range(3, tokens.bit_length()))
    yield tokens


def _fewest_rows(layer: Any, dtype: str | None, tokens: int, env: Environment) -> int | None:
    """From how many rows of input on the planner's way pays, if it does within `tokens`."""
    if dtype is None or not env.has_gpu:
        return None
    compute = "tf32" if dtype == "float32" and allows_tf32() else None
    fields = {"n": layer.out_features, "k": layer.in_features, "dtype": dtype, "compute": compute}
    for rows in _sizes(tokens):
        spec = GemmSpec(m=rows, trans_b="T", **fields)
        if not misalignments(spec):
            return None
        aligned = spec.replace(n=round_up(spec.n, 16), k=round_up(spec.k, 16))
        slow, fast = (
            registry.library_for(env).estimate(each, env) or 0 for each in (spec, aligned)
        )
        if slow - fast > _WORTHWHILE_LOSS:
            decision = decision_for(request_for(spec, env, Options()))
            if decision.schedule and (
                "realign" in decision.remedies or decision.backend == "hopper"
            ):
                return rows
    return None
