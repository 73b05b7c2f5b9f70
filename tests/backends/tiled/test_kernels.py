"""Every configuration on random specs, between NaNs. Run this file under compute-sanitizer too."""

from collections import Counter

import numpy as np
import pytest

from gemm_core import Environment, GemmSpec, registry
from gemm_core.backends.tiled.backend import CONFIGS_OF
from gemm_core.spec import stored
from gemm_core.spec.dtypes import DTYPES, HALVES
from tests.support.calls import SUPPORTED, check_random_call, pick
from tests.support.kinds import GPU_KINDS
from tests.support.specs import check_spec

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
# The largest batch, m, n and k.
SIZES = {
    "tiny": [(700, 4, 4, 4), (90, 16, 16, 16), (90, 2, 2, 64)],
    "small": [(12, 32, 32, 32), (3, 100, 100, 200)],
    "decode": [(1, 32, 70, 2500)],
    "invariant": [(1, 300, 200, 300), (3, 20, 70, 900)],
    "thin": [(1, 3000, 8, 20), (1, 8, 3000, 20), (1, 8, 8, 9000), (2, 150, 40, 600)],
}
CASES = [
    (backend, config)
    for backend, configs in CONFIGS_OF.items()
    for config in configs
    if backend in SIZES
]


def random_spec(rng, backend, config):
    batch, m, n, k = (int(pick(rng, rng.integers(1, most + 1), rng.integers(most // 2, most) + 1, most)) for most in pick(rng, *SIZES[backend]))  # fmt: skip
    # Where tensor cores can take 16 bits, a batch-invariant product must use them.
    takes = {True: "fma_in_order" not in config, False: "fma" in config}
    types = pick(rng, *(each for each in SUPPORTED[backend] if takes[each.dtype in HALVES]))
    size, is_direct = DTYPES[types.dtype].size, "direct" in config
    spec = GemmSpec(
        batch=batch, m=m, n=n, k=k + -k % 8 * is_direct, dtype=types.dtype, out_dtype=types.out_dtype,
        trans_a="N" if is_direct else pick(rng, *"NNTC"), trans_b="T" if is_direct else pick(rng, *"NNTC"),
        layout="row" if is_direct else pick(rng, "row", "row", "col"),
        alignment=16 if is_direct else min(pick(rng, 16, 16, size, 2 * size), 16),
        accumulate=rng.random() < 0.3, bias=rng.random() < 0.3,
        activation=None if "complex" in types.dtype else pick(rng, None, None, "relu", "gelu_tanh", "gelu", "silu"),
    )  # fmt: skip
    changes = {}
    for matrix in stored(spec):
        if rng.random() < 0.25:
            changes[matrix.ld_name] = matrix.ld + (8 if is_direct else pick(rng, 1, 2, -matrix.ld % 8))  # fmt: skip
        if rng.random() < 0.15 and matrix.name != "out":
            changes[matrix.stride_name] = 0
    return spec.replace(**changes)


def check_config(backend, config, count):
    """Returns which of the kernel's ways it has reached."""
    rng, seen = np.random.default_rng(CASES.index((backend, config))), Counter()
    ours, env = registry.backend_named(backend), Environment.current()
    while seen["ran"] < count:
        spec = random_spec(rng, backend, config)
        # Where a result is wider than its inputs, its alignment is not theirs.
        if config not in ours.configs(spec, env) or spec.alignment < DTYPES[spec.out_dtype].size:
            continue
        try:
            check_spec(rng, spec, backend, config)
        except AssertionError as problem:
            problem.add_note(f"{spec}")
            raise
        tiled = ours.tiled(spec, env, config)
        seen.update(("ran", tiled.tiling.core, tiled.a.run, tiled.b.run))
        seen.update(
            skewed=tiled.a.is_skewed, split=tiled.splits > 1, sliced=tiled.tiling.slices > 1
        )
    return +seen


def test_on_the_standin(standin):
    seen = sum((check_config(*case, 3) for case in CASES), Counter())
    assert set(seen) == {"ran", "Fma", "Mma", "Direct", "LINE", "MATRIX", "TILE", "skewed", "split", "sliced"}  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "config"), CASES)
def test_on_the_gpu(backend, config):
    seen = check_config(backend, config, 30)
    assert config.partition("_")[0].capitalize() in seen


@pytest.mark.parametrize("machine", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", SIZES)
def test_any_call_of_gemm(request, machine, backend):
    """With views of any strides, vectors and empty matrices."""
    if machine == "stand-in":
        request.getfixturevalue("standin")
    rng, kind = np.random.default_rng(len(backend)), GPU_KINDS["ours" if machine == "stand-in" else "torch"]()  # fmt: skip
    with kind.side_stream():
        for _ in range(2 if machine == "stand-in" else 40):
            check_random_call(rng, kind, pick(rng, *SUPPORTED[backend]), backend)
