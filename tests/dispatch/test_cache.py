"""Calls that find their executable in the cache, at the same m or at another."""

import gc
import sys
from functools import lru_cache, partial
from math import prod
from unittest import mock

import numpy as np
import pytest

from gemm_core import (
    DeviceArray,
    Environment,
    Finding,
    IncompatibleError,
    OperandError,
    configure,
    gemm,
    plan,
    plan_for,
    register_rule,
)
from gemm_core.backends.cublas import lt
from gemm_core.backends.tiled import backend as tiled
from gemm_core.caches import clear_caches
from gemm_core.dispatch import cache, ranges
from gemm_core.dispatch.arguments import Arguments, validate
from gemm_core.dispatch.signature import MatmulParams, signature_of
from gemm_core.planner.decision import Choice, decide
from gemm_core.planner.options import Options
from gemm_core.spec.dtypes import default_out_dtype
from tests.support.calls import Placed, pick
from tests.support.kinds import OnlyInterface, Stranger
from tests.support.oracle import assert_product, poison, random


@pytest.fixture
def planned(standin, monkeypatch):
    """The m of each call that was planned for itself alone."""
    sizes, prepare = [], cache._prepare

    def noted(signature):
        sizes.append(prod(signature.regions["a"].shape[:-1]))
        return prepare(signature)

    monkeypatch.setattr(cache, "_prepare", noted)
    return sizes


def ones(*shape):
    return DeviceArray.from_numpy(np.ones(shape, "f2"))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_another_number_of_rows(planned, dtype):
    rng = np.random.default_rng(0)
    b, bias = random(rng, (7, 24), dtype), random(rng, 7, "int32" if dtype == "int8" else dtype)
    for rows in [(25,), (32,), (2, 3, 5), (1, 26)] * 2:
        a = random(rng, (*rows, 24), dtype)
        x, y, z = map(DeviceArray.from_numpy, (a, b, bias))
        assert_product(gemm(x, y.mT, bias=z, alpha=2).to_numpy(), a, b.T, bias=bias, alpha=2)
    assert planned == [25]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_another_number_of_rows_of_swiglu(planned, batch_invariant):
    rng = np.random.default_rng(0)
    a, b = random(rng, (32, 24), "float16"), random(rng, (24, 16), "float16")
    results = []
    for rows in [(25,), (32,), (2, 3, 5), (1, 26)] * 2:
        x = a[: prod(rows)].reshape(*rows, 24)
        inputs = map(DeviceArray.from_numpy, (x, b))
        result = gemm(*inputs, activation="swiglu", batch_invariant=batch_invariant).to_numpy()
        assert_product(result, x, b, activation="swiglu")
        results.append(result.reshape(-1, 8)[:25].tobytes())
    assert planned == [25]
    assert len(set(results)) == 1


def test_no_hit_outlives_a_change_of_batch_invariance(standin):
    b = ones(24, 16)
    for wanted in (False, True, False):
        configure(batch_invariant=wanted)
        for m, given in [
            (25, None),
            (32, None),
            (26, None),
            (26, not wanted),
            (27, not wanted),
        ] * 2:
            before = standin.number("calls").value
            gemm(ones(m, 24), b, batch_invariant=given)
            is_ours = standin.number("calls").value == before
            assert is_ours == (wanted if given is None else given)


RANGED = {
    "direct": (24, 16, "float16", {}),
    "classic": (24, 16, "complex64", {"backend": "legacy"}),
    "c": (24, 16, "float32", {"c": True, "beta": 2}),
    "an epilogue of ours": (24, 16, "float16", {"backend": "gemm_ex", "bias": True, "activation": "relu"}),
    "padded": (23, 17, "int8", {}),
    "padded and scaled": (23, 17, "float8_e4m3fn", {"b_scale": True, "out_dtype": "float16"}),
    "split": (8, 24, "float32", {"compute": "fp32_split"}),
    "peeled": (259, 8, "float16", {}),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", RANGED)
def test_one_executable_is_right_at_every_m_of_its_range(request, monkeypatch, case, real):
    if not real:
        request.getfixturevalue("standin")
    # The cost model would leave GEMMs of these sizes alone.
    choice = Choice(effort={"split": "pad", "peeled": "peel"}.get(case, "auto"))
    for module, name in ((cache, "decision_for"), (ranges, "decide")):
        monkeypatch.setattr(module, name, partial(decide, choice=choice))
    (n, k, dtype, options), rng = RANGED[case], np.random.default_rng(0)
    kind, out_dtype = (
        Stranger(OnlyInterface),
        options.get("out_dtype", default_out_dtype(dtype, False)),
    )
    put, b = DeviceArray.from_numpy, random(rng, (n, k), dtype)
    with mock.patch.object(cache, "_prepare", wraps=cache._prepare) as exact:
        for m in rng.permutation(range(257, 321)).tolist():
            a, c = random(rng, (m, k), dtype), random(rng, (m, n), out_dtype)
            extras = {"c": c, "bias": c[0], "b_scale": np.full(n, 0.5, "f4")}
            values = {name: extras.get(name, value) for name, value in options.items()}
            out = Placed(rng, kind, np.full_like(c, poison(out_dtype)), plain=True)
            arrays = {name: put(values[name]) for name in values.keys() & extras}
            gemm(put(a), put(b).mT, out=out.array, **values | arrays)
            maths = {name: values[name] for name in values.keys() - {"backend", "out_dtype"}}
            assert_product(out.read(), a, b.T, **maths)
    assert exact.call_count == 1


@pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
def test_a_range_is_planned_as_each_of_its_sizes_would_be(standin):
    rng, shared = np.random.default_rng(0), 0
    standin.number("skip_arithmetic").value = 1
    for _ in range(150):
        top, n, k = (int(2 ** rng.uniform(3, 13)) * pick(rng, 1, 8) for _ in "mnk")
        dtype = pick(rng, "bf16", "bf16", "fp32", "int8", "e4m3")
        b = pick(rng, DeviceArray((k, n), dtype), DeviceArray((n, k), dtype).mT)
        params = MatmulParams(compute=pick(rng, None, "fp32_split") if dtype == "fp32" else None)
        for m in (top - rng.integers(0, top // 8, 4)).tolist():
            call = validate(Arguments({"a": DeviceArray((m, k), dtype), "b": b}), Options())
            prepared = cache.prepared_for(
                signature_of(call, params, Options(), Environment.current())
            )
            ours, alone = prepared.decision, plan(prepared.lowering.spec, ignore=[])._decision
            assert (ours.backend, ours.remedies, ours.findings) == (
                alone.backend,
                alone.remedies,
                alone.findings,
            )
            assert type(ours.schedule) is type(alone.schedule)
            shared += bool(prepared.executable.rows)
    assert shared > 150


@pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
@pytest.mark.parametrize(("n", "k"), [(50257, 768), (4099, 1024), (16, 4096)])
def test_candidates_that_are_close_still_leave_ranges(standin, n, k):
    b, params = DeviceArray((n, k), "bf16").mT, MatmulParams()
    with mock.patch.object(cache, "_prepare", wraps=cache._prepare) as exact:
        for m in range(513, 4096, 37):
            call = validate(Arguments({"a": DeviceArray((m, k), "bf16"), "b": b}), Options())
            cache.prepared_for(signature_of(call, params, Options(), Environment.current()))
    # Of 97: the first in each of 12 ranges, and one range whose panels outgrow the scratch limit.
    assert exact.call_count < 20


def test_a_range_changes_nothing_that_reaches_cublas(standin):
    """Among few shapes, so that many calls fall in one, rightly or wrongly."""
    rng, calls = np.random.default_rng(0), []

    def matrices(*shape):
        if rng.random() < 0.7 or len(shape) < 2:
            return DeviceArray(shape, "fp16")
        return DeviceArray((*shape[:-2], shape[-1], shape[-2]), "fp16").mT

    def attempt(a, b, options):
        try:
            return gemm(a, b, **options).shape, standin.last_gemm | dict.fromkeys(
                ("A", "B", "workspace", "handle")
            )
        except OperandError as problem:
            return str(problem)

    standin.number("skip_arithmetic").value = 1
    for _ in range(1500):
        batch, (n, k) = pick(rng, (), (), (1,), (2,), (3, 2)), rng.choice((1, 8, 8, 8), 2).tolist()
        m, turned = pick(rng, 1, 8, *rng.integers(2, 40, 6).tolist()), rng.random() < 0.2
        a = matrices(*batch, *((k, m) if turned else (m, k)))
        b = matrices(*pick(rng, (k, n), (k, n), (k, n), (k,), (*batch, k, n)))
        out = pick(rng, None, matrices(*batch, m + (rng.random() < 0.1), n))
        calls.append((a, b, {"trans_a": turned, "out": out}))
    with mock.patch.object(ranges, "compile_range", wraps=ranges.compile_range) as followed:
        outcomes = [attempt(*call) for call in calls]
    assert followed.call_count > 20
    for call, outcome in zip(calls, outcomes, strict=True):
        clear_caches()
        assert attempt(*call) == outcome


def test_a_new_shape_is_checked_like_any_other(planned):
    @register_rule
    def unlucky(spec, env):
        return [Finding(code="unlucky", severity="error", message="13")] * (spec.m == 13)

    b, square = ones(8, 8), ones(16, 8)
    for m in (10, 11, 12):
        gemm(ones(m, 8), b, out=ones(m, 8))
    with pytest.raises(IncompatibleError, match="unlucky"):
        gemm(ones(13, 8), b, out=ones(13, 8))
    assert planned == [10, 11, 12, 13]
    with pytest.raises(OperandError, match="out has shape"):
        gemm(ones(5, 8), b, out=ones(4, 8))
    with pytest.raises(OperandError, match="overlaps a"):
        gemm(square, b, out=square)
    assert (gemm(ones(3, 0), ones(0, 8), out=ones(3, 8)).to_numpy() == 0).all()


@pytest.mark.parametrize("axis", ["m", "k"])
def test_memory_is_flat_once_the_caches_are_full(standin, monkeypatch, axis):
    monkeypatch.setattr(cache.CACHE, "capacity", 64)
    monkeypatch.setattr(lt, "_heuristic", lru_cache(64)(lt._heuristic.__wrapped__))
    monkeypatch.setattr(tiled, "_tilings", lru_cache(64)(tiled._tilings.__wrapped__))
    standin.number("skip_arithmetic").value = 1
    readings = []
    for number in range(1, 1501):
        m, k = (8 * number, 8 + 8 * (number // 10)) if axis == "m" else (8, 8 * number)
        backend = ("lt", "lt", "lt", "gemm_ex")[number % 4]
        gemm(DeviceArray((m, k), "fp16"), DeviceArray((k, 8), "fp16"), backend=backend)
        if number in (1000, 1500):
            gc.collect()
            readings.append(sys.getallocatedblocks())
    assert readings[1] - readings[0] < 300


MODES = {
    "autocast": lambda torch, call, x: torch.autocast(x.device.type)(call)(x),
    "counting": lambda torch, call, x: within(torch.utils.flop_counter.FlopCounterMode(display=False), call, x),
    "fake tensors": lambda torch, call, x: within(torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), call, x),
    "jit.trace": lambda torch, call, x: torch.jit.trace(call, x, check_trace=False),
    "make_fx": lambda torch, call, x: torch.fx.experimental.proxy_tensor.make_fx(call)(x),
    "pre-dispatch": lambda torch, call, x: torch.fx.experimental.proxy_tensor.make_fx(call, pre_dispatch=True)(x),
    "func.grad": lambda torch, call, x: torch.func.grad(call)(x),
    "vmap": lambda torch, call, x: torch.vmap(call)(x),
    "forward mode": lambda torch, call, x: within(torch.autograd.forward_ad.dual_level(), call, x),
}  # fmt: skip


def within(mode, call, x):
    with mode:
        return call(x)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    for module in ("torch.fx.experimental.proxy_tensor", "torch.utils.flop_counter"):
        pytest.importorskip(module)
    return request.param


@pytest.mark.parametrize("mode", MODES)
def test_a_repeat_does_not_run_behind_a_modes_back(device, mode, monkeypatch):
    torch, seen = sys.modules["torch"], []
    a, b = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    monkeypatch.setattr("gemm_core.torch.routing.through_operator", lambda *_: "seen")

    def call(x):
        seen.append(isinstance(gemm(a, b), str))
        return x.sum()

    call(a), call(a)
    MODES[mode](torch, call, a.clone())
    # A call under forward mode needs the operator only for a tensor that has a tangent.
    assert seen == [False, False, mode != "forward mode"]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_has_the_product_however_often_it_has_run(device, pre_dispatch):
    torch = sys.modules["torch"]
    trace = partial(torch.fx.experimental.proxy_tensor.make_fx, pre_dispatch=pre_dispatch)
    a, b = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    run = plan_for(a, b)
    for _ in range(3):
        assert (trace(lambda x, y: gemm(x, y))(a, b)(2 * a, b) == 8).all()
        with pytest.raises(OperandError, match="traced"):
            trace(lambda x, y: run(x, y))(a, b)
        gemm(a, b), run(a, b)


def test_a_call_that_multiplied_nothing_vouches_for_no_other():
    register_rule(lambda spec, env: [Finding(code="no", severity="error", message="no")] * (spec.k > 0))  # fmt: skip
    a = np.ones((4, 4))
    gemm(a, a, alpha=0)
    with pytest.raises(IncompatibleError):
        gemm(a, a)


@pytest.mark.parametrize("a_scale", [None, 0.3])
def test_a_batch_with_one_a_scale_runs_as_its_range_would(standin, a_scale):
    rng, put = np.random.default_rng(0), DeviceArray.from_numpy
    a, b = random(rng, (3, 12, 32), "float8_e4m3fn"), random(rng, (32, 32), "float8_e4m3fn")
    b_scale = random(rng, 32, "float32")
    options = dict(b=put(b).mT, a_scale=a_scale, b_scale=put(b_scale), out_dtype="float32")
    cold = gemm(put(a), **options).to_numpy()
    assert_product(cold, a, b.T, a_scale=a_scale or 1, b_scale=b_scale)
    clear_caches()
    gemm(put(a.reshape(36, 32)[:35]), **options)
    assert gemm(put(a), **options).to_numpy().tobytes() == cold.tobytes()
