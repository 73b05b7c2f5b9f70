"""How long cuBLAS takes, by the model in data/costs.toml."""

from gemm_core.backends.cuda.launcher import pieces
from gemm_core.data import table
from gemm_core.environment import Environment
from gemm_core.machine.gpus import has_tensor_cores, roofline, tensor_cores_from
from gemm_core.planner.cost import rate_name, slowdowns
from gemm_core.spec import GemmSpec, stored
from gemm_core.spec.alignment import ALIGNMENT, misalignments, tensor_core_inputs
from gemm_core.spec.dtypes import DOUBLES, DTYPES
from gemm_core.spec.regions import round_up

_FAST_FLOAT64 = ((8, 0), (9, 0), (10, 0))


def gemm_time(spec: GemmSpec, aligned_bytes: int = ALIGNMENT) -> float:
    """In microseconds on the GPU that was measured, with a worst alignment of `aligned_bytes`."""
    return _microseconds(spec, aligned_bytes, 1, 1)


def estimate_seconds(spec: GemmSpec, env: Environment) -> float:
    faults = misalignments(spec) if alignment_matters(spec, env) else ()
    aligned_bytes = min((fault.aligned_bytes for fault in faults), default=ALIGNMENT)
    seconds = _microseconds(spec, aligned_bytes, *slowdowns(env, rate_name(spec))) / 1e6
    blocks = table("costs")["gemm"]["block_scales"]
    return seconds * blocks["share"] + blocks["start"] / 1e6 if spec.scaling == "block" else seconds


def triangle_seconds(spec: GemmSpec, env: Environment) -> float:
    """syrk's. It never splits k, so it needs enough tiles to fill the GPU."""
    costs, gpu = table("costs")["syrk"], roofline(env.gpu, env.capability)
    side = pieces(spec.m, costs["tile"])
    tiles = side * (side + 1) // 2 + costs["idle"] * gpu.multiprocessors
    slowdown = costs["short_slowdown"] if spec.k < costs["shortest_k"] else 1
    return float(estimate_seconds(spec, env) * slowdown * tiles / side**2)


def _tiles(spec: GemmSpec, aligned_bytes: int) -> tuple[int, float]:
    """The results that cuBLAS computes, which are whole tiles, and the blocks that it launches."""
    is_narrow, is_vector = DTYPES[spec.dtype].size < 4, 1 in (spec.m, spec.n)
    least = 64 if is_narrow else 32
    step = least if is_vector or aligned_bytes == ALIGNMENT else 32
    results = spec.batch * max(round_up(spec.m, step), least) * max(round_up(spec.n, step), least)
    blocks = results / least**2
    if not is_vector:
        is_halved = spec.dtype == "complex128" and min(spec.m, spec.n) <= least // 2
        return results // (1 + is_halved), blocks
    # A vector has kernels of its own, except on tensor cores.
    return results if is_narrow else spec.batch * spec.m * spec.n, max(blocks / 4, spec.batch)


def _microseconds(spec: GemmSpec, aligned_bytes: int, memory: float, arithmetic: float) -> float:
    costs, is_vector = table("costs"), 1 in (spec.m, spec.n)
    rates, rows = costs["rate"][rate_name(spec)], costs["gemm"]
    rate = rates.get(str(ALIGNMENT if is_vector else aligned_bytes)) or min(rates.values())
    aligned = rows[str(ALIGNMENT)]
    row = aligned if is_vector or spec.dtype in DOUBLES else rows[str(aligned_bytes)]
    results, blocks = _tiles(spec, aligned_bytes)
    operations = results * spec.k * (8 if DTYPES[spec.dtype].kind == "complex" else 2)
    nbytes = sum(
        (spec.batch if each.stride else 1)
        * each.lines
        * round_up(each.width * each.itemsize, ALIGNMENT)
        for each in stored(spec)
    )
    # What misalignment adds is the kernel's time, and not the memory's.
    added = (1 / row["bandwidth"] - 1 / aligned["bandwidth"]) * min(memory, arithmetic)
    times = arithmetic * operations / rate, nbytes * (memory / aligned["bandwidth"] + added)
    ramp = min(spec.k / row["ramp_k"], 1)
    work = sum(times) - min(times) * row.get("overlap", 0) * ramp
    one_sum = spec.k * rows["term"] * (spec.batch > 1)
    latency = row["start"] + row["ramp"] * ramp
    return float(latency + max(work / 1e6, blocks * rows["block"], one_sum))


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
