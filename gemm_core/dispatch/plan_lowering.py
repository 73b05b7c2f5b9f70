"""Lowers the arrays given to a plan, which must lie in memory as its spec says."""

from math import prod

from gemm_core.dispatch.arguments import Operands
from gemm_core.dispatch.preamble import Lowering, Preamble, require_dtype
from gemm_core.dispatch.signature import PlanParams, Signature
from gemm_core.errors import OperandError
from gemm_core.spec import GemmSpec
from gemm_core.spec.dtypes import DTYPES
from gemm_core.spec.operands import MATRICES, SCALES, vectors_of
from gemm_core.spec.regions import Region, Regions, broadcast, byte_range, packed_strides


def _lies_as(region: Region, expected: Region) -> bool:
    """Whether every element is where `expected` has it. Axes of length one may be left out."""
    if 0 in expected.shape:
        return 0 in region.shape
    axes = len(expected.shape)
    while len(region.shape) > axes and region.shape[0] == 1:
        region = region._replace(shape=region.shape[1:], strides=region.strides[1:])
    stretched = broadcast(region, expected.shape)
    return stretched is not None and all(
        extent == 1 or stride == wanted
        for extent, stride, wanted in zip(
            expected.shape, stretched.strides, expected.strides, strict=True
        )
    )


def _span(region: Region) -> int:
    return byte_range(region)[1] // DTYPES[region.dtype].size


def _is_flat_buffer(region: Region, expected: Region) -> bool:
    return region.strides == (1,) and region.shape[0] >= _span(expected)


def match_matrices(operands: Operands, expected: Regions) -> None:
    """Give a, b and out the spec's regions, once they are known to match. Flat buffers do too."""
    for name in MATRICES:
        if name not in operands:
            continue
        region, wanted = operands[name].region, expected[name]
        require_dtype(region, wanted.dtype, f"the spec's {name}")
        if region.conj or region.neg:
            raise OperandError(
                f"{name} is a conjugated or negated view, and a plan reads what is stored: "
                f"pass {name}.resolve_conj().resolve_neg(), or use gemm"
            )
        if not (_is_flat_buffer(region, wanted) or _lies_as(region, wanted)):
            raise OperandError(
                f"{name} has shape {region.shape} and strides {region.strides}, but the spec "
                f"stores it with shape {wanted.shape} and strides {wanted.strides}, in elements. "
                f"Pass that, or a flat buffer of at least {_span(wanted)} elements"
            )
        operands[name] = operands[name]._replace(region=wanted)


def lower_for_plan(signature: Signature, params: PlanParams) -> Lowering:
    spec, expected, regions = params.spec, params.regions, signature.regions
    out = expected["out"]
    if not (spec.accumulate or signature.beta_is_zero):
        raise OperandError(
            "beta is not 0, but the spec has accumulate=False: plan with accumulate=True"
        )
    if spec.bias != ("bias" in regions) or bool(spec.scaling) != signature.scaled:
        raise OperandError(
            f"the spec has bias={spec.bias} and scaling={spec.scaling!r}: "
            "pass bias, a_scale and b_scale exactly when it asks for them"
        )
    preamble = Preamble()
    for name, vector in vectors_of(expected).items():
        given, (length,) = regions.get(name), vector.shape
        if given:
            require_dtype(given, vector.dtype, f"the spec's {name}")
            if prod(given.shape) not in (length, 1 if name in SCALES else length):
                raise OperandError(f"{name} has shape {given.shape}: give {length} values")
        preamble.vector(name, given, length, signature.alignments.get(name, 16))
    if c := regions.get("c"):
        if broadcast(c, out.shape) is None and _is_flat_buffer(c, out):
            c = expected["c"]._replace(dtype=c.dtype, conj=c.conj, neg=c.neg)
        preamble.start_from(c, out, signature.beta_is_zero)

    shape, transposed = out.shape, spec.layout == "col"
    if "out" not in regions:
        packed = out.transposed() if transposed else out
        shape = packed.shape
        if not _lies_as(packed._replace(strides=packed_strides(shape)), packed):
            raise OperandError("the spec's out is padded or interleaved, so it must be passed")
    if signature.alpha_is_zero:
        spec = spec.replace(k=0, lda=None, ldb=None)
    return preamble.lowering(spec, shape, transposed_result=transposed)


def check_alignment(spec: GemmSpec, operands: Operands) -> None:
    """Only GPU arrays are held to it: host arrays get new addresses as they are uploaded."""
    for name in MATRICES:
        operand = operands.get(name)
        if operand and operand.device is not None and operand.address % spec.alignment:
            actual = max(operand.address & -operand.address, DTYPES[operand.region.dtype].size)
            raise OperandError(
                f"{name} is at {operand.address:#x}, but the spec promises an alignment "
                f"of {spec.alignment} bytes: plan with alignment={actual}"
            )
