"""How long a tiling takes, by the model in data/costs.toml."""

from math import hypot

from gemm_core.backends.cuda.launcher import pieces
from gemm_core.backends.tiled.boxes import Box
from gemm_core.backends.tiled.tiling import WARP, Tiled
from gemm_core.data import table
from gemm_core.environment import Environment
from gemm_core.machine.gpus import roofline
from gemm_core.planner.cost import bytes_moved, memory_rate, slowdowns
from gemm_core.spec.dtypes import DTYPES, sum_dtype

# Hopper's. Other GPUs have less shared memory, which the margin for unmeasured GPUs covers.
_SHARED_BYTES, _THREADS, _SCHEDULERS = 227 * 2**10, 1536, 4


def _copies(box: Box) -> float:
    """The instructions with which a block fetches a box."""
    length = box.matrices * box.lines * box.width // box.runs * DTYPES[box.dtype].size
    each = pieces(length, 16) + 1 if box.is_skewed else pieces(length, box.alignment)
    return box.runs * each / WARP


def _instructions(tiled: Tiled, env: Environment, multiprocessors: int) -> float:
    """Those of one block, each weighted by what it was measured to cost."""
    costs, spec, tiling = table("costs")["tiled"], tiled.spec, tiled.tiling
    warps, sums = tiling.threads // WARP, DTYPES[sum_dtype(spec.out_dtype)]
    step = pieces(tiling.parts * tiling.lanes, WARP) * tiling.multiplying(sums)
    plain = "float64" if spec.compute == "fp64" else "float32"
    _, slowdown = slowdowns(env, plain if tiling.core == "Fma" else "float16")
    step *= costs[tiling.core] * slowdown * multiprocessors / costs["multiprocessors"]
    step += costs["step"] * warps * (tiling.core != "Direct")
    for box in (tiled.a, tiled.b):
        step += _copies(box) * (costs["copy"] + costs["shift"] * box.is_skewed)
    ragged_runs = tiled.results.runs * (tiled.results.alignment < 16)
    last = (costs["result"] * tiling.sums + costs["slices"] * tiling.adding_slices) * warps
    last += costs["ragged"] * ragged_runs
    return float(tiled.steps * step + last)


def _int4_seconds(tiled: Tiled, env: Environment) -> float:
    costs, tiling = table("costs")["int4"], tiled.tiling
    multiprocessors = roofline(env.gpu, env.capability).multiprocessors
    memory = costs["memory"] * bytes_moved(tiled.spec) / memory_rate(env) * 1e6
    # What one warp does in a step, in nanoseconds of a multiprocessor.
    step = (
        tiling.n * (costs["column"] + costs["product"] * pieces(tiling.m, 16))
        + costs["row"] * tiling.m
    )
    warp_steps = pieces(tiled.spec.k, tiling.k // tiling.slices)
    block = warp_steps * step + costs["sum"] * tiling.slices * tiling.m * tiling.n
    issue = pieces(tiled.blocks, multiprocessors) * block / 1e3
    alone = costs["wait"] + tiled.steps * (costs["read"] + costs["alone"] * step / 1e3)
    latency = pieces(tiled.blocks, multiprocessors * tiled.resident) * alone
    return float(costs["start"] + hypot(memory, issue, latency)) / 1e6


def estimate_seconds(tiled: Tiled, env: Environment) -> float:
    """Memory, the issue of instructions or their latency may hold it back, and they overlap."""
    costs, tiling = table("costs")["tiled"], tiled.tiling
    if tiling.core == "Int4":
        return _int4_seconds(tiled, env)
    multiprocessors = roofline(env.gpu, env.capability).multiprocessors
    by_registers = (
        tiled.resident if tiled.resident * tiling.threads < 1024 else _THREADS // tiling.threads
    )
    at_once = max(min(_SHARED_BYTES // (tiled.shared_bytes + 1024), by_registers), 1)
    memory = bytes_moved(tiled.spec) / memory_rate(env) * 1e6
    block = _instructions(tiled, env, multiprocessors) / costs["issue_rate"]

    alone = costs["alone"] * block * _SCHEDULERS * WARP / tiling.threads
    if tiling.core == "Direct":
        alone, waiting = alone + costs["read"] * tiled.steps, 0
    else:
        waiting = costs["waiting"] * memory / (at_once * tiled.stages)
    issue = pieces(tiled.blocks, multiprocessors) * block
    latency = pieces(tiled.blocks, multiprocessors * at_once) * alone + waiting
    adding = costs["split"] + tiled.workspace_bytes / 1e6 if tiled.splits > 1 else 0
    return float(costs["start"] + hypot(memory, issue, latency) + adding) / 1e6
