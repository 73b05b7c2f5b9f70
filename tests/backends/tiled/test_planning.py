"""When the planner takes a kernel of ours, and what the doctor says of it."""

import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemm_core import (
    DeviceArray,
    Environment,
    GemmSpec,
    OperandError,
    diagnose,
    gemm,
    plan,
    register_backend,
    registry,
)
from gemm_core.backends.tiled.backend import CONFIGS_OF
from gemm_core.caches import clear_caches
from gemm_core.dispatch.planning import request_for
from gemm_core.planner.decision import Choice
from gemm_core.planner.options import Options
from gemm_core.tuning.cache import cache_path, remember
from gemm_core.tuning.search import tune
from tests.diagnostics.support import lt_line
from tests.support.doctor import doctor, doctor_json
from tests.support.oracle import assert_product, random

H100 = Environment.describe(gpu="H100", cuda="13.0u2")
ROTATIONS = GemmSpec(m=3, n=3, k=3, batch=2_000_000, dtype="fp32")
FEW_ROTATIONS = ROTATIONS.replace(batch=20_000)
VOCABULARY = GemmSpec(m=8, n=50257, k=768, dtype="bf16", trans_b=True)


def slow_shapes(spec, env=H100):
    return [each for each in diagnose(spec, env).findings if each.code == "slow-shape"]


@pytest.mark.parametrize(
    ("spec", "backend"),
    [
        (ROTATIONS, "tiny"),
        (ROTATIONS.replace(dtype="c128", stride_b=0, bias=True, layout="col"), "tiny"),
        (GemmSpec(m=49, n=49, k=32, batch=24576, dtype="bf16", trans_b=True), "small"),
        (GemmSpec(m=20_000_000, n=3, k=3, dtype="fp64"), "thin"),
        (GemmSpec(m=3, n=3, k=20_000_000, dtype="bf16", trans_a=True), "thin"),
        (VOCABULARY, "decode"),
        (VOCABULARY.replace(m=32), "decode"),
        (VOCABULARY.replace(m=32, n=50304), "lt"),
        (ROTATIONS.replace(batch=1), "lt"),
        (ROTATIONS.replace(algo=3), "gemm_ex"),
        (ROTATIONS.replace(dtype="int8", m=4, n=4, k=4, trans_b=True), "gemm_ex"),
        (GemmSpec(m=4096, n=4096, k=4096, dtype="bf16"), "lt"),
    ],
    ids=str,
)
def test_the_choice(spec, backend):
    assert diagnose(spec, H100).plan.backend == backend


@pytest.mark.parametrize(
    ("machine", "backend"),
    [({"gpu": "T4", "cuda": "12.4"}, "tiny"), ({"gpu": "V100", "cuda": "10.2"}, "gemm_ex")],
)
def test_older_machines(machine, backend):
    assert diagnose(ROTATIONS, Environment.describe(**machine)).plan.backend == backend


@pytest.mark.parametrize("options", [{"remedies": False}, {"backend": "gemm_ex"}])
def test_who_asks_for_cublas_gets_it_without_a_word(options):
    with warnings.catch_warnings(action="error"):
        assert plan(ROTATIONS, H100, strict=True, **options).backend == "gemm_ex"


@given(
    st.tuples(*[st.integers(0, 33).flatmap(lambda bits: st.integers(1, 2**bits))] * 3),
    st.sampled_from(["fp16", "fp32", "c128"]), st.sampled_from("NT"), st.sampled_from("NT"),
    st.sampled_from(["T4", "A100"]), st.sampled_from([name for name in CONFIGS_OF if name != "int4"]),
)  # fmt: skip
def test_a_tiling_covers_the_product_and_fits_the_gpu(sizes, dtype, trans_a, trans_b, gpu, name):
    m, n, k = sizes
    if max(m * n, m * k, n * k) > 2**33:
        return
    spec = GemmSpec(m=m, n=n, k=k, dtype=dtype, trans_a=trans_a, trans_b=trans_b)
    backend, env = registry.backend_named(name), Environment.describe(gpu=gpu)
    for config in backend.configs(spec, env):
        tiled = backend.tiled(spec, env, config)
        assert tiled.down * tiled.tiling.m >= m and tiled.across * tiled.tiling.n >= n
        assert tiled.splits * tiled.span >= k > (tiled.splits - 1) * tiled.span
        assert tiled.shared_bytes <= {"T4": 48, "A100": 99}[gpu] * 1024
        assert tiled.tiling.k > 0 < tiled.tiling.matrices
        assert gpu == "A100" or tiled.tiling.core == "Fma"


def test_a_count_of_points_or_matrices_makes_no_new_kernel():
    def kernels(name, spec):
        return tuple(registry.backend_named(name).tiled(spec, H100).kernels())

    counts = (2_000_000, 2_000_001, 7_654_321)
    assert len({kernels("tiny", ROTATIONS.replace(batch=each)) for each in counts}) == 1
    assert len({kernels("thin", ROTATIONS.replace(batch=1, m=each)) for each in counts}) == 1
    tokens = GemmSpec(m=1, n=16, k=40, dtype="bf16", trans_b=True)
    assert len({kernels("thin", tokens.replace(m=each)) for each in range(1100, 9000, 97)}) <= 3


def test_small_single_products_compile_nothing():
    rng = np.random.default_rng(0)
    for m, n, k in rng.integers(1, 256, (200, 3)):
        assert diagnose(GemmSpec(m=m, n=n, k=k, dtype="fp16"), H100).plan.backend == "lt"


def test_a_plug_in_may_have_the_name_of_one_of_ours():
    class Thin:
        name, priority = "thin", 100

        def objections(self, spec, env):
            return []

        def prepare(self, spec, env):
            return print

    register_backend(Thin)
    assert plan(VOCABULARY.replace(n=50304), H100).backend == "thin"
    with pytest.raises(OperandError, match="already"):
        register_backend(Thin)


@pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
@pytest.mark.parametrize("machine", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def test_bits_do_not_depend_on_earlier_rows(request, machine):
    if machine == "stand-in":
        request.getfixturevalue("standin")
    rng = np.random.default_rng(0)
    x, w = random(rng, (8, 6000), "float16"), random(rng, (9, 6000), "float16")

    def product(m):
        a, b = DeviceArray.from_numpy(x[:m]), DeviceArray.from_numpy(w)
        return gemm(a, b, trans_b=True, out_dtype="fp32", backend="thin").to_numpy()

    in_turn = {m: product(m) for m in (7, 8, 3, 5)}
    for m, result in in_turn.items():
        clear_caches()
        assert_product(result, x[:m], w.T)
        assert product(m).tobytes() == result.tobytes()


def test_with_no_nvrtc_cublas_runs_it(standin, caplog):
    standin.install(nvrtc=False)
    a = DeviceArray.from_numpy(np.ones((20_000, 3, 3), "f4"))
    assert plan(FEW_ROTATIONS, H100).backend == "tiny"
    assert plan(FEW_ROTATIONS).backend == "lt"
    assert (gemm(a, a).to_numpy() == 3).all()
    assert standin.last_gemm["batch"] == 20_000
    assert not caplog.text
    assert "thin" not in doctor("run -m 8 -n 8 -k 8 --dtype fp32").stdout


def test_a_tuned_entry_that_never_met_our_kernels_gives_way(standin):
    request = request_for(FEW_ROTATIONS, None, Options())
    remember(request, Choice("legacy"), 1.0)
    assert plan(FEW_ROTATIONS).backend == "legacy"
    path = cache_path(request.env)
    content = json.loads(path.read_text())
    del content["entries"][0]["own_kernels"]
    path.write_text(json.dumps(content))
    clear_caches()
    assert plan(FEW_ROTATIONS).backend == "tiny"


@pytest.mark.parametrize("gpu", ["T4", "H100"])
@pytest.mark.parametrize("name", ["tiny", "thin"])
def test_very_short_padded_lines_fit(gpu, name):
    env = Environment.describe(gpu=gpu)
    for fields in ({"m": 2, "k": 1, "batch": 25, "lda": 10, "ldc": 3}, {"m": 1, "k": 3001, "lda": 5, "ldb": 3}):  # fmt: skip
        spec = GemmSpec(n=1, dtype="fp16", trans_a=True, **fields)
        assert plan(spec, env, backend=name).remedies == ()


def test_strict_takes_a_remedy_that_gains_little(cublas_alone):
    spec = GemmSpec(m=648, n=269, k=2207, dtype="fp16")
    assert diagnose(spec, H100).plan.remedies == ()
    assert diagnose(spec, H100, strict=True).plan.remedies == ("realign",)


def test_tuning_tries_each_configuration(standin):
    spec = ROTATIONS.replace(batch=40)
    tuned = tune(request_for(spec, None, Options()))
    tried = {each.choice.config for each in tuned.candidates if each.choice.backend == "tiny"}
    assert tried == {None, *CONFIGS_OF["tiny"]}
    assert all(each.outcome.verified for each in tuned.candidates)


def test_slow_shape_names_the_backend():
    for spec, backend in ((ROTATIONS, "tiny"), (VOCABULARY, "decode")):
        (finding,) = slow_shapes(spec)
        assert (finding.severity, finding.remedy) == ("warning", backend)
        assert backend in finding.fix


@pytest.mark.parametrize(
    "spec",
    [
        ROTATIONS.replace(batch=1), ROTATIONS.replace(batch=1000), VOCABULARY.replace(n=50304),
        GemmSpec(m=16384, n=16, k=4096, dtype="bf16", trans_b=True),
        GemmSpec(m=4095, n=4095, k=4095, dtype="bf16"), ROTATIONS.replace(k=0),
    ],
    ids=str,
)  # fmt: skip
def test_slow_shape_is_quiet_where_little_is_to_be_had_from_a_kernel(spec):
    assert not slow_shapes(spec)


def test_reports_give_the_limit():
    # Measured on an H100: 75.5 and 175.5 microseconds.
    (report,) = doctor_json("check", "-m", 3, "-n", 3, "-k", 3, "--batch", 2_000_000, "--dtype", "fp32", "--gpu", "H100")["reports"]  # fmt: skip
    assert report["limit_seconds"] == pytest.approx(75.5e-6, rel=0.01)
    cube = GemmSpec(m=4096, n=4096, k=4096, dtype="bf16")
    assert diagnose(cube, H100).limit_seconds == pytest.approx(175.5e-6, rel=0.01)
    assert diagnose(cube.replace(m=0), H100).limit_seconds == pytest.approx(3.9e-6)
    assert diagnose(cube, device="cpu").limit_seconds is None


def test_an_audit_counts_the_time_that_a_slow_shape_loses():
    (report,) = doctor_json("audit", "--gpu", "H100", "-", stdin=lt_line(3, 3, 40_000_000))["reports"]  # fmt: skip
    assert "slow-shape" in [each["code"] for each in report["findings"]]
    assert 0 < report["limit_seconds"] < 1e-3 and report["lost_seconds"] > 1e-4


def test_run_gives_the_share(standin):
    command = "run -m 3 -n 3 -k 3 --batch 40 --dtype fp32"
    (report,) = doctor(f"{command} --json").json["reports"]
    shares = {each["name"]: each["share"] for each in report["runs"]}
    assert shares["tiny"] == pytest.approx(report["limit_seconds"] / 1e-3)
    assert not {"small", "thin", "decode", "syrk"} & set(shares)
    assert "Share of the limit" in doctor(command).stdout
