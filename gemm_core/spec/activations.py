"""The activations, and what each one computes."""

import math
from typing import Any, Literal, get_args

import numpy as np

# arithmetic.cuh numbers them in this order, from 1.
Activation = Literal["relu", "gelu_tanh", "gelu", "silu", "swiglu"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
# Those that cuBLASLt fuses, and that a plug-in is asked to.
COMMON_ACTIVATIONS = ("relu", "gelu_tanh")


def named_activation(value: object) -> str | None:
    """The one that it names, in any letter case. torch.compile traces this."""
    name = value.strip().lower() if isinstance(value, str) else ""
    return name if name in ACTIVATIONS else None


def _erfc(values: Any) -> Any:
    """NumPy has none, so this takes a tenth of a microsecond for each value."""
    on_host = values.get() if hasattr(values, "get") else values  # A block of Dask's may be CuPy's.
    results = np.fromiter(map(math.erfc, on_host.flat), values.dtype, values.size)
    return np.asarray(results, like=np.atleast_1d(values)).reshape(values.shape)


def activate(values: Any, activation: str | None) -> Any:
    """For swiglu, the last axis has the gates, and then what they multiply."""
    match activation:
        case "relu":
            return np.maximum(values, 0)
        case "gelu_tanh":
            inner = (2 / np.pi) ** 0.5 * (values + 0.044715 * values**3)
            return 0.5 * values * (1 + np.tanh(inner))
        case "gelu":
            return 0.5 * values * _erfc(values * -(0.5**0.5))
        case "silu":
            with np.errstate(over="ignore"):
                return values / (1 + np.exp(-values))
        case "swiglu":
            gate, up = np.split(values, 2, axis=-1)
            return activate(gate, "silu") * up
    return values
