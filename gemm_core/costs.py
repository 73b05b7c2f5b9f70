"""Estimates of how long work takes, in microseconds, from the constants in data/costs.toml."""

from gemm_core.alignment import ALIGNMENT, tensor_core_inputs
from gemm_core.environment import Environment
from gemm_core.spec import GemmSpec, stored
from gemm_core.steps import round_up
from gemm_core.tables import table

_TILE = 64  # cuBLAS computes whole tiles, however few of their rows are wanted.


def matrix_bytes(spec: GemmSpec) -> dict[str, int]:
    return {
        matrix.name: (spec.batch if matrix.stride else 1)
        * matrix.lines
        * round_up(matrix.width * matrix.itemsize, ALIGNMENT)
        for matrix in stored(spec)
    }


def gemm_time(spec: GemmSpec, aligned_bytes: int = ALIGNMENT) -> float:
    """One tensor-core GEMM whose worst alignment is `aligned_bytes`."""
    costs, inputs = table("costs"), tensor_core_inputs(spec)
    rates = costs["rate"].get(inputs) or costs["rate"]["int8" if "float8" in inputs else "float16"]
    rate = rates.get(str(aligned_bytes)) or min(rates.values())
    row = costs["gemm"][str(aligned_bytes)]
    operations = 2 * spec.batch * round_up(spec.m, _TILE) * round_up(spec.n, _TILE) * spec.k
    moving = sum(matrix_bytes(spec).values()) / row["bandwidth"]
    latency = row["start"] + row["ramp"] * min(spec.k / row["ramp_k"], 1)
    return float(latency + (operations / rate + moving) / 1e6)


def copy_time(nbytes: int) -> float:
    copy = table("costs")["copy"]
    return float(copy["start"] + 2 * nbytes / copy["bandwidth"] / 1e6)


def margin(env: Environment) -> float:
    return float(table("costs")["margin"]["measured" if env.cc == "9.0" else "other"])
