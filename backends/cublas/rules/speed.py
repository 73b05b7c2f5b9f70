"""Shapes on which cuBLAS is far from the GPU's limit."""

from gemm_core import registry
from gemm_core.backends.cublas.estimate import estimate_seconds
from gemm_core.environment import Environment
from gemm_core.findings import warning
from gemm_core.planner.cost import limit_seconds, margin
from gemm_core.planner.rules import Results, RuleText, undefined_product
from gemm_core.spec import GemmSpec, has_product

# A warning needs cuBLAS to take this many times the limit, and our kernel to save this much.
_SLOWDOWN, _LOST_TIME = 2.5, 20e-6


def slow_shape(spec: GemmSpec, env: Environment) -> Results:
    if not (env.has_gpu and has_product(spec)) or undefined_product(spec):
        return
    direct, limit = estimate_seconds(spec, env), limit_seconds(spec, env)
    if direct < max(_SLOWDOWN * limit, limit + _LOST_TIME):
        return
    for backend in registry.backends():
        if backend.is_for_slow_shapes and not any(backend.objections(spec, env)):
            ours = backend.estimate(spec, env)
            if ours and direct > ours * margin("specialist", env) + _LOST_TIME:
                # It has no figure, so that it is the same over a range of m.
                yield warning(
                    "slow-shape",
                    "cuBLAS takes several times as long on this shape as the GPU needs",
                    f"Call gemm_core.gemm, whose {backend.name} backend is made for it.",
                )


RULES = (slow_shape,)
TEXTS = (
    RuleText(
        "slow-shape",
        "cuBLAS is several times off the GPU's limit on this shape, and a kernel of ours is not.",
        "cuBLAS computes tiles of 32 x 32 or more, and gives each matrix a block of its own. So a "
        "batch of 3 x 3 matrices can run at a fiftieth of the speed that memory allows. The "
        "finding rests on estimates: `gemm-doctor run` measures. It never refuses a call.",
        "gemm-doctor check -m 3 -n 3 -k 3 --batch 2000000 --dtype fp32 --gpu H100",
        "Call `gemm`, which takes the tiny, small, thin or decode backend.",
        (),
    ),
)
