"""Which backend and passes win, and who takes over from one that fails to prepare."""

import numpy as np
import pytest

from gemm_core import (
    CublasError,
    DeviceArray,
    DeviceError,
    Environment,
    Finding,
    GemmError,
    GemmSpec,
    IncompatibleError,
    diagnose,
    gemm,
    plan,
    plan_for,
    register_backend,
    register_rule,
    registry,
)
from tests.support.oracle import assert_product, random

H100, T4 = (Environment.describe(gpu=name, cuda="13.0") for name in ("H100", "T4"))
GPT2 = GemmSpec(m=4096, n=50257, k=768, dtype="bf16", trans_b=True)


class Anything:
    """Takes any GEMM, and hands it to cuBLAS."""

    name, priority = "anything", -5

    def __init__(self, seconds=None, objection=lambda spec: None, **members):
        self.seconds, self.objection = seconds, objection
        vars(self).update(members)

    def estimate(self, spec, env):
        return self.seconds

    def objections(self, spec, env):
        if code := self.objection(spec):
            yield Finding(code=code, severity="error", message="not this one")

    def prepare(self, spec, env):
        return registry.backend_named("gemm_ex").prepare(spec, env)


def outline(spec, env=H100, **options):
    planned = plan(spec, env, **options)
    return planned.backend, planned.remedies


def test_a_low_estimate_wins_with_no_remedy():
    register_backend(Anything(1e-6))
    planned = plan(GPT2, H100, strict=True)
    assert (planned.backend, planned.remedies, planned.scratch_bytes) == ("anything", (), 0)
    assert [each.remedy for each in planned.report.findings if each.code == "misaligned"] == [
        "anything"
    ]


def test_a_high_estimate_loses_whatever_its_priority(cublas_alone):
    register_backend(Anything(1.0, priority=1000))
    assert outline(GPT2) == ("lt", ("realign",))
    assert outline(GPT2, backend="anything") == ("anything", ())


@pytest.mark.parametrize(("priority", "backend"), [(100, "anything"), (-5, "lt")])
def test_with_no_estimate_priority_decides_and_cublas_remedies_apply(
    cublas_alone, priority, backend
):
    register_backend(Anything(priority=priority))
    assert outline(GPT2) == (backend, ("realign",))


@pytest.mark.parametrize(("priority", "backend"), [(100, "older"), (90, "anything")])
def test_priority_decides_between_one_with_an_estimate_and_one_without(priority, backend):
    register_backend(Anything(1e-6, priority=95))
    register_backend(Anything(name="older", priority=priority))
    assert plan(GPT2, H100).backend == backend


@pytest.mark.parametrize(("env", "share", "backend"), [(H100, 1, "lt"), (H100, 0.9, "anything"), (T4, 0.9, "lt"), (T4, 0.5, "anything")])  # fmt: skip
def test_cublas_wins_ties_and_an_unmeasured_gpu_needs_a_clear_gain(env, share, backend):
    spec = GemmSpec(m=4096, n=4096, k=4096, dtype="fp16")
    register_backend(Anything(share * registry.backend_named("lt").estimate(spec, env)))
    assert plan(spec, env).backend == backend


def test_estimates_follow_the_roofline():
    spec, lt = GemmSpec(m=4096, n=4096, k=4096, dtype="fp64"), registry.backend_named("lt")
    assert 1e-3 < lt.estimate(spec, H100) < 4e-3 and 0.3 < lt.estimate(spec, T4) < 1


def test_a_backend_gets_the_passes_that_its_own_objections_call_for():
    register_backend(Anything(1e-6, lambda spec: "misaligned" if spec.n % 8 else None))
    assert outline(GPT2) == ("anything", ("realign",))
    assert outline(GPT2, remedies=False, ignore="misaligned") == ("lt", ())


@pytest.mark.usefixtures("cublas_alone")
def test_cublas_bugs_and_limits_bind_no_other_backend():
    distant = GemmSpec(m=8, n=8, k=2**27, dtype="bf16", lda=2**30 + 64)
    assert outline(distant)[1] == ("tile",)
    register_backend(Anything(1e-6))
    assert outline(distant, remedies=False) == ("anything", ())


@pytest.mark.parametrize("seconds", ["soon", -1, float("nan")])
def test_an_estimate_must_be_a_time(seconds):
    register_backend(Anything(seconds))
    with pytest.raises(GemmError, match="give seconds"):
        plan(GPT2, H100)


def product(m, n, k, dtype="float16", **options):
    rng = np.random.default_rng(0)
    a, b = random(rng, (m, k), dtype), random(rng, (k, n), dtype)
    assert_product(gemm(*map(DeviceArray.from_numpy, (a, b)), **options).to_numpy(), a, b)


@pytest.mark.parametrize("seconds", [None, 1e-9])
def test_a_plug_in_that_raises_gives_way_unless_it_was_named(standin, caplog, seconds):
    register_backend(Anything(seconds, priority=100, prepare=lambda spec, env: 1 / 0))
    product(8, 8, 8)
    assert standin.last_gemm["routine"] == "cublasLtMatmul"
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(GemmError, match="anything failed to prepare") as caught:
        product(8, 8, 8, backend="anything")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_empty_heuristic_gives_way_to_the_classic_call(standin):
    product(9, 8, 8), product(10, 8, 8)
    standin.fail("cublasLtMatmulAlgoGetHeuristic", 15)
    for m in (8, 11):  # On its own, and within a range.
        product(m, 8, 8)
        assert standin.last_gemm["routine"] == "cublasGemmEx"
    for options in ({"backend": "lt"}, {"dtype": "float8_e4m3fn"}):
        with pytest.raises(CublasError, match="NOT_SUPPORTED"):
            product(16, 16, 16, **options)


def test_a_full_gpu_is_no_reason_to_change_backends(standin):
    standin.fail("cublasLtCreate", 3)
    with pytest.raises(CublasError, match="ALLOC_FAILED"):
        product(8, 8, 8)


@pytest.mark.parametrize("backend", [None, "gemm_ex"])
def test_without_nvrtc_what_cublas_can_run_still_runs(standin, backend):
    standin.install(nvrtc=False)
    standin.number("skip_arithmetic").value = 1
    a = DeviceArray((2047, 2047), "fp16")
    assert plan(GemmSpec(m=2047, n=2047, k=2047, dtype="fp16")).remedies == ("realign",)
    gemm(a, a, backend=backend)
    assert (standin.last_gemm["k"], plan_for(a, a, backend=backend).remedies) == (2047, ())
    with pytest.raises(DeviceError, match="NVRTC"):
        product(63, 63, 63, "int8", backend=backend)


def test_a_remedy_that_a_plug_in_rule_names_excuses_nothing():
    register_rule(lambda spec, env: [Finding(code="mine", severity="error", message="wrong", remedy="tile")] * (spec.m > 16))  # fmt: skip
    with pytest.raises(IncompatibleError, match="mine"):
        gemm(np.ones((23, 4)), np.ones((4, 4)))
    report = diagnose(GemmSpec(m=23, n=4, k=4, dtype="fp64"), H100)
    assert (report.plan, report.findings[-1].remedy) == (None, None)
