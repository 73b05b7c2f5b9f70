"""How long a tiling takes, by the model in data/costs.toml. It counts waves of tiles."""

from collections.abc import Mapping
from math import ceil, gcd

from gemm_core.backends.cuda.launcher import most_strips, pieces
from gemm_core.backends.hopper.tensor_maps import LINE, SLAB, Operand
from gemm_core.backends.hopper.tiling import Tiled
from gemm_core.data import table
from gemm_core.environment import Environment
from gemm_core.machine.gpus import roofline
from gemm_core.planner.cost import bytes_moved, memory_rate

Costs = Mapping[str, float]


def _longest(*times: float) -> float:
    """Limits that come close to each other add up in part."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _lines_from_l2(operand: Operand, sharers: int, costs: Costs) -> float:
    """A line that does not start where one of L2's does lies in two of them."""
    start = gcd(operand.matrix.ld * operand.matrix.itemsize, LINE)
    weight = 1 if start == LINE else costs["straddled" if start >= 32 else "split_sector"]
    return operand.loaded_bytes / LINE * weight / sharers


def _step(tiled: Tiled, busy: float, costs: Costs) -> float:
    """One step along k, in nanoseconds. `busy` is the share of the multiprocessors at work."""
    config, a, b = tiled.config, tiled.a, tiled.b
    shifted = sum(each.shared_bytes for each in (a, b) if each.is_skewed) / LINE
    in_shared = config.m / SLAB * (SLAB + config.n) + (a.loaded_bytes + b.loaded_bytes) / LINE
    from_l2 = _lines_from_l2(a, config.across, costs) + _lines_from_l2(b, config.down, costs)
    multiplying = costs["multiply"] * config.m * (config.n if b.along_k else b.shared_bytes // LINE)
    if tiled.spec.scaling == "block":
        multiplying += costs["promotion"] + costs["promoted"] * config.sums
    return _longest(
        multiplying,
        costs["shared_line"] * in_shared + costs["shifted_line"] * shifted,
        costs["l2_line"] * from_l2 * busy,
        costs["step"] + costs["shifting"] * shifted,
    )


def _epilogue(tiled: Tiled, costs: Costs) -> float:
    """For one warpgroup's part of a tile, in nanoseconds."""
    spec, is_ragged = tiled.spec, not tiled.writes_aligned
    extras = {
        "ragged": is_ragged,
        "mirrored_ragged" if is_ragged else "mirrored": tiled.mirrors,
        "vectors": spec.bias or spec.scaling,
        "accumulate": spec.accumulate,
        "gelu" if spec.activation == "gelu" else "activation": spec.activation,
    }
    each = costs["byte"] * tiled.out.itemsize + sum(costs[name] for name in extras if extras[name])
    return costs["tile"] + each * tiled.config.sums * tiled.width / tiled.config.n


def _likely_tiles(tiled: Tiled) -> int:
    """If the groups' sizes are spread widely, as experts' are: geometrically, round their mean."""
    spec, height = tiled.spec, tiled.config.down * tiled.config.m
    goes_on = int(spec.m) / (int(spec.m) + spec.batch)
    strips = spec.batch * goes_on / (1 - goes_on**height)
    return ceil(tiled.tiles * min(strips / most_strips(spec, height), 1))


def estimate_seconds(tiled: Tiled, env: Environment) -> float:
    costs, tiles = table("costs")["hopper"], tiled.tiles
    multiprocessors = roofline(env.gpu, env.capability).multiprocessors
    waves: float = pieces(tiles, multiprocessors)
    if tiled.spec.grouped:
        tiles = _likely_tiles(tiled)
        waves = max(tiles / multiprocessors + 0.5, 1)
    loop = tiled.steps * _step(tiled, tiles / waves / multiprocessors, costs)
    loop *= 1 + costs["cluster"] * (tiled.config.blocks > 1)
    epilogue = _epilogue(tiled, costs)
    later = loop + epilogue
    if tiled.config.takes_turns:
        later = _longest(loop + costs["unhidden"] * epilogue, later / 2)
    work = loop + epilogue + (waves - 1) * later
    memory = costs["memory"] * bytes_moved(tiled.spec) / memory_rate(env) * 1e9
    return float(costs["start"] + costs["share"] * _longest(work, memory) / 1e3) / 1e6
