"""Executables for a range of m, as a model needs whose number of tokens keeps changing.

Both ends of a range are planned. If they make the same steps but for their sizes, then so does
every m between them, since the planner weighs its estimates at the top. So a result's bits never
depend on which calls came before.
"""

from itertools import islice
from math import prod
from typing import Any, NamedTuple, cast

from gemm_core import registry
from gemm_core.compiler import MOST_STEPS, compile_steps, first_to_compile
from gemm_core.dispatch.grouped import lower_any
from gemm_core.dispatch.preamble import Lowering
from gemm_core.dispatch.signature import MatmulParams, Signature
from gemm_core.errors import PrepareError
from gemm_core.planner.decision import Decision, decide
from gemm_core.planner.peel import Peeled
from gemm_core.runtime.devices import Device
from gemm_core.runtime.executable import Executable, Size, range_top, range_width
from gemm_core.runtime.steps import Step
from gemm_core.spec import GemmSpec, derive
from gemm_core.spec.operands import OPERANDS
from gemm_core.spec.regions import SCRATCH, Region
from gemm_core.tuning.cache import has_tuned_relatives


class RangeKey(NamedTuple):
    """A signature in which a, out and c have no rows, and the largest m of a range."""

    signature: Signature
    top: int

    @property
    def bottom(self) -> int:
        return max(self.top - range_width(self.top) + 1, 2)

    def at(self, m: int) -> Signature:
        operands = tuple(
            (
                region._replace(shape=(m, region.shape[1]))
                if region.shape[:1] == (-1,)
                else region,
                at,
            )
            for region, at in self.signature.operands
        )
        return self.signature._replace(operands=operands)


class _Unlike(Exception):
    pass


def _is_one_matrix(region: Region) -> bool:
    """Whether its rows, over all its leading axes, are contiguous and evenly spaced."""
    *outer, (rows, step), (columns, across) = zip(region.shape, region.strides, strict=True)
    for extent, stride in reversed(outer):
        if extent != 1 and stride != rows * step:
            return False
        rows *= extent
    return across == 1 and 2 <= columns <= step


def key_of(signature: Signature) -> tuple[RangeKey | None, int]:
    """With its m. There is none unless any other m would be lowered in the same way."""
    params, regions = signature.params, signature.regions
    leading = regions["a"].shape[:-1]
    if (
        signature.on_host
        or signature.direct
        or signature.same_start
        or signature.options.tune
        or not (isinstance(params, MatmulParams) and params.trans_a is False)
        or params.grouped == "k"
        or not (len(regions["b"].shape) == 2 or params.grouped or signature.packing)
        or (m := prod(leading)) < 2
    ):
        return None, 0
    operands = []
    for region, alignment in signature.operands:
        axes = OPERANDS[region.buffer].axes
        # A c may be one row for all, and a scale one value for all.
        shared = (region.buffer == "c" and len(region.shape) < 2) or (
            axes == "m" and prod(region.shape) == 1
        )
        if "m" in axes and not shared:
            if axes == "m" or region.shape[:-1] != leading or not _is_one_matrix(region):
                return None, 0
            region = region._replace(shape=(-1, region.shape[-1]), strides=region.strides[-2:])
        operands.append((region, alignment))
    return RangeKey(signature._replace(operands=tuple(operands)), range_top(m)), m


def compile_range(
    key: RangeKey, m: int, first: Decision, device: Device
) -> tuple[Lowering, Decision, Executable] | None:
    """`first` is the decision for another m with that key. None if the ends are planned apart."""
    spec, env = first.request[:2]
    # A plug-in's checks may single out any m, and so do cuBLAS's for int8 outside its best layout.
    if (
        registry.rules()
        or not all(
            backend.takes_ranges for backend in registry.backends() if backend.library != "numpy"
        )
        or (spec.dtype == "int8" and spec.trans_b == "N")
        or has_tuned_relatives(spec, env)
        or first.request.failed
    ):
        return None
    # Peeling sorts the rows into classes, and their number must stay the same.
    step = first.schedule.period if isinstance(first.schedule, Peeled) else 1
    rows = range(key.bottom + (m - key.bottom) % step, key.top + 1, step)
    (low_lowering, low, low_steps), (lowering, high, steps) = (
        _plan(key.at(end)) for end in (rows[0], rows[-1])
    )
    ends = [(each.findings, each.remedies, list(each.backends.values())) for each in (low, high)]
    if not (high.schedule and steps and ends[0] == ends[1] and len(rows) > 1):
        return None
    try:
        before, steps = _following(
            (low_lowering.before, low_steps), (lowering.before, steps), len(rows) - 1
        )
    except _Unlike:
        return None

    def build(decision: Decision) -> Executable:
        if decision is not high:
            raise PrepareError("a range has no second candidate")
        assert high.schedule
        body = compile_steps(steps, high, device)._replace(
            scratch_bytes=high.schedule.scratch_bytes
        )
        return lowering.around(compile_steps(before, high, device), body)._replace(rows=rows)

    return lowering, *first_to_compile(high, build)


def _plan(signature: Signature) -> tuple[Lowering, Decision, tuple[Step, ...]]:
    """A schedule that is refused, or very long, gives no steps."""
    lowering = lower_any(signature, cast(MatmulParams, signature.params))
    decision = decide(lowering.request(signature))
    steps = tuple(islice(decision.schedule.steps(), MOST_STEPS)) if decision.schedule else ()
    return lowering, decision, steps if len(steps) < MOST_STEPS else ()


def _following(low: Any, high: Any, span: int) -> Any:
    """`high`, with a `Size` for each extent that is smaller in `low`, by one for each step."""
    if type(low) is not type(high):
        raise _Unlike
    match high:
        case Region():
            # Scratch is laid out for the top of the range. One product's batch stride is unused.
            moved = low.offset != high.offset or low.strides[-2:] != high.strides[-2:]
            if low.buffer != high.buffer or (moved and high.buffer != SCRATCH):
                raise _Unlike
            pairs = zip(low.shape, high.shape, strict=True)
            return high._replace(shape=tuple(_size(*pair, span) for pair in pairs))
        case GemmSpec() if derive(high, m=low.m) == low:
            return derive(high, m=_size(low.m, high.m, span))
        case dict() if low.keys() == high.keys():
            return {name: _following(low[name], high[name], span) for name in high}
        case tuple() if len(low) == len(high):
            parts = [_following(*pair, span) for pair in zip(low, high, strict=True)]
            return tuple(parts) if type(high) is tuple else type(high)(*parts)
    if low != high:
        raise _Unlike
    return high


def _size(low: int, high: int, span: int) -> int:
    slope, rest = divmod(high - low, span)
    if rest or slope < 0:
        raise _Unlike
    return Size(high, slope) if slope else high
