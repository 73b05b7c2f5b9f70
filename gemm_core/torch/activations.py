"""The activations and their gradients, in PyTorch's own operations."""

from typing import Any

import torch


def _swiglu(sums: Any) -> Any:
    gate, up = sums.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


FUNCTIONS = {
    "relu": torch.relu,
    "gelu_tanh": lambda sums: torch.nn.functional.gelu(sums, approximate="tanh"),
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "swiglu": _swiglu,
}


def gradient_of_sums(gradient: Any, sums: Any, activation: str) -> Any:
    """From that of the activation's result. It can be differentiated again."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, sums, 0)
    if activation in ("gelu", "gelu_tanh"):
        form = "none" if activation == "gelu" else "tanh"
        return torch.ops.aten.gelu_backward(gradient, sums, approximate=form)
    if activation == "swiglu":
        gate, up = sums.chunk(2, dim=-1)
        for_gate = gradient_of_sums(gradient * up, gate, "silu")
        return torch.cat((for_gate, gradient * torch.nn.functional.silu(gate)), dim=-1)
    # PyTorch's own silu_backward has no gradient.
    wide = sums.to(torch.promote_types(sums.dtype, torch.float32))
    sigmoid = wide.sigmoid()
    return (gradient * sigmoid * (1 + wide * (1 - sigmoid))).to(gradient.dtype)
