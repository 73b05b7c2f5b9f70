"""Plans on our kernels, each held to float64. Run this file under compute-sanitizer too."""

import numpy as np
import pytest

from gemm_core import Environment, GemmSpec, configure
from gemm_core.dispatch.planning import request_for
from gemm_core.planner.decision import Choice, decide
from gemm_core.planner.options import Options
from gemm_core.tuning.trial import Trial
from tests.support.calls import pick


@pytest.fixture(autouse=True, params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def _gpu(request, cublas_alone):
    if request.param == "stand-in":
        request.getfixturevalue("standin")


def verify(spec, remedies, effort="auto", **pretend):
    env = Environment.current().model_copy(update=pretend)
    decision = decide(request_for(spec, env, Options()), Choice(effort=effort))
    assert set(remedies) <= set(decision.remedies), spec
    outcome = Trial(spec, env).verify(decision)
    assert outcome.verified, (spec, outcome)
    return decision


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("limit", [2**16, 2**28])
def test_padding(dtype, limit):
    configure(scratch_limit=limit)
    rng = np.random.default_rng(limit)
    for _ in range(12):
        m, n, k = 2 * rng.integers(1, 150, 3) + 1
        spec = GemmSpec(
            m=m, n=n, k=k, dtype=dtype, batch=pick(rng, 1, 3), layout=pick(rng, "row", "col"),
            trans_a=pick(rng, "N", "T"), trans_b=pick(rng, "N", "T"),
            accumulate=pick(rng, True, False), alignment=pick(rng, 16, 8),
            bias=pick(rng, True, False, False),
        )  # fmt: skip
        verify(spec, ["realign"], "pad")


@pytest.mark.parametrize("n", range(1001, 1008))
def test_peeling(n):
    decision = verify(
        GemmSpec(m=n - 700, n=n, k=64, dtype="bf16", trans_b=True), ["realign"], "peel"
    )
    assert decision.schedule.scratch_bytes == 0


@pytest.mark.parametrize("trans", ["NN", "TN", "TT"])
def test_transposing_int8(trans):
    verify(
        GemmSpec(m=512, n=384, k=320, dtype="int8", trans_a=trans[0], trans_b=trans[1]),
        ["relayout"],
    )


@pytest.mark.parametrize("trans", ["NN", "NT", "TN", "TT"])
def test_splitting(trans):
    sizes = {"m": 131, "n": 70, "k": 1301, "batch": 2, "trans_a": trans[0], "trans_b": trans[1]}
    verify(
        GemmSpec(**sizes, dtype="fp32", compute="fp32_split", accumulate=trans[0] == "T"),
        ["split"],
        "pad",
    )


@pytest.mark.parametrize(
    ("dtype", "cc"),
    [("bfloat16", "6.0"), ("int8", "6.0"), ("float16", "3.7"), ("e4m3", "8.0"), ("e5m2", "7.5")],
)
def test_widening_as_on_an_older_gpu(dtype, cc):
    spec = GemmSpec(m=65, n=33, k=130, batch=2, dtype=dtype, accumulate=True)
    verify(spec, ["widen"], cc=cc, gpu=None, cuda=None)


def test_neighbouring_sizes_can_share_an_algorithm(request):
    if "standin" in request.fixturenames:
        pytest.skip("it is about cuBLASLt's real algorithms")
    rng = np.random.default_rng(2)
    for _ in range(150):
        n, k = (8 * int(2 ** rng.uniform(0, top)) for top in (7, 10))
        spec = GemmSpec(
            m=int(2 ** rng.uniform(5, 9)) | 1, n=n, k=k, dtype=pick(rng, "fp16", "bf16"),
            trans_b=pick(rng, "N", "T"), bias=pick(rng, True, False),
            out_dtype=pick(rng, None, "fp32"), activation=pick(rng, None, "relu"),
        )  # fmt: skip
        assert verify(spec, []).backend == "lt"
