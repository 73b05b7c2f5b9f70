"""Calling and binding plans."""

import ctypes

import numpy as np
import pytest

from gemm_core import (
    DeviceArray,
    Environment,
    GemmSpec,
    IncompatibleError,
    OperandError,
    diagnose,
    plan,
    registry,
)
from tests.support.kinds import OnlyInterface
from tests.support.oracle import assert_product, random

RNG = np.random.default_rng(0)
SPEC = GemmSpec(m=3, n=5, k=4, dtype="fp32", trans_b=True)
A, B = random(RNG, (3, 4), "float32"), random(RNG, (5, 4), "float32")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("standin")
    return request.param


def test_operands_are_as_stored(device):
    run = plan(SPEC, device=device)
    assert_product(run(A, B), A, B.T)
    assert_product(run(A.ravel(), B.tolist()), A, B.T)
    assert not run(A * np.nan, B, alpha=0).any()


def test_column_major_with_padding(device):
    run = plan(SPEC.replace(layout="col", ldc=7, accumulate=True), device=device)
    whole = np.ones((7, 5), "f4", order="F")
    run(np.asfortranarray(A), np.asfortranarray(B), out=whole[:3], beta=2)
    assert_product(whole[:3], A, B.T, beta=2, c=1)
    assert (whole[3:] == 1).all()
    packed = plan(SPEC.replace(layout="col", accumulate=True), device=device)
    assert_product(packed(A.ravel("F"), B.ravel("F"), c=whole[3]), A, B.T, beta=1, c=1)


@pytest.mark.parametrize(
    ("changes", "arguments", "complaint"),
    [
        ({}, {"b": B.T}, r"stores it with shape \(5, 4\)"),
        ({}, {"b": np.asfortranarray(B)}, "strides"),
        ({}, {"a": A.ravel()[:11]}, "at least 12"),
        ({}, {"a": A.astype("f8")}, "a is float64"),
        ({}, {"c": np.ones(5, "f4")}, "accumulate=True"),
        ({}, {"bias": np.ones(5, "f4")}, "bias=False"),
        ({"bias": True}, {}, "bias=True"),
        ({"bias": True}, {"bias": np.ones(3, "f4")}, "5 values"),
        ({"ldc": 8}, {}, "must be passed"),
        ({}, {"a": 2**20, "b": 2**21}, "need out"),
    ],
)
def test_arguments_must_match_the_spec(changes, arguments, complaint):
    with pytest.raises(OperandError, match=complaint):
        plan(SPEC.replace(**changes), device="cpu")(**{"a": A, "b": B} | arguments)


def test_raw_addresses_are_held_to_the_alignment(standin):
    a, b, out = map(DeviceArray.from_numpy, (A, B, np.zeros(16, "f4")))
    with pytest.raises(OperandError, match="alignment=4"):
        plan(SPEC)(a.address, b.address, out=out.address + 4)
    plan(SPEC.replace(alignment=4))(a.address, b.address, out=out.address + 4, stream=77)
    assert_product(out.to_numpy()[1:].reshape(3, 5), A, B.T)
    assert standin.last_gemm["stream"] == 77


def test_gpu_arrays_never_run_elsewhere(standin):
    a, b = DeviceArray.from_numpy(A), DeviceArray.from_numpy(B)
    with pytest.raises(IncompatibleError, match="not a GPU of this process"):
        plan(SPEC, Environment.describe(gpu="H100"))(a, b)
    with pytest.raises(OperandError, match="runs on the host"):
        plan(SPEC, device="cpu")(a, b)
    with pytest.raises(OperandError, match="one device"):
        plan(SPEC)(a, B)
    standin.install(gpus=2)
    with pytest.raises(OperandError, match="runs on cuda:1"):
        plan(SPEC, device="cuda:1")(OnlyInterface(a), OnlyInterface(b))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_bound_plan_reads_its_buffers_anew(standin, on_gpu):
    put = DeviceArray.from_numpy if on_gpu else np.copy
    get = DeviceArray.to_numpy if on_gpu else np.copy
    out = put(np.ones((3, 5), "f4"))
    step = plan(SPEC.replace(accumulate=True)).bind(put(A), put(B), out=out, beta=1)
    assert (get(out) == 1).all()
    assert step() is step() is out
    assert_product(get(out), A, B.T, alpha=2, beta=1, c=1)


def test_whole_numbers_beside_arrays_are_not_addresses():
    run = plan(SPEC.replace(scaling="tensor", accumulate=True), device="cpu")
    assert_product(run(A, B, a_scale=2, b_scale=3, c=1), A, B.T, alpha=6, beta=1, c=1)
    assert_product(run(A, B, a_scale=1, c=np.ones(15, "f4")), A, B.T, beta=1, c=1)


def test_binding_a_copy_is_refused():
    with pytest.raises(OperandError, match="later changes"):
        plan(SPEC, device="cpu").bind(A.tolist(), B)


def test_a_plan_explains_itself():
    spec, env = GemmSpec(m=4096, n=50257, k=768, dtype="bf16"), Environment.describe(gpu="A100")
    text = str(plan(spec, env))
    for words in (
        "backend: lt; remedies: realign",
        "scratch:",
        "50264",
        "not legacy: it has no routine",
    ):
        assert words in text
    report = diagnose(spec, env)
    assert type(report).model_validate_json(report.model_dump_json()) == report


@pytest.mark.parametrize("held_as", [ctypes.c_void_p, np.uint64])
def test_addresses_as_ctypes_and_numpy_hold_them(standin, held_as):
    a, out = DeviceArray.from_numpy(np.ones((8, 8), "f4")), DeviceArray((8, 8), "fp32")
    run = plan(GemmSpec(m=8, n=8, k=8, dtype="CUDA_R_32F", compute="CUBLAS_COMPUTE_32F"))
    run(held_as(a.address), held_as(a.address), out=held_as(out.address))
    assert (out.to_numpy() == 8).all()


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("raw", [False, True])
def test_a_plan_takes_the_callers_scratch(request, monkeypatch, real, raw):
    if not real:
        request.getfixturevalue("standin")
    run, (a, b) = plan(GemmSpec(m=33, n=33, k=33, dtype="int8")), random(RNG, (2, 33, 33), "int8")
    arrays = {name: DeviceArray.from_numpy(each) for name, each in {"a": a, "b": b, "out": np.zeros((33, 33), "i4")}.items()}  # fmt: skip
    arrays["scratch"] = DeviceArray.from_numpy(np.full(run.scratch_bytes + 64, 99, "i1"))
    given = {name: each.address if raw else each for name, each in arrays.items()}
    short = DeviceArray(run.scratch_bytes - 1, "int8")
    monkeypatch.setattr(registry.gpus().device(0), "scratch", None)
    for alpha, call in enumerate((run, run, run, lambda **each: run.bind(**each)()), 1):
        call(**given, alpha=alpha)
        assert_product(arrays["out"].to_numpy(), a, b, alpha=alpha)
    used = arrays["scratch"].to_numpy()
    assert (used[:-64] != 99).any() and (used[-64:] == 99).all()
    for scratch, complaint in [(short, "needs"), (arrays["scratch"].address + 4, "aligned"), (arrays["a"].address, "overlaps")]:  # fmt: skip
        with pytest.raises(OperandError, match=complaint):
            run(**given | {"scratch": scratch})
