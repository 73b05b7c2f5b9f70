"""Random data, and what float64 NumPy makes of it."""

import math

import numpy as np

from gemm_core.spec.dtypes import DTYPES

ROUNDING = {
    "float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24, "complex64": 2**-23,
    "float64": 2**-53, "complex128": 2**-52, "int32": 0,
}  # fmt: skip

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc, "d")(-x / 2**0.5),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
}


def random(rng, shape, dtype):
    kind = DTYPES[dtype].kind
    values = rng.integers(-128, 128, shape) if kind == "int" else rng.standard_normal(shape)
    if kind == "complex":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(DTYPES[dtype].numpy)


def poison(dtype):
    return -123456789 if dtype == "int32" else 99 if dtype == "int8" else np.nan


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def with_non_finite(rng, values):
    """A copy with NaN or an infinity in a place or two."""
    values = np.array(values)
    if values.size and values.dtype.kind != "i":
        for at in rng.integers(values.size, size=rng.integers(1, 3)):
            values.flat[at] = rng.choice([np.nan, np.inf, -np.inf])
    return values


@np.errstate(invalid="ignore", over="ignore")
def assert_product(
    result, a, b, *, alpha=1, beta=0, c=None, bias=None, a_scale=1, b_scale=1, activation=None,
    compute=None,
):  # fmt: skip
    """Each element is within the rounding of the result's type and of its own sum.

    NaN and infinity must be where float64 has them. Complex arithmetic turns one into the other.
    """
    result, k, dtype = np.asarray(result), a.shape[-1], a.dtype.name
    a, b = wide(a) * a_scale, wide(b) * b_scale
    if alpha == 0:  # They are not read.
        a, b = np.zeros_like(a), np.zeros_like(b)
    expected, size = alpha * (a @ b), abs(alpha) * (abs(a) @ abs(b))
    # cuBLAS may round to the result's type before it adds c (if beta is 1) or a bias, as
    # test_cublas_rounds_before_it_adds shows.
    addends = beta * wide(c) if beta else 0, 0 if bias is None else wide(bias)
    rounded_early = abs(expected + addends[1]) * (beta == 1)
    rounded_early += abs(expected + addends[0]) * (bias is not None)
    for addend in addends:
        expected, size = expected + addend, size + abs(addend)
    if activation == "swiglu":  # The errors of a product's two factors, each times the other.
        (gate, up), (gate_size, up_size) = np.split(expected, 2, -1), np.split(size, 2, -1)
        size = gate_size * abs(up) + abs(ACTIVATIONS["silu"](gate)) * up_size
        expected, rounded_early = ACTIVATIONS["silu"](gate) * up, 0
    elif activation:
        expected = ACTIVATIONS[activation](expected)
    out = result.dtype.name
    sums = 2**-11 if compute == "fp16" else min(ROUNDING[out], 2**-23)
    # fp8 tensor cores keep about 13 bits as they add; GPUs have a tanh of 11 bits.
    coarse = 2**-10 if compute == "tf32" or "float8" in dtype else 0
    if activation == "gelu_tanh" and out != "float64":
        coarse += 2**-11
    allowed = (
        ROUNDING[out] * (abs(expected) + rounded_early) + ((k**0.5 + 8) * sums + coarse) * size
    )
    allowed = allowed + 2**-24 * (out == "float16")
    assert result.shape == np.shape(expected)
    wrong = ~(abs(wide(result) - expected) <= np.where(np.isfinite(allowed), allowed, 0))
    if result.dtype.kind == "c":
        wrong &= np.isfinite(result) | np.isfinite(expected)
    else:
        wrong &= ~((wide(result) == expected) | (np.isnan(wide(result)) & np.isnan(expected)))
    if out == "float16":  # From 65520 on, the right answer is infinity.
        wrong &= ~(
            np.isinf(result)
            & np.isfinite(allowed)
            & (np.sign(result) * expected + allowed >= 65520)
        )
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} wrong, first at {np.argwhere(wrong)[:1]}: "
        f"{wide(result)[wrong][:3]} for {np.asarray(expected)[wrong][:3]}"
    )
