"""compute="fp32_split": float32 accuracy from float16 tensor cores.

Each input is scaled by powers of two into float16's range and written as high + low. One multiply
of three times the depth then sums low * high, high * low and high * high; low * low is below
float32's precision.
"""

from collections.abc import Iterator

from gemm_core.machine.gpus import has_tensor_cores
from gemm_core.planner.recipe import PassContext, Recipe
from gemm_core.runtime.steps import Balance, MaxExponent, Split, Step
from gemm_core.spec.regions import Arena, Region, Regions, packed_strides

# Tensor cores truncate as they add, so their error grows with k. In pieces of this length, added
# up in true float32, the whole is as accurate as a float32 GEMM.
_PIECE = 1024


def split(context: PassContext) -> Recipe | None:
    recipe, env = context.recipe, context.env
    spec = recipe.spec
    if (recipe.compute or spec.compute) != "fp32_split":
        return None
    pointless = env.capability and not has_tensor_cores("float16", env.gpu, env.capability)
    # Its steps read b as it lies, and an Int4Matrix has no floats there.
    pointless = pointless or recipe.unpack
    # The two vectors of shifts run the whole length of k, and must leave room for the panels.
    if context.effort != "pad" or pointless or 8 * spec.k > recipe.scratch_limit // 2:
        return recipe._replace(compute="fp32")
    # cuBLAS's fastest kernels want a width in eights, though four float32 sums are aligned.
    copied = recipe.copying("a", "b", *["out"] * bool(spec.n % 8))
    return copied._replace(
        split=True,
        own_epilogue=True,
        dtype="float16",
        sum_dtype="float32",
        compute="fp32",
        multiples=(1, 8, 8),
        largest=(spec.batch, spec.m, spec.n, _PIECE),
    )


class SplitScratch:
    """The exponents of one block of out, and the steps that find and apply them."""

    def __init__(self, arena: Arena, batch: int, m: int, n: int, k: int) -> None:
        self._rows, self._columns = arena.take("int32", (batch, m)), arena.take("int32", (batch, n))
        self._a_shifts, self._b_shifts = (arena.take("int32", (batch, k)) for _ in range(2))

    def measure(self, a: Region, b: Region) -> Iterator[Step]:
        """Scale a's rows and b's columns, balance a against b along k, and scale again.

        Balancing first would let one huge row, with a zero in it, tilt every other row.
        """
        batch, _, k = a.shape
        sides = [
            (lines, _vector(maxima, batch, lines.shape[1]), _vector(shifts, batch, k))
            for lines, maxima, shifts in (
                (a, self._rows, self._a_shifts),
                (b.transposed(), self._columns, self._b_shifts),
            )
        ]
        for lines, maxima, shifts in sides:
            yield MaxExponent(lines, None, maxima)
            yield MaxExponent(lines.transposed(), maxima, shifts)
        yield Balance(sides[0][2], sides[1][2])
        for lines, maxima, shifts in sides:
            yield MaxExponent(lines, shifts, maxima)

    def halve(
        self, a: Region, b: Region, offset: int, a_panel: Region, b_panel: Region
    ) -> Iterator[Step]:
        """Fill the panels from the piece of k at `offset`. The small products are summed first."""
        for lines, panel, maxima, shifts, low_third in (
            (a, a_panel, self._rows, self._a_shifts, 0),
            (b.transposed(), b_panel.transposed(), self._columns, self._b_shifts, 1),
        ):
            batch, count, k = lines.shape
            depth = panel.shape[2] // 3
            thirds = [
                panel.block((0, 0, third * depth), (*panel.shape[:2], depth)) for third in range(3)
            ]
            yield Split(
                lines,
                _vector(maxima, batch, count),
                shifts.block((0, offset), (batch, k)),
                (thirds[1 - low_third], thirds[2]),
                thirds[low_third],
            )

    def exponents(self, batch: int, m: int, n: int) -> Regions:
        """Those of a's rows and b's columns, broadcast to the block's shape."""
        return {
            "a_exponents": self._rows._replace(shape=(batch, m, n), strides=(m, 1, 0)),
            "b_exponents": self._columns._replace(shape=(batch, m, n), strides=(n, 0, 1)),
        }


def _vector(region: Region, batch: int, length: int) -> Region:
    return region._replace(shape=(batch, length), strides=packed_strides((batch, length)))
