"""A configuration is a block's budget. Here it becomes a tiling for one spec."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gemm_core.backends.cuda.launcher import pieces
from gemm_core.backends.tiled.tiling import WARP, Core, Tiling
from gemm_core.spec import GemmSpec, derive
from gemm_core.spec.dtypes import DTYPES, DType, sum_dtype
from gemm_core.spec.int4 import DEPTH
from gemm_core.spec.regions import round_up

# The bytes of sums that a thread may hold.
_SUMS = {"Fma": 128, "Mma": 256, "Direct": 256}
# Tensor cores round their sums towards zero, so the error grows in step with a sum's length.
_LONGEST_SUM = 2**14


class Config(NamedTuple):
    core: Core
    threads: int
    # Shared memory for the inputs of all stages, or for the results, before any padding.
    kilobytes: float
    # The tile's largest extent along the shorter of m and n, and along the longer if k is cut.
    short: int = 64
    long: int = 32
    stages: int = 2
    # k is split until each multiprocessor has this many blocks.
    waves: int = 4
    # Whether one thread or warp adds up each sum, in the order of k.
    in_order: bool = False


def _coarse(count: int) -> int:
    """Rounded down to 1, 2, 3, 4, 6, 8, 12 and so on, so that tiles are whole vectors and warps."""
    shift = max(count.bit_length() - 2, 0)
    return max(count >> shift << shift, 1)


def _side(extent: int, most: int, unit: int) -> int:
    """Equal tiles of at most `most`."""
    if extent <= most:
        return round_up(extent, unit)
    if extent > 8 * most:
        return round_up(most, unit)
    return round_up(pieces(extent, pieces(extent, most)), max(unit, 8 if most >= 8 else 1))


def tiling_for(spec: GemmSpec, config: Config, multiprocessors: int) -> Tiling:
    """For a row-major spec."""
    if config.core == "Int4":
        warps = config.threads // WARP
        rows = min(max(1 << (spec.m - 1).bit_length(), 8), config.short)
        return Tiling(
            "Int4", 1, rows, config.long, warps * DEPTH, rows, config.long, warps, config.threads
        )
    # A tile suits one group, and no count of tokens makes a kernel of its own.
    if spec.grouped == "m":
        spec = derive(spec, grouped=None, batch=1, m=16 if spec.m <= 16 * spec.batch else 2**20)
    elif spec.grouped:
        spec = derive(spec, grouped=None, batch=1, k=2**20)
    size, sums = DTYPES[spec.dtype].size, DTYPES[sum_dtype(spec.out_dtype)]
    unit, depth_unit = (1, 1) if config.core == "Fma" else (8, 16)
    inputs = int(config.kilobytes * 1024) // size
    results = min(
        int(config.kilobytes * 1024) // DTYPES[spec.out_dtype].size,
        config.threads * _SUMS[config.core] // sums.size,
    )
    shorter, longer = sorted((spec.m, spec.n))
    if spec.batch == 1 and spec.trans_a == "N" and spec.m > max(spec.n, 64):
        longer = 2**63  # It may count tokens, and each count must not compile a kernel of its own.
    short = _side(shorter, config.short, unit)
    long = _side(longer, _coarse(min(config.long, results // short)), unit)
    matrices, depth = 1, round_up(spec.k, depth_unit)
    if config.core == "Direct":
        room = min(inputs // (short + long), 2 * spec.k - 1)
        depth = max(1 << room.bit_length() >> 1, config.threads)
    # One step has no slices, so a few long sums would leave most threads idle.
    elif (short + long) * depth <= inputs and depth <= 16 * max(short * long, 16):
        long = _side(longer, _coarse(min(inputs // depth - short, results // short)), unit)
        if short >= shorter and long >= longer and spec.batch > 1:
            matrices = _coarse(min(inputs // ((short + long) * depth), results // (short * long)))
    else:
        room = min(inputs // ((short + long) * config.stages), spec.k - 1)
        depth = max(1 << room.bit_length() >> 1, depth_unit, 16 // size)
    m, n = (short, long) if spec.m <= spec.n else (long, short)
    tiles = pieces(spec.batch, matrices) * pieces(spec.m, m) * pieces(spec.n, n)
    splits = min(config.waves * multiprocessors // tiles, spec.k // (depth * config.stages))
    tile = Tiling(config.core, matrices, m, n, depth, 1, 1, 1, config.threads, config.stages)
    if config.in_order:
        return _with_parts(tile, sums, 0)
    steps = pieces(spec.k, depth * max(splits, 1))
    tile = _with_parts(tile, sums, _coarse(min(steps, 256)) if spec.k > depth else 0)
    return tile._replace(splits=max(splits, pieces(spec.k, _LONGEST_SUM * tile.slices)))


@lru_cache(maxsize=256)
def _with_parts(tile: Tiling, sums: DType, steps: int) -> Tiling:
    """Shares the tile among the threads or warps, in the way that takes the fewest instructions.

    `steps` is about the number of a block's tiles along k, and 0 if k is not to be sliced.
    """
    if tile.core == "Direct":
        return tile._replace(part_m=tile.m, part_n=tile.n, slices=tile.threads // WARP)

    def shared_out(part_m: int, part_n: int) -> Tiling:
        tiling = tile._replace(part_m=part_m, part_n=part_n)
        # Those that would be idle take slices of k.
        spare = tiling.threads // (tiling.parts * tiling.lanes) if steps else 1
        most = tile.k // (16 if tile.core == "Mma" else 1)
        return tiling._replace(slices=min(max(1 << spare.bit_length() >> 1, 1), most))

    def cost(tiling: Tiling) -> tuple[bool, float]:
        warps = pieces(tiling.parts * tiling.lanes, WARP) + tiling.rounds * tiling.threads // WARP
        storing = (3 * tiling.sums + tiling.adding_slices / 4) / (tiling.rounds * max(steps, 1))
        room = 1 if tile.core == "Mma" and tiling.slices > 1 else 1.5
        spills = tiling.sums * sums.size > room * _SUMS[tile.core]
        return spills, warps * (tiling.multiplying(sums) + storing + 20)

    if tile.core == "Mma":
        downs = {min(round_up(pieces(tile.m, count), 16), tile.m) for count in (1, 2, 4, 8, 16)}
        acrosses = {round_up(pieces(tile.n, count), 8) for count in (1, 2, 4, 8, 16)}
    else:
        downs, acrosses = (
            {pieces(side, pieces(side, each)) for each in (1, 2, 4, 8)} for side in (tile.m, tile.n)
        )
    return min((shared_out(*part) for part in product(sorted(downs), sorted(acrosses))), key=cost)
