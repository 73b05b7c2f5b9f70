"""The cheapest way to repeat a checked call on new PyTorch or CuPy arrays of the same geometry.

A shortcut is left behind by a call that took the long way. Whatever can differ between two calls
with one key (addresses, scalars, stream, current device) is looked at again here, and anything
unusual goes back to the long way, which has the error messages.
"""

from collections.abc import Callable
from typing import Any

from gemm_core.dtypes import DTYPES
from gemm_core.launching import Job, run_with_scratch
from gemm_core.memory import byte_range
from gemm_core.scalars import fitted
from gemm_core.steps import Buffer

# (a, out, the addresses of a, b and out, alpha, beta) -> the result, or None to take the long way
Shortcut = Callable[[Any, Any, int, int, int, Any, Any], Any]
_NUMBERS = (int, float)


def make_shortcut(job: Job) -> Shortcut | None:
    routine, gpu, call = job.routine, job.gpu, job.call
    spec, adapter, operands = routine.spec, call.lead.adapter, call.operands
    ranges = [
        byte_range(operands[each].region) if each in operands else (0, 1)
        for each in Buffer
        if each <= Buffer.OUT
    ]
    if (
        gpu is None
        or call.lead.device is None
        or call.alpha == 0
        or DTYPES[spec.dtype].kind == "complex"
        or routine.framing.transposed_result
        or any(low or not high for low, high in ranges)
        or spec.alignment > 16
        or min(job.geometry.alignments) < 16
    ):
        return None
    (_, a_bytes), (_, b_bytes), (_, out_bytes) = ranges
    direct, index, held, is_current = routine.direct, gpu.index, gpu.held, gpu.is_current
    current_stream, written, accumulates = adapter.current_stream, adapter.written, call.beta != 0
    shape, dtype = routine.framing.result_shape, spec.out_dtype

    def repeat(a: Any, out: Any, a_at: int, b_at: int, out_at: int, alpha: Any, beta: Any) -> Any:
        if type(alpha) is not int or alpha != 1 or beta is not None or accumulates:
            beta = 0 if beta is None else beta
            if type(alpha) not in _NUMBERS or type(beta) not in _NUMBERS:
                return None
            if alpha == 0 or (beta != 0) != accumulates:
                return None
            alpha, beta = fitted("alpha", alpha, spec), fitted("beta", beta, spec)
        else:
            beta = 0
        if (a_at | b_at | out_at) & 15 or not (a_at and b_at and is_current()):
            return None
        if out is None:
            result = adapter.empty(a, shape, dtype, index)
            out_at = adapter.address(result)
        elif (
            not out_at
            or (out_at < a_at + a_bytes and a_at < out_at + out_bytes)
            or (out_at < b_at + b_bytes and b_at < out_at + out_bytes)
        ):
            return None
        else:
            result = out
            written(out)
        if held:
            gpu.release_finished()
        stream = current_stream(index)
        if direct:
            direct(a_at, b_at, out_at, alpha, beta, stream)
        else:
            addresses = [a_at, b_at, out_at, 0, 0, 0, 0, 0]
            run_with_scratch(
                routine,
                lambda size: adapter.scratch(gpu, size, stream),
                addresses,
                alpha,
                beta,
                stream,
            )
        return result

    return repeat
