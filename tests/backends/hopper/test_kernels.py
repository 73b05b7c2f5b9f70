"""Every configuration on random specs, between NaNs. Run this file under compute-sanitizer too."""

import os
from collections import Counter

import numpy as np
import pytest

from gemm_core import DeviceArray, DeviceError, Environment, GemmSpec, gemm, registry
from gemm_core.backends.hopper import backend as hopper
from gemm_core.backends.hopper.backend import CONFIGS
from gemm_core.backends.hopper.tensor_maps import Operand
from gemm_core.machine.gpus import roofline
from gemm_core.spec import stored
from gemm_core.spec.activations import ACTIVATIONS
from tests.support.calls import SUPPORTED, check_random_call, pick
from tests.support.kinds import GPU_KINDS
from tests.support.processes import in_new_process
from tests.support.specs import check_spec

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
CASES = [("hopper", name) for name in CONFIGS] + [("triangle", name) for name, config in CONFIGS.items() if config.n >= 128 and not config.interleaves]  # fmt: skip
WAYS = {"ran", "skewed a", "skewed b", "turned a", "turned b", "ragged", "batch", "accumulate", "bias", "int8", "float32", "vector", "swiglu", "several tiles each"}  # fmt: skip


@pytest.fixture
def env(request, monkeypatch):
    """With four blocks, a small product gives each of them several tiles."""
    if request.node.get_closest_marker("gpu") is None:
        request.getfixturevalue("standin")
    elif Environment.current().cc != "9.0":
        pytest.skip("needs compute capability 9.0")
    monkeypatch.setattr(hopper, "roofline", lambda *card: roofline(*card)._replace(multiprocessors=4))  # fmt: skip
    return Environment.current()


def random_spec(rng, backend, largest):
    types = pick(rng, *SUPPORTED[backend], *SUPPORTED["triangle"])
    is_int8, is_plain = types.dtype == "int8", backend == "triangle"
    m, n, k = (int(rng.integers(1, most + 1)) for most in largest)
    m, n, k = (each + pick(rng, 0, -each % 16) for each in (pick(rng, m, m, m % 20 + 1), n, k))
    activation = pick(rng, None, None, None, *ACTIVATIONS, "swiglu")
    if is_plain:
        trans_a, activation = pick(rng, *"NT"), activation and "relu"
        # The diagonal's terms are all positive, and tensor cores round towards zero. Long sums of
        # that kind are held to cuBLAS's error, below.
        k = k % 128 + 1 if types.out_dtype == "float32" else k
        return GemmSpec(m=m, n=m, k=k, dtype=types.dtype, out_dtype=types.out_dtype, trans_a=trans_a, trans_b=trans_a == "N", activation=activation, layout=pick(rng, "row", "col"))  # fmt: skip
    layout, is_gated = "row" if is_int8 else pick(rng, "row", "row", "col"), activation == "swiglu"
    spec = GemmSpec(
        batch=pick(rng, 1, 1, 2), m=m + m % 2 * is_gated, n=n + n % 2 * is_gated, k=k + -k % 16 * is_int8,
        dtype=types.dtype, out_dtype=types.out_dtype, layout=layout,
        trans_a="N" if is_int8 else pick(rng, *"NT"), trans_b="T" if is_int8 else pick(rng, *"NT"),
        accumulate=rng.random() < 0.25 and not is_gated, bias=rng.random() < 0.3, activation=activation,
        scaling=pick(rng, "tensor", "vector", "vector") if types.scaled or rng.random() < 0.1 else None,
    )  # fmt: skip
    spec = spec.replace(**{each.ld_name: each.ld + pick(rng, 0, 0, 1, 2, -each.ld % 16) for each in stored(spec)})  # fmt: skip
    return spec.replace(**{each.stride_name: pick(rng, 0, *[each.stride + -each.stride % 16] * 2) for each in stored(spec)[:2]})  # fmt: skip


def check_config(env, backend, config, count, largest):
    """Returns which of the kernel's ways it has reached."""
    rng, seen = np.random.default_rng(CASES.index((backend, config))), Counter()
    ours = registry.backend_named(backend)
    while seen["ran"] < count:
        spec = random_spec(rng, backend, largest)
        errors = [each for each in ours.objections(spec, env) if each.severity == "error"]
        if errors or config not in ours.configs(spec, env):
            continue
        try:
            out = check_spec(rng, spec, backend, config, symmetric=backend == "triangle")
            assert backend == "hopper" or np.array_equal(*np.float32([out, out.T]), equal_nan=True)
        except AssertionError as problem:
            problem.add_note(f"{spec}")
            raise
        tiled = ours.tiled(spec, env, config)
        seen.update(("ran", spec.dtype, spec.out_dtype, spec.scaling, spec.activation))
        seen.update({
            "skewed a": tiled.a.is_skewed, "skewed b": tiled.b.is_skewed, "turned a": not tiled.a.along_k,
            "turned b": not tiled.b.along_k, "ragged": tiled.spacing > 1 or not tiled.writes_aligned, "batch": spec.batch > 1,
            "accumulate": spec.accumulate, "bias": spec.bias, "several tiles each": tiled.tiles > 8,
        })  # fmt: skip
    return +seen


def test_on_the_standin(env):
    seen = sum((check_config(env, *case, 2 if case[0] == "hopper" else 1, (300, 300, 200)) for case in CASES), Counter())  # fmt: skip
    assert set(seen) >= WAYS


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "config"), CASES)
def test_on_the_gpu(env, backend, config):
    seen = check_config(env, backend, config, 24 if backend == "hopper" else 6, (700, 700, 1500))
    assert backend == "triangle" or seen.keys() >= {"bias", "ragged", "several tiles each"}


@pytest.mark.parametrize("calls", [3, pytest.param(60, marks=pytest.mark.gpu)])
def test_any_call_of_gemm(env, calls):
    """With views of any strides, vectors and empty matrices."""
    rng, kind = np.random.default_rng(0), GPU_KINDS["ours" if calls == 3 else "torch"]()
    with kind.side_stream():
        for _ in range(calls):
            check_random_call(rng, kind, pick(rng, *SUPPORTED["hopper"]), "hopper")


@pytest.mark.gpu
def test_a_long_symmetric_sum_is_as_accurate_as_cublas(env, torch, randn, error):
    x = randn(3072, 4096)
    ours, theirs = (error(gemm(x, x.T, out_dtype=torch.float32, backend=name), x, x.T) for name in ("triangle", "lt"))  # fmt: skip
    assert ours <= 1.05 * theirs


def wait_for_bytes_that_never_come():
    Operand.loaded_bytes = 2**15
    x = DeviceArray((64, 64), "bfloat16")
    try:
        gemm(x, x, backend="hopper").to_numpy()
    except DeviceError as problem:
        print(problem, flush=True)
    os._exit(0)  # The context is lost, so nothing can be freed.


@pytest.mark.gpu
@pytest.mark.alone
def test_a_barrier_that_never_completes_traps(env):
    assert "LAUNCH_FAILED" in in_new_process(wait_for_bytes_that_never_come)
