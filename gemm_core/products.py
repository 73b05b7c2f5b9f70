"""Which combinations of types make a GEMM at all, on any machine."""

from gemm_core.dtypes import DTYPES, FP8, PRODUCTS, SCALED_RESULTS
from gemm_core.findings import Finding, error
from gemm_core.spec import GemmSpec


def undefined_product(spec: GemmSpec) -> Finding | None:
    """Why no backend and no remedy can run these types, if that is so."""
    dtype, out_dtype = spec.dtype, spec.out_dtype
    if dtype != spec.b_dtype and not (dtype in FP8 and spec.b_dtype in FP8):
        return _unsupported(f"a is {dtype} and b is {spec.b_dtype}", "Cast both to one type.")
    if dtype not in PRODUCTS:
        return _unsupported(f"{dtype} is not an input type", "Cast a and b to float64 or int8.")
    results = PRODUCTS[dtype]
    if spec.scaling and dtype == "int8":
        results = dict.fromkeys(SCALED_RESULTS, ("fp32", "int32"))
    if out_dtype not in results:
        return _unsupported(
            f"{dtype} inputs cannot give {out_dtype} results",
            f"Use out_dtype {' or '.join(results)}.",
        )
    if spec.compute not in results[out_dtype]:
        return _unsupported(
            f"{dtype} to {out_dtype} cannot be summed with compute {spec.compute}",
            f"Use compute {' or '.join(results[out_dtype])}.",
        )
    kind = DTYPES[out_dtype].kind
    if kind == "complex" and spec.scaling:
        return _unsupported(f"{dtype} inputs take no scales", "Use alpha.")
    if spec.activation and kind != "float" and (kind, spec.activation) != ("int", "relu"):
        return _unsupported(
            f"{spec.activation} is not defined for {out_dtype} results", "Drop the activation."
        )
    return None


def _unsupported(message: str, fix: str) -> Finding:
    return error("dtype-unsupported", message, fix)
