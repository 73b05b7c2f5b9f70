"""grouped_gemm: many products of different sizes, as a mixture of experts has them."""

import sys
from typing import Any

from gemm_core.api import concerns_torch, gemm, untraced
from gemm_core.arrays.adapter import READERS
from gemm_core.dispatch.launch import run_grouped
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.errors import OperandError


def grouped_gemm(
    x: Any,
    w: Any,
    ends: Any = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    stream: Any = None,
    backend: str | None = None,
) -> Any:
    """Return activation(x[ends[g - 1] : ends[g]] @ w[g] + bias[g]) for each g, as one matrix.

    `x` is rows x k, `w` is groups x k x n, and `ends` has an integer for each group, on their
    device. Rows past the last end are zero. A GPU clamps ends that fall or overrun; the CPU raises.
    On PyTorch tensors, a call without `out` is differentiable and follows autocast.

    Without `ends`, `x` and `w` are lists of matrices of any sizes, as are `bias` and `out` if they
    are given, and a list comes back.
    """
    if ends is None:
        options = dict(activation=activation, out_dtype=out_dtype, stream=stream, backend=backend)
        return [gemm(a, b, bias=v, out=c, **options) for a, b, v, c in _items(x, w, bias, out)]
    arrays, torch = dict(a=x, b=w, out=out, bias=bias, ends=ends), sys.modules.get("torch")
    params = MatmulParams(out_dtype=out_dtype, activation=activation, grouped="m")
    if torch is not None and concerns_torch(torch, arrays):
        from gemm_core.torch.grouped import through_operator

        return through_operator(arrays, params, backend, stream)
    jax = sys.modules.get("jax")
    if jax and any(isinstance(each, jax.core.Tracer) for each in arrays.values()):
        raise OperandError("grouped_gemm takes no JAX tracers: call it eagerly, or use ragged_dot")
    return untraced(run_grouped)(READERS, arrays, params, backend, stream)


def _items(x: Any, w: Any, bias: Any, out: Any) -> list[tuple[Any, ...]]:
    if not (isinstance(x, (list, tuple)) and isinstance(w, (list, tuple))):
        raise OperandError("give ends, or a list of matrices for each of x and w")
    lists = {"w": w, "bias": bias, "out": out}
    for name, each in lists.items():
        if each is not None and not (isinstance(each, (list, tuple)) and len(each) == len(x)):
            raise OperandError(f"x has {len(x)} matrices, so {name} must be a list of as many")
    return list(zip(x, *(each or [None] * len(x) for each in lists.values()), strict=True))
