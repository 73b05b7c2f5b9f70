"""The schedules that need no remedy."""

from collections.abc import Iterator

from gemm_core.spec import GemmSpec, has_product
from gemm_core.steps import Epilogue, Multiply, Region, Step, matrix_regions, vector_regions


class Direct:
    """One multiply; or none, if there is nothing to sum. (Some cuBLAS versions crash on k = 0.)"""

    scratch_bytes = 0

    def __init__(self, spec: GemmSpec, out: Region | None = None) -> None:
        self._spec, self._out = spec, out
        self.specs: tuple[GemmSpec, ...] = (spec,) if has_product(spec) else ()

    def steps(self) -> Iterator[Step]:
        spec = self._spec
        a, b, out = matrix_regions(spec)
        bias, a_scale, b_scale = vector_regions(spec)
        if self.specs:
            yield Multiply(spec, a, b, out, None, None, bias, a_scale, b_scale)
        elif spec.batch and spec.m and spec.n:
            yield Epilogue(None, self._out or out, bias, activation=spec.activation)
