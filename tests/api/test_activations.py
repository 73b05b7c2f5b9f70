"""gelu, silu and swiglu, by every way in and on every backend."""

import numpy as np
import pytest
from pydantic import ValidationError

from gemm_core import (
    DeviceArray,
    GemmSpec,
    OperandError,
    configure,
    gemm,
    plan,
    plan_for,
    register_backend,
)
from gemm_core.spec.dtypes import FP8
from tests.support.calls import BACKENDS, Placed
from tests.support.doctor import doctor
from tests.support.kinds import Numpy, NumpyOnGpu, OnlyInterface, Stranger
from tests.support.oracle import ACTIVATIONS, assert_product, random

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
NAMES = ("gelu", "silu", "swiglu")
SHAPES = [
    ((5, 7), (7, 6)), ((16, 16), (16, 32)), ((7,), (7, 2)), ((3, 5, 7), (7, 10)), ((7,), (3, 7, 4)), ((2, 1, 5, 7), (3, 7, 6)),
    ((0, 7), (7, 6)), ((5, 7), (7, 0)), ((5, 0), (0, 6)), ((0, 5, 7), (0, 7, 6)), ((2, 5, 0), (2, 0, 6)),
]  # fmt: skip
ON_A_GPU = ["standin", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *ON_A_GPU])
def kinds(request):
    """Those of the arrays that a place takes."""
    if request.param == "standin":
        request.getfixturevalue("standin")
    return [Numpy()] if request.param == "cpu" else [Stranger(OnlyInterface), NumpyOnGpu()]


def check(rng, kind, shapes, activation, dtype="float32", out_dtype=None, **options):
    """With a bias, on views of any strides, into a poisoned out and into a new array."""
    out_dtype, (a, b) = out_dtype or dtype, (random(rng, shape, dtype) for shape in shapes)
    *outer, n = (a.astype("f4") @ b.astype("f4")).shape
    values = {"a": a, "b": b, "bias": random(rng, n, out_dtype)}
    if a.itemsize == 1:
        values["b_scale"] = rng.uniform(1e-4, 1e-3, n).astype("f4")
    arrays = {name: Placed(rng, kind, each).array for name, each in values.items()}
    out = Placed(rng, kind, np.full((*outer, n >> (activation == "swiglu")), np.nan, out_dtype))
    maths = {"activation": activation, "alpha": 0.5, "compute": options.pop("compute", None)}
    gemm(**arrays, **maths, **kind.options, **options, out=out.array)
    new = gemm(**arrays, **maths, **kind.options, **options, out_dtype=out_dtype)
    for result in (out.read(), kind.get(new)):
        assert_product(result, **values, **maths)


@pytest.mark.parametrize("activation", NAMES)
def test_batches_vectors_views_and_empty_sizes(kinds, cublas_alone, activation):
    rng = np.random.default_rng(0)
    for kind in kinds:
        for shapes in SHAPES:
            check(rng, kind, shapes, activation)


def test_every_type_on_the_cpu():
    rng = np.random.default_rng(0)
    for dtype, out_dtype in [("float16", None), ("bfloat16", "float32"), ("float64", None), ("int8", "bfloat16"), (FP8[0], "float16")]:  # fmt: skip
        for activation in NAMES:
            check(rng, Numpy(), ((2, 5, 19), (19, 6)), activation, dtype, out_dtype)


@pytest.mark.parametrize("kinds", ON_A_GPU, indirect=True)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_of_cublas_backends(kinds, backend):
    rng = np.random.default_rng(0)
    for activation in NAMES:
        check(rng, kinds[0], ((5, 7), (7, 6)), activation, backend=backend)


@pytest.mark.parametrize(
    ("backend", "dtype", "out_dtype"), [("thin", "float32", None), ("hopper", "int8", "float32")]
)
def test_a_kernel_of_ours_that_cannot_fuse_swiglu(standin, backend, dtype, out_dtype):
    rng = np.random.default_rng(0)
    check(rng, NumpyOnGpu(), ((5, 16), (16, 6)), "swiglu", dtype, out_dtype, backend=backend)


def test_in_blocks_and_tiles(kinds, cublas_alone):
    rng = np.random.default_rng(0)
    configure(scratch_limit=2**16, device_budget=2**20)
    for kind in kinds:
        for shapes in [((700, 9), (9, 802)), ((3, 2000), (2000, 150))]:
            check(rng, kind, shapes, "swiglu")


def turned(array):
    """NumPy 1 has no mT."""
    return array.swapaxes(-1, -2) if isinstance(array, np.ndarray) else array.mT


@pytest.mark.parametrize("layout", ["row", "col"])
@pytest.mark.parametrize(("k", "alpha"), [(7, 2), (7, 0), (0, 1)])
def test_plans(kinds, cublas_alone, layout, k, alpha):
    """A column-major plan is the row-major one of the transposes: b.T @ a.T."""
    rng, on_cpu = np.random.default_rng(0), type(kinds[0]) is Numpy
    a, b, bias = (random(rng, shape, "float32") for shape in ((2, 5, k), (2, k, 6), 6))
    sizes = {"m": 5, "n": 6} if layout == "row" else {"m": 6, "n": 5}
    for activation in NAMES:
        spec = GemmSpec(**sizes, k=k, batch=2, dtype="fp32", layout=layout, bias=True, activation=activation)  # fmt: skip
        run = plan(spec, device="cpu" if on_cpu else "cuda")
        for put in [np.asarray] if on_cpu else [np.asarray, DeviceArray.from_numpy]:
            inputs = (put(a), put(b)) if layout == "row" else (turned(put(b)), turned(put(a)))
            given = {"bias": put(bias), "alpha": alpha}
            for result in (run(*inputs, **given), run.bind(*inputs, **given)()):
                result = result if layout == "row" else turned(result)
                result = result if put is np.asarray else result.to_numpy()
                assert_product(result, a, b, bias=bias, alpha=alpha, activation=activation)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_large_sums_and_a_result_with_no_axes(kinds, activation):
    kind, one = kinds[0], np.ones(1, "f4")
    sums = np.float32([-3e38, -1e4, -100, -88, -5, 0, 5, 100, 3e38, np.inf, np.nan])
    for a in (sums[:, None], one):
        result = gemm(kind.put(a), kind.put(one), activation=activation)
        assert_product(kind.get(result), a, one, activation=activation)


def test_gelus_tail_keeps_its_digits():
    x = np.float64([-8, -20])
    result = gemm(x[:, None], np.ones(1), activation="gelu")
    np.testing.assert_allclose(result, ACTIVATIONS["gelu"](x), rtol=1e-12)


def test_what_is_refused():
    x = np.ones((4, 4), "f4")
    for arguments, complaint in [
        ({"b": x[:, :3]}, "two halves"),
        ({"b": x[0]}, "two halves"),
        ({"c": x[:, :2]}, "no c"),
        ({"out": np.ones((4, 2), "f4"), "beta": 1}, "no beta"),
        ({"out": x.copy()}, r"result has shape \(4, 2\)"),
        ({"bias": x[0, :2]}, r"\(4,\)"),
        ({"a": x.astype("c8"), "b": x.astype("c8")}, "not defined"),
        ({"a": x.astype("i1"), "b": x.astype("i1")}, "not defined"),
        ({"activation": "geglu"}, "swiglu"),
    ]:
        with pytest.raises(OperandError, match=complaint):
            gemm(**{"a": x, "b": x, "activation": "SwiGLU"} | arguments)
    for fields in ({"n": 3}, {"m": 3, "layout": "col"}, {"accumulate": True}):
        with pytest.raises(ValidationError, match="swiglu"):
            GemmSpec(**{"m": 4, "n": 4, "k": 4, "dtype": "fp32", "activation": "swiglu"} | fields)


def test_a_plug_in_is_not_given_what_it_was_not_written_for():
    seen = []

    class Anything:
        name, priority = "anything", 100

        def objections(self, spec, env):
            seen.append(spec.activation)

        def estimate(self, spec, env):
            seen.append(spec.activation)
            return 1e-9

        def prepare(self, spec, env):
            seen.append(spec.activation)
            return lambda *_, **__: None

    register_backend(Anything)
    for activation in NAMES:
        for backend in (None, "anything"):
            plan_for(*np.ones((2, 4, 4)), activation=activation, backend=backend)
    assert set(seen) == {None}


@pytest.mark.parametrize("layout", ["row", "col"])
def test_the_doctor_verifies_them(standin, cublas_alone, layout):
    for activation in NAMES:
        spec = f"-m 600 -n 610 -k 3 --dtype fp32 --bias --layout {layout} --activation {activation}"
        (report,) = doctor(f"run {spec} --json").json["reports"]
        assert {each["verified"] for each in report["runs"]} == {True}
