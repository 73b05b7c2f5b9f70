"""fp8 with a scale for each block of 128. Run this file under compute-sanitizer too."""

import numpy as np
import pytest

from gemm_core import (
    Environment,
    GemmSpec,
    IncompatibleError,
    OperandError,
    config,
    gemm,
    plan,
    plan_for,
    registry,
)
from gemm_core.spec.dtypes import DTYPES, FP8
from tests.support.calls import Placed, pick
from tests.support.machines import KINDS, MACHINES, ON_HOPPER, kinds_on, use_config
from tests.support.oracle import assert_product, poison, random

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
E4M3, H100 = FP8[0], Environment.describe(gpu="H100", cuda="13.0")
LAYER = GemmSpec(m=4096, n=4096, k=7168, dtype=E4M3, trans_b=True, scaling="block")


def operands(rng, rows, n, k, dtypes=(E4M3, E4M3)):
    """As a checkpoint has them. Neighbouring blocks' scales are far apart."""
    x, w = random(rng, (*rows, k), dtypes[0]), random(rng, (n, k), dtypes[1])
    depth, width = -(-k // 128), -(-n // 128)
    return x, w, *(np.float32(2 ** rng.uniform(-5, 1, each)) for each in ((*rows, depth), (width, depth)))  # fmt: skip


def assert_blocks(result, x, w, of_x, of_w, **options):
    k = x.shape[-1]
    a_scale, b_scale = (
        of_x.repeat(128, -1)[..., :k],
        of_w.repeat(128, 0).repeat(128, 1)[: len(w), :k],
    )
    assert_product(result, x, w.T, a_scale=a_scale, b_scale=b_scale.T, **options)


def check_call(rng, kind, rows, n, k, dtypes=(E4M3, E4M3), bare=False, **options):
    x, w, of_x, of_w = operands(rng, rows, n, k, dtypes)
    out_dtype = pick(rng, "bfloat16", "float16", "float32")
    activation = None if bare else pick(rng, None, None, "silu", *["swiglu"] * (1 - n % 2))
    shape = (*rows, n >> (activation == "swiglu"))
    extras = {"bias": random(rng, n, out_dtype)} if not bare and rng.random() < 0.3 else {}
    if activation != "swiglu" and rng.random() < 0.3:
        extras["c"] = random(rng, shape, out_dtype)
    turned, plain = bare or rng.random() < 0.8, bare or len(rows) > 1
    given = {"a": x, "b": w if turned else w.T, "a_scale": of_x, "b_scale": of_w.T, **extras}
    arrays = {name: Placed(rng, kind, each, plain).array for name, each in given.items()}
    out = Placed(rng, kind, np.full(shape, poison(out_dtype), DTYPES[out_dtype].numpy), plain)
    gemm(**arrays, trans_b=turned, out=out.array, alpha=-0.5, activation=activation, **options)
    assert_blocks(out.read(), x, w, of_x, of_w, alpha=-0.5, beta=int("c" in extras), activation=activation, **extras)  # fmt: skip


@pytest.mark.parametrize("machine", MACHINES)
def test_a_checkpoints_bytes(request, machine):
    kind, w = kinds_on(request, machine)(E4M3), np.zeros((1, 130), "uint8")
    w[0, [0, 1, 128, 129]] = 0x38, 0xC4, 0x7E, 0x01
    x = np.eye(130)[[0, 1, 128, 129]].astype(DTYPES[E4M3].numpy)
    a, b, a_scale, b_scale = map(kind.put, (x, w.view(x.dtype), np.ones((4, 2), "f4"), np.float32([[0.5], [0.25]])))  # fmt: skip
    result = gemm(a, b, trans_b=True, a_scale=a_scale, b_scale=b_scale, out_dtype="float32")
    assert kind.get(result)[:, 0].tolist() == [0.5, -1.5, 112, 2**-11]


@pytest.mark.parametrize("machine", [*MACHINES, "T4"])
def test_any_sizes_types_and_strides(request, machine):
    rng, kind = np.random.default_rng(0), kinds_on(request, machine)(E4M3)
    for _ in range({"cpu": 60, "real": 24}.get(machine, 5)):
        m, n, k = (
            int(rng.integers(1, each)) for each in (300 if machine == "real" else 12, 300, 600)
        )
        dtypes = pick(rng, (E4M3, E4M3), (E4M3, E4M3), (E4M3, E4M3), FP8, FP8[1:] * 2)
        check_call(rng, kind, pick(rng, (m,), (m,), (2, m)), n + 128, k, dtypes)


@pytest.mark.parametrize("machine", ON_HOPPER)
@pytest.mark.parametrize(("m", "n", "k"), [(16, 256, 512), (12, 272, 400), (5, 131, 130)])
def test_cublas_takes_them(request, monkeypatch, machine, m, n, k):
    rng, kind = np.random.default_rng(m), kinds_on(request, machine)(E4M3)
    steps = use_config(monkeypatch, "lt", None)
    for bare in (True, True, True, False):
        check_call(rng, kind, (m,), n, k, bare=bare, backend="lt")
    assert {step.spec.scaling for step in steps} == {"block"}


@pytest.mark.parametrize("machine", ON_HOPPER)
@pytest.mark.parametrize("name", registry.backend_named("hopper").configs(LAYER, H100))
def test_each_configuration_of_hopper(request, monkeypatch, machine, name):
    rng, kind = np.random.default_rng(len(name)), kinds_on(request, machine)(E4M3)
    steps = use_config(monkeypatch, "hopper", name)
    for m, n, k in [(70, 203, 272), (3, 130, 1300), (1500, 2100, 4500)][: 3 if machine == "real" else 1]:  # fmt: skip
        check_call(rng, kind, (m,), n, k, backend="hopper")
    assert {step.spec.scaling for step in steps} == {"block"}


@pytest.mark.parametrize("machine", MACHINES)
def test_panels_start_on_blocks(request, monkeypatch, machine):
    monkeypatch.setattr(config.settings, "scratch_limit", 2**18)
    rng, kind = np.random.default_rng(1), kinds_on(request, machine)(E4M3)
    check_call(rng, kind, (130,), 300, 400, FP8)
    assert plan(LAYER.replace(m=130, n=300, k=400, b_dtype=FP8[1])).scratch_bytes <= 2**18


@pytest.mark.parametrize("make", KINDS)
def test_every_kind_of_array(make):
    rng, kind = np.random.default_rng(2), make()
    if E4M3 not in kind.dtypes:
        pytest.skip("it has no fp8")
    for _ in range(2):
        x, w, of_x, of_w = operands(rng, (8,), 256, 256)
        with kind.side_stream():
            a, b, a_scale, b_scale = map(kind.put, (x, w, of_x, of_w.T.copy()))
            result = gemm(a, b, trans_b=True, a_scale=a_scale, b_scale=b_scale, out_dtype="float32")
            assert kind.is_result(result)
            assert_blocks(kind.get(result), x, w, of_x, of_w)


def test_refusals(standin):
    x, w, of_x, of_w = operands(np.random.default_rng(3), (4,), 384, 256)
    shapes = (
        r"one value, or .*; or for blocks of 128, \(4, 2\) for a_scale and \(2, 3\) for b_scale"
    )
    for scales in ({"a_scale": of_x, "b_scale": of_w}, {"b_scale": of_w.T}, {"a_scale": of_x, "b_scale": 2}):  # fmt: skip
        with pytest.raises(OperandError, match=shapes):
            gemm(x, w.T, **scales)
    with pytest.raises(OperandError, match="a scale is float32"):
        gemm(x, w.T, a_scale=of_x.astype("f2"), b_scale=of_w.T)
    with pytest.raises(IncompatibleError, match="only on the CPU"):
        gemm(x, w.T, a_scale=of_x, b_scale=of_w.T, device="cuda")
    assert not gemm(x, w.T, a_scale=of_x, b_scale=of_w.T, alpha=0).astype("f4").any()
    assert plan_for(x, w.T, a_scale=of_x, b_scale=of_w.T).spec.scaling == "block"


def test_the_choice_of_backend():
    assert [plan(LAYER.replace(m=m), H100).backend for m in (1, 16, 4096)] == ["hopper", "hopper", "lt"]  # fmt: skip
    report = plan(LAYER, Environment.describe(gpu="L4", cuda="13.0")).report
    assert [(each.code, each.remedy) for each in report.findings] == [
        ("dtype-unsupported", "unpack")
    ]
