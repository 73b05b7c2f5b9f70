"""Products of a matrix with its own transpose: one triangle of the result gives the other."""

from collections.abc import Iterable, Iterator
from typing import Literal

from gemm_core.planner.recipe import Schedule
from gemm_core.runtime.steps import Mirror, Step
from gemm_core.spec import GemmSpec, has_product, is_gated
from gemm_core.spec.dtypes import DOUBLES, HALVES
from gemm_core.spec.operands import regions_of
from gemm_core.spec.regions import Region

Symmetry = Literal["symmetric", "hermitian"]
_DTYPES = (*HALVES, "float32", "complex64", *DOUBLES)


def may_be_symmetric(spec: GemmSpec) -> bool:
    is_plain = spec.batch == 1 and not (spec.accumulate or spec.bias or spec.scaling)
    is_square = spec.m == spec.n > 1 and not is_gated(spec)
    return is_square and is_plain and spec.dtype in _DTYPES and has_product(spec)


def symmetry_of(spec: GemmSpec, a: Region, b: Region) -> Symmetry | None:
    """Given that a and b start at one address, and that alpha is real."""
    if not (may_be_symmetric(spec) and (a.shape, a.strides) == (b.shape[::-1], b.strides[::-1])):
        return None
    return "symmetric" if a.conj == b.conj else "hermitian"


class Mirrored:
    """Ends a schedule by mirroring its result, since a GEMM may sum the triangles differently."""

    def __init__(
        self, schedule: Schedule, spec: GemmSpec, views: Iterable[Region], symmetry: Symmetry
    ) -> None:
        out = (regions_of(spec) | {view.buffer: view for view in views})["out"]
        self._schedule = schedule
        self._mirror = Mirror(
            out if spec.layout == "row" else out.transposed(), symmetry == "hermitian"
        )
        self.specs, self.multiplies = schedule.specs, schedule.multiplies
        self.scratch_bytes = schedule.scratch_bytes

    def steps(self) -> Iterator[Step]:
        yield from self._schedule.steps()
        yield self._mirror
