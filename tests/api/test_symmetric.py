"""Products of a matrix with its own transpose."""

import numpy as np
import pytest

from gemm_core import DeviceArray, GemmSpec, IncompatibleError, gemm, plan, plan_for
from tests.support.calls import SUPPORTED, Placed
from tests.support.kinds import GPU_KINDS
from tests.support.oracle import assert_product, random


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    return request.getfixturevalue("standin") if request.param == "stand-in" else None


def turned(x, op):
    return x if op == "N" else x.T if op == "T" else x.conj().T


@pytest.mark.parametrize("backend", [None, "syrk"])
@pytest.mark.parametrize("dtype", [each.dtype for each in SUPPORTED["syrk"]])
def test_the_result_is_exactly_symmetric(machine, backend, dtype):
    rng, kind = np.random.default_rng(0), GPU_KINDS["interface"]()
    for trans_a, trans_b in ["TN", "NT", "CN", "NC"] * 2:
        x = random(rng, tuple(rng.integers(2, 90, 2)), dtype)
        a, b = turned(x, trans_a), turned(x, trans_b)
        flat = np.full((len(a), len(a) + 3), np.nan, dtype)
        room, on_gpu = kind.put(flat.reshape(-1)), kind.put(x)
        # With a column-major out, a conjugate must be copied, which rules syrk out.
        may_turn = backend is None or "C" not in (trans_a, trans_b)
        strides = (len(a) + 3, 1)[:: rng.choice([1, -1]) if may_turn else 1]
        out = kind.view(room, 0, (len(a),) * 2, strides)
        options = {"alpha": -0.5, "activation": None if "complex" in dtype else rng.choice([None, "relu"])}  # fmt: skip
        gemm(on_gpu, on_gpu, trans_a=trans_a, trans_b=trans_b, out=out, backend=backend, **options)
        flat = kind.get(room).reshape(flat.shape)
        result = flat[:, :-3] if strides[1] == 1 else flat[:, :-3].T
        assert_product(result, a, b, **options)
        assert (result == turned(result, (trans_a + trans_b).replace("N", ""))).all()
        assert np.isnan(flat[:, -3:]).all()


def test_a_repeat_checks_the_address_again(machine):
    rng = np.random.default_rng(1)
    x, y = (random(rng, (40, 24), "complex64") for _ in range(2))
    arrays = {id(each): DeviceArray.from_numpy(each) for each in (x, y)}
    planned = plan_for(arrays[id(x)], arrays[id(x)], trans_a="C")
    for run in (planned, lambda a, b, alpha: gemm(a, b, trans_a="C", alpha=alpha)):
        for a, b, alpha in [(x, x, 1), (x, x, 1), (x, y, 1), (y, y, 2), (y, y, 2j), (y, x, 1)]:
            result = run(arrays[id(a)], arrays[id(b)], alpha=alpha).to_numpy()
            assert_product(result, a.conj().T, b, alpha=alpha)


def test_what_is_added_is_not_mirrored(machine):
    rng, kind = np.random.default_rng(2), GPU_KINDS["interface"]()
    x, c, bias = (random(rng, shape, "float32") for shape in ((20, 30), (30, 30), 30))
    on_gpu = kind.put(x)
    for name, addend in (("c", c), ("bias", bias)):
        given = {name: Placed(rng, kind, addend, plain=True).array}
        result = kind.get(gemm(on_gpu, on_gpu, trans_a=True, **given))
        assert_product(result, x.T, x, beta=int(name == "c"), **{name: addend})
    square = kind.put(c)
    assert_product(kind.get(gemm(square, square)), c, c)


def test_syrk_needs_one_array(standin):
    x, y = (DeviceArray.from_numpy(np.ones((8, 8), "f4")) for _ in range(2))
    with pytest.raises(IncompatibleError, match="one GPU array"):
        gemm(x, y, trans_a=True, backend="syrk")
    with pytest.raises(IncompatibleError, match="plain"):
        gemm(x, x, trans_a=True, c=y, backend="syrk")
    assert (gemm(x, x, trans_a=True, backend="syrk", tune=True).to_numpy() == 8).all()
    assert not gemm(x, x, trans_a=True, backend="syrk", alpha=0).to_numpy().any()
    with pytest.raises(IncompatibleError, match="one GPU array"):
        plan(GemmSpec(m=8, n=8, k=8, dtype="fp32", trans_a=True), backend="syrk")


@pytest.mark.parametrize(
    ("k", "side", "backend"),
    [(4096, 4096, "syrk"), (128, 4096, "lt"), (4096, 512, "lt"), (1_000_000, 3, "thin")],
)
def test_the_choice(standin, k, side, backend):
    x = DeviceArray((k, side), "fp32")
    assert plan_for(x, x, trans_a=True).backend == backend
    assert plan_for(x, x, trans_a=True, remedies=False).backend == "lt"


def test_with_no_nvrtc_it_is_a_plain_product(standin, caplog):
    standin.install(nvrtc=False)
    x = DeviceArray.from_numpy(np.ones((8, 8), "f4"))
    assert (gemm(x, x, trans_a=True).to_numpy() == 8).all()
    assert not caplog.text
