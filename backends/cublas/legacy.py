"""The `legacy` backends: Hgemm, Sgemm, Dgemm, Cgemm and Zgemm, each of one type throughout."""

from collections.abc import Iterator

from gemm_core.backends.cublas.backend import ClassicBackend
from gemm_core.environment import Environment
from gemm_core.findings import Finding, error
from gemm_core.spec import GemmSpec

# The routine's letter, and the type that it sums in.
_ROUTINES = {
    "float16": ("H", "fp16"),
    "float32": ("S", "fp32"),
    "float64": ("D", "fp64"),
    "complex64": ("C", "fp32"),
    "complex128": ("Z", "fp64"),
}


class Legacy(ClassicBackend):
    def routine(self, spec: GemmSpec) -> str | None:
        if spec.dtype not in _ROUTINES:
            return None
        letter = _ROUTINES[spec.dtype][0]
        suffix = "StridedBatched" if spec.batch > 1 else "" if letter == "H" else "_v2"
        return f"cublas{letter}gemm{suffix}"

    def own_objections(self, spec: GemmSpec, env: Environment) -> Iterator[Finding]:
        if spec.dtype not in _ROUTINES or spec.out_dtype != spec.dtype:
            message = f"it has no routine from {spec.dtype} to {spec.out_dtype}"
            yield error("dtype-unsupported", message, "Use the gemm_ex backend.")
            return
        letter, compute = _ROUTINES[spec.dtype]
        if spec.compute != compute:
            yield error(
                "fp16-accumulation" if letter == "H" else "dtype-unsupported",
                f"{letter}gemm sums in {compute}, and compute is {spec.compute}",
                f'Use the gemm_ex backend, or ask for compute="{compute}".',
            )
