"""The activations, in NumPy."""

from typing import Any

import numpy as np


def activate(values: np.ndarray[Any, Any], activation: str | None) -> np.ndarray[Any, Any]:
    if activation == "relu":
        return np.asarray(np.maximum(values, 0))
    if activation == "gelu_tanh":
        inner = (2 / np.pi) ** 0.5 * (values + 0.044715 * values**3)
        return np.asarray(0.5 * values * (1 + np.tanh(inner)))
    return values
