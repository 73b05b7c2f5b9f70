"""Plans a grouped product. Only the GPU knows its groups' sizes, so no pass can cut or pad it."""

from collections.abc import Iterator
from math import gcd

from gemm_core import registry
from gemm_core.backend import BaseBackend
from gemm_core.planner.candidates import Candidate, Family, Request
from gemm_core.planner.panels import Direct
from gemm_core.planner.recipe import Schedule
from gemm_core.runtime.steps import Copy, Epilogue, Multiply, Step
from gemm_core.spec import GemmSpec, derive, is_gated
from gemm_core.spec.dtypes import DTYPES, sum_dtype
from gemm_core.spec.operands import regions_of
from gemm_core.spec.regions import Arena

_NARROWEST = 64


class Ungated:
    """swiglu as a step: some gates and their partners are multiplied into scratch at a time."""

    def __init__(self, spec: GemmSpec, scratch_limit: int) -> None:
        self._spec, arena, dtype = spec, Arena(), sum_dtype(spec.out_dtype)
        self._bias = arena.take(dtype, (spec.batch, spec.n)) if spec.bias else None
        room = (scratch_limit - arena.size) // (2 * spec.m * DTYPES[dtype].size)
        half = spec.n // 2
        width = min(max(room // _NARROWEST, 1) * _NARROWEST, half)
        self._sums = arena.take(dtype, (1, spec.m, 2 * width), (0, 2 * width, 1))
        self._parts = [(start, min(width, half - start)) for start in range(0, half, width)]
        step = 1 if spec.trans_b == "N" else spec.ldb
        offsets = half * step * DTYPES[spec.dtype].size, half * DTYPES[dtype].size
        self._specs = {
            size: derive(
                spec, n=size, activation=None, out_dtype=dtype, ldc=2 * width,
                alignment=gcd(spec.alignment, *offsets),
            )
            for _, size in self._parts
        }  # fmt: skip
        self.specs, self.multiplies = tuple(self._specs.values()), 2 * len(self._parts)
        self.scratch_bytes = arena.size

    def steps(self) -> Iterator[Step]:
        spec, whole = self._spec, regions_of(self._spec)
        if self._bias:
            yield Copy(self._bias._replace(buffer="bias", dtype=spec.out_dtype), self._bias)
            whole["bias"] = whole["bias"]._replace(buffer=self._bias.buffer, dtype=self._bias.dtype)
        for start, size in self._parts:
            for up in (0, 1):
                corner = 0, 0, start + up * spec.n // 2
                parts = {
                    name: whole[name].block(corner, (*whole[name].shape[:2], size))
                    for name in ("b", "bias")
                    if name in whole
                }
                sums = self._sums.block((0, 0, up * size), (1, spec.m, size))
                yield Multiply(self._specs[size], whole | parts | {"out": sums})
            out = whole["out"].block((0, 0, start), (1, spec.m, size))
            yield Epilogue(
                self._sums._replace(shape=(1, spec.m, 2 * size)), out, {}, "swiglu", 1, 0
            )


def grouped_candidate(request: Request) -> Candidate:
    """The first backend that takes it."""
    spec, named = request.spec, request.options.backend
    backends = [registry.backend_named(named)] if named else list(registry.backends())
    if not named:
        backends = [each for each in backends if "groups" in each.formats] or backends
    schedules: list[Schedule] = [Direct(spec)]
    if is_gated(spec) and schedules[0].specs:
        schedules.append(Ungated(spec, request.scratch_limit))
    for schedule in schedules:
        for backend in backends:
            family, specs = Family(request, backend, [backend]), schedule.specs
            if not any(family.objections(backend, each) for each in specs):
                takers: list[BaseBackend | None] = [backend] * max(len(specs), 1)
                return Candidate(family, schedule, takers, (), {}, [], "auto")
    # The last is the most general, so its objections explain the refusal best.
    family, schedule = Family(request, backends[0], backends[::-1]), schedules[-1]
    return Candidate(family, schedule, [None] * len(schedule.specs), (), {}, [], "auto")
