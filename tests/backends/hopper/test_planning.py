"""When the planner takes the Hopper kernels, and what it copies for them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemm_core import DeviceArray, Environment, GemmSpec, diagnose, gemm, plan, plan_for, registry
from tests.support.machines import use_config
from tests.support.oracle import assert_product, random

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
H100 = Environment.describe(gpu="H100", cuda="13.0")
GPT2 = GemmSpec(m=4096, n=50257, k=768, dtype="bf16", trans_b=True)
CUBE = GemmSpec(m=4096, n=4096, k=4096, dtype="bf16", trans_b=True)
OURS = [
    GPT2,
    GemmSpec(m=4096, n=768, k=50257, dtype="bf16"),
    GemmSpec(m=50257, n=768, k=4096, dtype="fp16", trans_a=True),
    CUBE.replace(k=1024, activation="swiglu"),
    CUBE.replace(k=1024, activation="gelu", bias=True),
    GemmSpec(m=4096, n=7168, k=2048, dtype="int8", trans_b=True, scaling="vector"),
]


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    if request.param == "stand-in":
        request.getfixturevalue("standin")
    elif Environment.current().cc != "9.0":
        pytest.skip("needs compute capability 9.0")


@pytest.mark.parametrize("spec", OURS, ids=str)
def test_it_needs_no_copy(spec):
    planned = plan(spec, H100, strict=True)
    assert (planned.backend, planned.remedies, planned.scratch_bytes) == ("hopper", (), 0)


@pytest.mark.parametrize("machine", [("A100", "13.0"), ("B200", "13.0"), ("H100", "11.8")])
def test_other_machines_keep_to_cublas(machine):
    env = Environment.describe(gpu=machine[0], cuda=machine[1])
    assert {diagnose(spec, env).plan.backend for spec in OURS} <= {"lt", "gemm_ex"}


@pytest.mark.parametrize("spec", [CUBE, CUBE.replace(bias=True, activation="relu"), GPT2.replace(m=96, n=121, k=50_000)], ids=str)  # fmt: skip
def test_cublas_keeps_aligned_shapes_and_those_that_need_a_split(spec):
    assert plan(spec, H100).backend == "lt"


def test_the_kernels_that_were_made_for_a_shape_keep_it():
    scores = GemmSpec(m=197, n=197, k=64, batch=3072, dtype="bf16", trans_b=True)
    assert [plan(each, H100).backend for each in (scores, GPT2.replace(m=86150, n=33, k=1370))] == ["small", "thin"]  # fmt: skip


def test_only_the_small_odd_input_is_copied():
    spec = GemmSpec(m=5120, n=700, k=2048, dtype="bf16")
    planned = plan(spec, H100)
    assert (planned.backend, planned.remedies) == ("hopper", ("realign",))
    assert planned.scratch_bytes == 2048 * 704 * 2


@given(st.tuples(*[st.integers(0, 24).flatmap(lambda bits: st.integers(1, 2**bits))] * 3), st.sampled_from("NT"), st.sampled_from("NT"), st.sampled_from(["bf16", "fp32"]), st.booleans())  # fmt: skip
def test_every_tiling_fits_the_gpu(sizes, trans_a, trans_b, out_dtype, accumulate):
    spec = GemmSpec(**dict(zip("mnk", sizes, strict=True)), dtype="bf16", out_dtype=out_dtype, trans_a=trans_a, trans_b=trans_b, accumulate=accumulate)  # fmt: skip
    hopper = registry.backend_named("hopper")
    configs = hopper.configs(spec, H100)
    assert configs
    for tiled in (hopper.tiled(spec, H100, config) for config in configs):
        assert tiled.stages >= 2 and tiled.kernel().shared_bytes <= 227 * 1024
        assert tiled.tiles * tiled.config.m * tiled.config.n >= spec.m * spec.n


@pytest.mark.parametrize(("side", "backend", "remedies"), [(256, "lt", ()), (4096, "triangle", ()), (5483, "triangle", ("realign",))])  # fmt: skip
def test_a_symmetric_product(standin, side, backend, remedies):
    x = DeviceArray((side, side), "bfloat16")
    planned = plan_for(x, x, trans_a=True)
    assert (planned.backend, planned.remedies) == (backend, remedies)


@pytest.mark.parametrize("config", ["turns_64x64", "interleaved_64x256"])
def test_one_executable_serves_a_range_of_rows(machine, monkeypatch, config):
    """Each of the tensor maps of an operand has its own count of rows, which must follow m."""
    rng, compiled = np.random.default_rng(0), use_config(monkeypatch, "hopper", config)
    k = 40 if "interleaved" in config else 37
    b = random(rng, (21, k), "bfloat16")
    rows = (130, 160, 129, 145, 151, 138)
    for m in rows:
        a = random(rng, (m, k), "bfloat16")
        result = gemm(*map(DeviceArray.from_numpy, (a, b)), trans_b=True, backend="hopper", remedies=False)  # fmt: skip
        assert_product(result.to_numpy(), a, b.T)
    assert len(compiled) < len(rows)
