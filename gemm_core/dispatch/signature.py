"""The signature of a call: all that its executable depends on. It has no address and no value."""

from math import gcd
from typing import Any, NamedTuple

from gemm_core.dispatch.arguments import Operation
from gemm_core.environment import Environment
from gemm_core.errors import OperandError
from gemm_core.planner.decision import Decision
from gemm_core.planner.options import Options
from gemm_core.spec.int4 import Packing
from gemm_core.spec.operands import OPERANDS, stored_regions
from gemm_core.spec.regions import SCRATCH, Region, Regions, byte_range


class MatmulParams(NamedTuple):
    """The arguments of `gemm` that shape the spec, as the caller wrote them."""

    trans_a: Any = False
    trans_b: Any = False
    out_dtype: Any = None
    compute: Any = None
    activation: Any = None
    algo: Any = None
    grouped: str | None = None


class PlanParams:
    """What stands in their place when a plan is called. It is compared by identity."""

    def __init__(self, decision: Decision) -> None:
        self.decision, self.spec = decision, decision.request.spec
        self.regions = stored_regions(self.spec)
        self.regions["c"] = self.regions["out"]._replace(buffer="c")
        nbytes = decision.request.reserved + (
            decision.schedule.scratch_bytes if decision.schedule else 0
        )
        self.regions[SCRATCH] = Region(SCRATCH, 0, "int8", (nbytes,), (1,))
        # The bytes that each raw address stands for.
        regions = map(self.regions.get, (*OPERANDS, SCRATCH))
        self.spans = tuple(byte_range(region)[1] if region else 0 for region in regions)


class Signature(NamedTuple):
    # Each operand's region, with the alignment of its address up to 16 bytes.
    operands: tuple[tuple[Region, int], ...]
    scaled: bool
    alpha_is_zero: bool
    beta_is_zero: bool
    on_host: bool
    params: MatmulParams | PlanParams
    options: Options
    env: Environment
    # Whether a and b start at one address on a GPU and alpha is real, as in a symmetric product.
    same_start: bool = False
    # Set if b is an Int4Matrix.
    packing: Packing | None = None
    # Set once the scratch for a faster plan could not be had.
    direct: bool = False

    @property
    def regions(self) -> Regions:
        return {region.buffer: region for region, _ in self.operands}

    @property
    def alignments(self) -> dict[str, int]:
        return {region.buffer: alignment for region, alignment in self.operands}


def signature_of(
    call: Operation, params: MatmulParams | PlanParams, options: Options, env: Environment
) -> Signature:
    try:
        hash(params)
    except TypeError:
        raise OperandError(f"these arguments must be names, numbers or types: {params}") from None
    on_host = call.lead.device is None
    operands = tuple(
        [(each.region, 16 if on_host else gcd(each.address, 16)) for each in call.operands.values()]
    )
    a, b = call.operands["a"].address, call.operands["b"].address
    same_start = a == b and not (on_host or call.alpha.imag) and isinstance(params, MatmulParams)
    zeros = call.alpha == 0, call.beta == 0
    packing = call.operands["b"].packing
    return Signature(
        operands, call.scaled, *zeros, on_host, params, options, env, same_start, packing
    )
