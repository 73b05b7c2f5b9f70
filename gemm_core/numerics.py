"""The activations, for NumPy arrays and those that follow its protocols."""

from typing import Any

import numpy as np


def activate(values: Any, activation: str | None) -> Any:
    if activation == "relu":
        return np.maximum(values, 0)
    if activation == "gelu_tanh":
        inner = (2 / np.pi) ** 0.5 * (values + 0.044715 * values**3)
        return 0.5 * values * (1 + np.tanh(inner))
    return values
