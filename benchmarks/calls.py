"""The host's time for one call."""

import statistics
import time
from collections.abc import Iterator

import cupy
import nvmath
import torch

from benchmarks.shapes import Row, operands
from benchmarks.timing import Ways, call_times
from gemm_core import GemmSpec, gemm, plan


def repeat_calls() -> Iterator[Row]:
    a, b, out = operands(64, 64, 64, "NN", torch.float16)
    x, y, z = map(cupy.from_dlpack, (a, b, out))
    ours = plan(GemmSpec(m=64, n=64, k=64, dtype="fp16"))
    step, bias = ours.bind(a, b, out=out), b[0]
    with nvmath.linalg.advanced.Matmul(a, b) as planned:
        planned.plan()
        ways: Ways = {
            "torch.mm(out=)": lambda: torch.mm(a, b, out=out),
            "gemm(out=)": lambda: gemm(a, b, out=out),
            "gemm(out=), backend gemm_ex": lambda: gemm(a, b, out=out, backend="gemm_ex"),
            "gemm(out=), CuPy arrays": lambda: gemm(x, y, out=z),
            "gemm, new result": lambda: gemm(a, b),
            "gemm(out=, bias=)": lambda: gemm(a, b, out=out, bias=bias),
            "a plan": lambda: ours(a, b, out=out),
            "a bound plan": step,
            "cupy.matmul(out=)": lambda: cupy.matmul(x, y, out=z),
            "nvmath, planned": planned.execute,
        }
        times = call_times(ways)
    times |= call_times(
        {"nvmath.linalg.advanced.matmul": lambda: nvmath.linalg.advanced.matmul(a, b)}, 50, 5
    )
    for name, each in times.items():
        yield {"call": name, "us": each, "of torch.mm's time": each / times["torch.mm(out=)"]}


def first_calls() -> Iterator[Row]:
    """m changes on every call. The two sides take different values, as cuBLAS has a cache too.

    Shapes whose m is within one multiple of 8 share cuBLASLt's choice, so large steps cost more.
    """
    for n, k, step in ((1024, 1024, 1), (1024, 512, 8), (4099, 1024, 1)):
        a, b, out = operands(1000 + 800 * step, n, k, "NT", torch.float16)
        times: dict[str, list[float]] = {"gemm": [], "torch.mm": []}
        for number, m in enumerate(range(1000, len(a), step)):
            name, function = (("gemm", gemm), ("torch.mm", torch.mm))[number % 2]
            rows, result = a[:m], out[:m]
            torch.cuda.synchronize()
            start = time.perf_counter()
            function(rows, b, out=result)
            times[name].append((time.perf_counter() - start) * 1e6)
        yield {
            "shape": f"m x {n} x {k} NT, m in steps of {2 * step}",
            "gemm, median us": statistics.median(times["gemm"]),
            "gemm, 90th percentile": statistics.quantiles(times["gemm"], n=10)[-1],
            "torch.mm, median us": statistics.median(times["torch.mm"]),
            "torch.mm, 90th percentile": statistics.quantiles(times["torch.mm"], n=10)[-1],
        }
