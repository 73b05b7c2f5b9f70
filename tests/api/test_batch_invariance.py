"""A row's bits follow from that row alone, or the call is refused."""

import numpy as np
import pytest

from gemm_core import (
    DeviceArray,
    Environment,
    GemmSpec,
    IncompatibleError,
    OperandError,
    blas,
    configure,
    diagnose,
    gemm,
    plan,
    plan_for,
)
from gemm_core.dispatch.planning import request_for
from gemm_core.errors import CompileError
from gemm_core.planner.decision import Choice, decide
from gemm_core.planner.options import Options
from gemm_core.spec.dtypes import DTYPES, FP8
from gemm_core.tuning.cache import remember
from tests.support.calls import EVERY_PRODUCT, pick
from tests.support.doctor import doctor
from tests.support.kernels import HostCompiler
from tests.support.kinds import OnlyInterface, Stranger
from tests.support.oracle import assert_product, random

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
put = DeviceArray.from_numpy
# The type, n, k, and the options. True stands for an array.
CASES = {
    "swiglu": ("bfloat16", 48, 200, {"activation": "swiglu", "bias": True}),
    "odd sizes": ("float16", 21, 203, {"activation": "gelu", "bias": True, "c": True, "beta": 0.3, "compute": "fp16"}),
    "int8": ("int8", 24, 208, {"activation": "swiglu", "a_scale": True, "out_dtype": "float32"}),
    "float32": ("float32", 21, 203, {"activation": "silu", "bias": True, "c": True, "beta": 0.3, "compute": "fp32_split"}),
    "mma": ("bfloat16", 24, 200, {"backend": "invariant"}),
}  # fmt: skip


@pytest.fixture(params=["standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def rows(request):
    """As many as a test can afford there."""
    if request.param == "gpu":
        return 2000
    request.getfixturevalue("standin")
    return 70


def same_bits(x, y):
    return x.shape == y.shape and x.tobytes() == y.tobytes()


@pytest.mark.parametrize("case", CASES)
def test_a_row_is_the_same_in_any_company(rows, case):
    (dtype, n, k, options), rng = CASES[case], np.random.default_rng(0)
    if dtype == "int8" and Environment.current().cc != "9.0":
        pytest.skip("needs compute capability 9.0")
    out_dtype = options.get("out_dtype", dtype)
    a, w = random(rng, (rows, k), dtype), random(rng, (n, k), dtype)
    drawn = {
        "bias": random(rng, n, out_dtype),
        "c": random(rng, (rows, n), out_dtype),
        "a_scale": rng.uniform(1e-5, 1e-4, (rows, 1)).astype("f4"),
    }
    vectors = {name: drawn[name] for name in drawn.keys() & options}
    words = options | {"alpha": 0.3, "trans_b": True, "batch_invariant": True}

    def multiply(picks, put=put, lay=put, b=w, **more):
        own = {name: put(each if name == "bias" else each[picks]) for name, each in vectors.items()}
        result = gemm(lay(a[picks]), put(b), **words | own | more)
        return result if isinstance(result, np.ndarray) else getattr(result, "array", result).to_numpy()  # fmt: skip

    whole = multiply(slice(None))
    maths = {name: words[name] for name in words.keys() & {"alpha", "beta", "activation"}}
    assert_product(whole, a, w.T, **maths, **vectors)

    few = rng.permutation(rows)[:6]
    for picks in (few, rng.permutation(rows), few[0], few.reshape(2, 3)):
        assert same_bits(multiply(picks), whole[picks])
    assert same_bits(multiply(few, lay=lambda x: put(x.T).mT), whole[few])
    if "a_scale" not in options:  # It cannot differ along a batch that has several b.
        picks = few.reshape(2, 3)
        assert same_bits(multiply(picks, b=np.stack([w, w])), whole[picks])

    # From an odd address where the protocol has the type, into a column-major out, and from the host.
    configure(scratch_limit=2**16)
    kind, out = Stranger(OnlyInterface), put(np.zeros_like(whole[few]).T).mT

    def shifted(x):
        return kind.view(kind.put(np.append(x[0, :1], x)), 1, x.shape, (k, 1))

    lay = shifted if dtype in kind.dtypes else put
    assert same_bits(multiply(few, lay=lay, out=out), whole[few])
    assert same_bits(multiply(few, np.asarray, np.asarray), whole[few])


def test_long_sums_stay_whole_in_blocks_tiles_and_after_tuning(rows):
    rng = np.random.default_rng(0)
    a, b = random(rng, (32, 3072), "float32"), random(rng, (3072, 64), "float32")
    options = {"compute": "fp32_split", "batch_invariant": True}
    whole = gemm(put(a), put(b), **options, tune=True).to_numpy()
    assert_product(whole, a, b)
    spec = plan_for(a, b, **options).spec
    remember(request_for(spec, None, Options()), Choice("gemm_ex", None, "pad"), 1e-6)
    assert same_bits(gemm(a, b, **options), whole)

    configure(scratch_limit=2**19, device_budget=2**20)
    kind = Stranger(OnlyInterface)
    spread = [kind.view(kind.put(np.repeat(x, 2)), 0, x.shape, (2 * x.shape[1], 2)) for x in (a, b)]
    assert same_bits(gemm(*spread, **options).to_numpy(), whole)
    assert same_bits(gemm(a, b, **options), whole)


def test_the_sign_of_a_sum_that_underflows(rows):
    """Some tiles pad k with zeros, and others do not."""
    a, b = np.full((32, 3072), 1e-30, "f4"), np.full((3072, 64), -1e-30, "f4")
    assert same_bits(
        gemm(put(a), put(b), batch_invariant=True).to_numpy(), np.zeros((32, 64), "f4")
    )


def test_any_shape_has_a_plan_that_keeps_k_whole():
    rng = np.random.default_rng(0)
    machines = [Environment.describe(gpu=gpu, cuda="12.4") for gpu in ("H100", "A100", "T4")]
    for _ in range(600):
        types, env = pick(rng, *EVERY_PRODUCT), pick(rng, *machines)
        m, n, k = (int(2 ** rng.uniform(0, 13)) * pick(rng, 1, 16) for _ in "mnk")
        is_float = DTYPES[types.out_dtype].kind == "float"
        activation = pick(rng, None, "gelu", "swiglu") if is_float else None
        spec = GemmSpec(
            m=m, n=n + n % 2 * (activation == "swiglu"), k=k, batch=pick(rng, 1, 1, 3), activation=activation,
            dtype=types.dtype, b_dtype=types.b_dtype, out_dtype=types.out_dtype, compute=types.compute,
            scaling="vector" if types.scaled and types.dtype == "int8" else None,
            trans_a=pick(rng, *"NT"), trans_b=pick(rng, *"NT"), alignment=pick(rng, 16, max(DTYPES[types.out_dtype].size, 4)),
        )  # fmt: skip
        if spec.out_dtype == "int32":
            continue
        request = request_for(spec, env, Options(batch_invariant=True))
        request = request._replace(scratch_limit=pick(rng, 2**16, 2**28))
        decision = decide(request, Choice(effort=pick(rng, "auto", "pad", "direct")))
        on_hopper = env.cc == "9.0" and spec.dtype in ("float16", "bfloat16", "int8")
        if spec.dtype in FP8 or (spec.dtype == "int8" and not on_hopper):
            assert decision.schedule is None
            assert "batch invariance" in decision.refusals[-1].message
            continue
        assert decision.schedule, f"{spec}: {decision.refusals}"
        parts = {(each.k, each.dtype, backend.name) for each, backend in decision.backends.items()}
        assert parts == {(k, spec.dtype, "hopper" if on_hopper else "invariant")}, spec


def test_the_report_has_no_objection_from_the_backend_that_runs():
    for gpu, name in (("H100", "hopper"), ("A100", "invariant")):
        spec, env = GemmSpec(m=64, n=64, k=64, dtype="bf16"), Environment.describe(gpu=gpu)
        report = diagnose(spec, env, batch_invariant=True)
        assert report.plan.backend == name
        assert not next(each for each in report.backends if each.name == name).objections


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"device": "cpu"}), ("float32", {"backend": "numpy"}), ("float32", {"backend": "lt"}),
        ("float32", {"backend": "thin"}), ("float32", {"backend": "hopper"}), (FP8[0], {}),
        ("float32", {"backend": "gemm_ex", "ignore": ["bad-argument"]}),
    ],
)  # fmt: skip
def test_what_no_kernel_can_promise_is_refused(standin, dtype, options):
    x = np.ones((16, 16), dtype)
    with pytest.raises(IncompatibleError, match="cannot promise batch invariance"):
        gemm(x, x, batch_invariant=True, **options)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cublas_never_stands_in_for_a_kernel(standin, monkeypatch, dtype):
    def fail(*_):
        raise CompileError("it does not compile")

    monkeypatch.setattr(HostCompiler, "compile", fail)
    x = np.ones((16, 16), dtype)
    for array in (x, put(x)):
        with pytest.raises(CompileError, match="does not compile"):
            gemm(array, array, batch_invariant=True)
    with pytest.raises(IncompatibleError, match="algo"):
        gemm(x, x, batch_invariant=True, algo=3)
    standin.install(nvrtc=False)
    with pytest.raises(IncompatibleError, match="NVRTC"):
        gemm(x, x, batch_invariant=True)


def test_what_is_exact_needs_no_kernel():
    x, options = np.ones((4, 4), "i1"), {"batch_invariant": True, "device": "cpu"}
    assert (gemm(x, x, **options) == 4).all()
    assert (gemm(np.ones((4, 0)), np.ones((0, 2)), bias=[1, 2], **options) == [1, 2]).all()


def test_configure_sets_the_default_of_every_way_in():
    x, spec = np.ones((2, 2), order="F"), GemmSpec(m=2, n=2, k=2, dtype="fp64")
    calls = [
        lambda **options: gemm(x, x, device="cpu", **options),
        lambda **options: plan_for(x, x, device="cpu", **options)(x, x),
        lambda **options: plan(spec, device="cpu", **options)(x.T, x.T),
    ]
    for call in calls * 3:
        assert (call() == 2).all()
    configure(batch_invariant=True)
    for call in calls:
        assert (call(batch_invariant=False) == 2).all()
        with pytest.raises(IncompatibleError, match="on the CPU"):
            call()
    with pytest.raises(IncompatibleError, match="configure"):
        blas.dgemm("N", "N", 2, 2, 2, 1, x, 2, x, 2, 0, x.copy("F"), 2, device="cpu")
    assert diagnose(spec, device="cpu").plan is None
    with pytest.raises(OperandError, match="True or False"):
        configure(batch_invariant="no")


def test_the_doctor(standin):
    spec = "-m 32 -n 64 -k 3072 --dtype fp32 --batch-invariant"
    assert "cannot promise" in doctor(f"check {spec} --device cpu", 1).stdout
    (report,) = doctor(f"run {spec} --json").json["reports"]
    assert {(each["backend"], each["verified"]) for each in report["runs"]} == {("invariant", True)}
