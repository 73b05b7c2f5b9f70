"""Shapes from real uses, and seeded random ones of the same families."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from gemm_core.spec.dtypes import DTYPES, HALVES

_REAL = (*HALVES, "float32", "float64")
_FLOATS = (*_REAL, "complex64", "complex128")
_LAYOUTS = ("NN", "NT", "TN", "TT")


class Shape(NamedTuple):
    group: str
    use: str
    batch: int
    m: int
    n: int
    k: int
    layout: str
    dtype: str

    def __str__(self) -> str:
        count = f"{self.batch} of " * (self.batch > 1)
        return f"{count}{self.m} x {self.n} x {self.k} {self.layout} {self.dtype}"

    @property
    def nbytes(self) -> int:
        elements = self.m * self.k + self.k * self.n + self.m * self.n
        return self.batch * elements * DTYPES[self.dtype].size

    @property
    def operations(self) -> int:
        each = 8 if DTYPES[self.dtype].kind == "complex" else 2
        return each * self.batch * self.m * self.n * self.k


def listed() -> Iterator[Shape]:
    with Path(__file__).with_name("roofline.csv").open() as file:
        for row in csv.DictReader(file):
            batch, m, n, k = (int(row[name]) for name in ("batch", "m", "n", "k"))
            layout = row["trans_a"] + row["trans_b"]
            yield Shape(row["group"], row["use"], batch, m, n, k, layout, row["dtype"])


def _between(rng: Random, least: float, most: float) -> int:
    """Uniform in the logarithm."""
    return int(least * ((most + 1) / least) ** rng.random())


def _grown(rng: Random, shape: Shape, axis: str) -> Shape:
    """To a size in the range of its group's listed shapes."""
    sizes = [each.nbytes for each in listed() if each.group == shape.group]
    each = shape._replace(**{axis: 2}).nbytes - shape._replace(**{axis: 1}).nbytes
    return shape._replace(**{axis: _between(rng, min(sizes), max(sizes)) // each})


def tiny(rng: Random) -> Shape:
    m, n, k = (rng.randint(1, 16) for _ in "mnk")
    shape = Shape("tiny", "random", 1, m, n, k, rng.choice(_LAYOUTS), rng.choice(_FLOATS))
    return _grown(rng, shape, "batch")


def small(rng: Random) -> Shape:
    m, n, k = (_between(rng, 16, 200) for _ in "mnk")
    shape = Shape("small", "random", 1, m, n, k, rng.choice(_LAYOUTS), rng.choice(HALVES))
    return _grown(rng, shape, "batch")


def thin(rng: Random) -> Shape:
    """A huge m, a huge k or one short side, in the proportions of the listed shapes."""
    (kind,) = rng.choices(("m", "k", "side"), (5, 5, 4))
    dtype, layout = rng.choice(_REAL), rng.choice(("NN", "NT"))
    if kind == "m":
        m, n, k = 1, _between(rng, 2, 16), _between(rng, 2, 64)
    elif kind == "k":
        m, n, k, layout = _between(rng, 2, 16), _between(rng, 2, 16), 1, rng.choice(("TN", "NT"))
    else:
        short, long = _between(rng, 3, 64), _between(rng, 64, 4096)
        n, k = rng.choice(((short, long), (min(long, 256), short)))
        m, kind, dtype = 1, "m", rng.choice(HALVES)
    return _grown(rng, Shape("thin", "random", 1, m, n, k, layout, dtype), kind)


def decode(rng: Random) -> Shape:
    n, k = 256 * _between(rng, 4, 112), 256 * _between(rng, 3, 56)
    return Shape("decode", "random", 1, _between(rng, 1, 32), n, k, "NT", rng.choice(HALVES))


def vocabulary(rng: Random) -> Shape:
    m, n, k = rng.randint(8, 32), _between(rng, 30_000, 150_000) | 1, 256 * _between(rng, 3, 16)
    return Shape("vocabulary", "random", 1, m, n, k, "NT", rng.choice(HALVES))


def misaligned(rng: Random) -> Shape:
    """With as much arithmetic as the listed ones, and one side or all three no multiple of 8."""
    sizes = [each.operations for each in listed() if each.group == "misaligned"]
    while True:
        odd = rng.choice(("m", "n", "n", "k", "mnk"))
        m, n, k = (8 * _between(rng, 4, 6400) + rng.randint(1, 7) * (each in odd) for each in "mnk")
        layout = "TN" if odd == "m" else rng.choice(("NN", "NT"))
        shape = Shape("misaligned", "random", 1, m, n, k, layout, "bfloat16")
        if min(sizes) <= shape.operations <= max(sizes):
            return shape


def gram(rng: Random) -> Shape:
    side, k = (8 * _between(rng, 384, 1024) for _ in "mk")
    return Shape("gram", "random", 1, side, side, k, rng.choice(("NT", "TN")), "bfloat16")


def layer(rng: Random) -> Shape:
    m, n, k = _between(rng, 2048, 8192), 256 * _between(rng, 8, 64), 256 * _between(rng, 4, 32)
    return Shape("layer", "random", 1, m, n, k, "NT", "bfloat16")


def anything(rng: Random) -> Shape:
    """Sides from 1 and batches to a million, within 1 GB and 10^11 operations."""
    while True:
        batch = rng.choice((1, _between(rng, 2, 10**6)))
        m, n, k = (_between(rng, 1, rng.choice((2**8, 2**13, 2**13, 2**24))) for _ in "mnk")
        shape = Shape("any", "random", batch, m, n, k, rng.choice(_LAYOUTS), rng.choice(_FLOATS))
        if shape.nbytes <= 2**30 and shape.operations <= 10**11:
            return shape


def drawn(family: Callable[[Random], Shape], count: int, seed: int) -> list[Shape]:
    rng = Random(f"{family.__name__} {seed}")
    return [family(rng) for _ in range(count)]
