"""Products of a matrix with its own transpose: one triangle of the result gives the other."""

from collections.abc import Iterator

from gemm_core.planner.recipe import Schedule
from gemm_core.runtime.steps import Mirror, Step
from gemm_core.spec import GemmSpec, has_product
from gemm_core.spec.dtypes import DOUBLES
from gemm_core.spec.operands import regions_of

_DTYPES = ("float32", "complex64", *DOUBLES)


def may_be_symmetric(spec: GemmSpec) -> bool:
    """Whether it is, if a and b have one address and alpha is real. With a conjugate, Hermitian."""
    is_mirrored = (spec.m, spec.lda) == (spec.n, spec.ldb) and (
        (spec.trans_a == "N") != (spec.trans_b == "N")
    )
    is_plain = spec.batch == 1 and not (spec.accumulate or spec.bias or spec.scaling)
    return is_mirrored and is_plain and spec.dtype in _DTYPES and has_product(spec)


def conjugates(spec: GemmSpec) -> bool:
    return "C" in (spec.trans_a, spec.trans_b)


class Mirrored:
    """Ends a schedule by mirroring its result, since a GEMM may sum the triangles differently."""

    def __init__(self, schedule: Schedule, spec: GemmSpec) -> None:
        self._schedule, self._spec = schedule, spec
        self.specs, self.multiplies = schedule.specs, schedule.multiplies
        self.scratch_bytes = schedule.scratch_bytes

    def steps(self) -> Iterator[Step]:
        yield from self._schedule.steps()
        out = regions_of(self._spec)["out"]
        yield Mirror(
            out if self._spec.layout == "row" else out.transposed(), conjugates(self._spec)
        )
