"""What rules are made of, how they run, and the one rule that holds on every machine."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gemm_core import registry
from gemm_core.backend import Rule
from gemm_core.environment import HOST, Environment
from gemm_core.errors import GemmError
from gemm_core.findings import Finding, Unchecked, error
from gemm_core.spec import GemmSpec
from gemm_core.spec.dtypes import DTYPES, FP8, PRODUCTS, SCALED_RESULTS

Results = Iterator[Finding | Unchecked]

MANUAL = "https://docs.nvidia.com/cuda/cublas/index.html"
RELEASE_NOTES = "https://docs.nvidia.com/cuda/cuda-toolkit-release-notes/index.html"


class RuleText(NamedTuple):
    code: str
    what: str
    why: str
    # A shell command whose output has this code. The tests run it.
    example: str
    fix: str
    sources: tuple[str, ...]


def unknowns(code: str, env: Environment, *fields: str) -> Iterator[Unchecked]:
    """Say so if a check needs any of these fields of the environment, and they are not known."""
    needs = {
        "cc": "the GPU",
        "cuda": "the CUDA version",
        "cublas": "the cuBLAS version",
        "driver": "the driver",
    }
    if env == HOST:  # The CPU was chosen, so nothing about a GPU is wanted.
        return
    if missing := [needs[field] for field in fields if getattr(env, field) is None]:
        yield Unchecked(code=code, needs=" and ".join(missing))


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


def _has_defined_types(spec: GemmSpec, env: Environment) -> Iterator[Finding]:
    if fault := undefined_product(spec):
        yield fault


def all_rules() -> tuple[Rule, ...]:
    owned = {rule: None for backend in registry.backends() for rule in backend.rules}
    return (*owned, *registry.rules())


def run_rules(
    spec: GemmSpec, env: Environment, rules: Iterable[Rule] | None = None
) -> tuple[list[Finding], list[Unchecked]]:
    findings, unchecked = [], []
    if spec.grouped or spec.int4_group:  # There is no such cuBLAS call to tell of.
        rules = (_has_defined_types, *registry.rules())
    for rule in all_rules() if rules is None else rules:
        for result in rule(spec, env) or ():
            if isinstance(result, Finding):
                # A plug-in cannot know that a remedy is taken. The planner says so, if one is.
                claims = result.remedy and rule in registry.rules()
                findings.append(result.model_copy(update={"remedy": None}) if claims else result)
            elif isinstance(result, Unchecked):
                unchecked.append(result)
            else:
                raise GemmError(f"the rule {rule!r} gave {result!r}, which is not a Finding")
    return findings, unchecked
