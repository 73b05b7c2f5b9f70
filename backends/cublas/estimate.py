"""How long cuBLAS takes, by the model in data/costs.toml."""

from gemm_core.data import table
from gemm_core.environment import Environment
from gemm_core.machine.gpus import has_tensor_cores, roofline, tensor_cores_from
from gemm_core.planner.cost import rate_name, slowdowns
from gemm_core.spec import GemmSpec, stored
from gemm_core.spec.alignment import ALIGNMENT, misalignments, tensor_core_inputs
from gemm_core.spec.dtypes import DTYPES
from gemm_core.spec.regions import round_up

_FAST_FLOAT64 = ((8, 0), (9, 0), (10, 0))
# cuBLAS computes whole tiles, however few of their rows are wanted, except for a single vector.
_TILE, _WIDE_TYPES_TILE = 64, 32


def gemm_time(spec: GemmSpec, aligned_bytes: int = ALIGNMENT) -> float:
    """In microseconds on the GPU that was measured, with a worst alignment of `aligned_bytes`."""
    return _microseconds(spec, aligned_bytes, 1, 1)


def estimate_seconds(spec: GemmSpec, env: Environment) -> float:
    faults = misalignments(spec) if alignment_matters(spec, env) else ()
    aligned_bytes = min((fault.aligned_bytes for fault in faults), default=ALIGNMENT)
    return _microseconds(spec, aligned_bytes, *slowdowns(env, rate_name(spec))) / 1e6


def triangle_seconds(spec: GemmSpec, env: Environment) -> float:
    """syrk's. It never splits k, so it needs enough tiles to fill the GPU."""
    costs, multiprocessors = (
        table("costs")["syrk"],
        roofline(env.gpu, env.capability).multiprocessors,
    )
    side = -(-spec.m // costs["tile"])
    tiles = side * (side + 1) // 2 + costs["idle"] * multiprocessors
    return float(estimate_seconds(spec, env) * tiles / side**2)


def _microseconds(spec: GemmSpec, aligned_bytes: int, memory: float, arithmetic: float) -> float:
    costs = table("costs")
    rates, row = costs["rate"][rate_name(spec)], costs["gemm"][str(aligned_bytes)]
    rate = rates.get(str(aligned_bytes)) or min(rates.values())
    side = _TILE if DTYPES[spec.dtype].size < 4 else _WIDE_TYPES_TILE
    tile = 1 if 1 in (spec.m, spec.n) else side
    operations = 2 * spec.batch * round_up(spec.m, tile) * round_up(spec.n, tile) * spec.k
    operations *= 4 if DTYPES[spec.dtype].kind == "complex" else 1
    nbytes = sum(
        (spec.batch if each.stride else 1)
        * each.lines
        * round_up(each.width * each.itemsize, ALIGNMENT)
        for each in stored(spec)
    )
    latency = row["start"] + row["ramp"] * min(spec.k / row["ramp_k"], 1)
    work = (arithmetic * operations / rate + memory * nbytes / row["bandwidth"]) / 1e6
    blocks = spec.batch * round_up(spec.m, side) * round_up(spec.n, side) / side**2
    return float(latency + max(work, blocks * costs["gemm"]["block"]))


def alignment_matters(spec: GemmSpec, env: Environment) -> bool:
    """Only tensor cores care. An unknown GPU is taken to have them."""
    inputs, capability = tensor_core_inputs(spec), env.capability
    if inputs == "float64":
        return capability is None or capability in _FAST_FLOAT64
    if spec.dtype == "int8" and spec.compute != "int32" and not spec.scaling:
        return False
    if capability is None:
        return tensor_cores_from(inputs) is not None
    return has_tensor_cores(inputs, env.gpu, capability)
