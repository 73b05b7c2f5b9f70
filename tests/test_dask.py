import os
import signal

import numpy as np
import pytest

from gemm_core import IncompatibleError, OperandError, configure, gemm
from tests.support.oracle import assert_product, random

da = pytest.importorskip("dask.array")
RNG = np.random.default_rng(0)


def chunked(array):
    return da.from_array(array, tuple(int(RNG.integers(1, extent + 1)) for extent in array.shape))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64", "int8"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7, 11), (11, 5)),
        ((2, 1, 4, 6), (3, 6, 5)),
        ((9,), (2, 9, 4)),
        ((5, 9), (9,)),
        ((9,), (9,)),
    ],
)
def test_chunks_that_do_not_line_up(dtype, a_shape, b_shape):
    a, b = random(RNG, a_shape, dtype), random(RNG, b_shape, dtype)
    eager = gemm(a, b)
    c = random(RNG, eager.shape[-1:], eager.dtype.name)
    lazy = gemm(chunked(a), chunked(b), c=chunked(c), alpha=2, beta=3)
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (eager.shape, eager.dtype)
    assert_product(lazy.compute(), a, b, alpha=2, beta=3, c=c)


def test_bias_activation_and_scales_apply_once():
    a, w, bias = (
        random(RNG, (6, 40), "int8"),
        random(RNG, (5, 40), "int8"),
        random(RNG, 5, "bfloat16"),
    )
    options = {
        "a_scale": abs(random(RNG, (6, 1), "float32")) / 99,
        "b_scale": 0.01,
        "activation": "gelu_tanh",
    }
    lazy = gemm(da.from_array(a, (4, 7)), w, trans_b=True, bias=bias, **options)
    assert_product(lazy.compute(), a, w.T, bias=bias, **options)


@pytest.mark.parametrize("activation", ["gelu", "silu", "swiglu"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((7, 11), (11, 10)), ((2, 1, 4, 6), (3, 6, 2)), ((9,), (2, 9, 4)), ((0, 3), (3, 4)), ((3, 0), (0, 4)), ((3, 2), (2, 0))],
)  # fmt: skip
def test_activations_across_chunks(activation, a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b, bias = (random(rng, shape, "float32") for shape in (a_shape, b_shape, b_shape[-1]))
    lazy = gemm(da.from_array(a, 4), da.from_array(b, 3), bias=bias, activation=activation)
    result = lazy.compute()
    assert lazy.shape == result.shape
    assert_product(result, a, b, bias=bias, activation=activation)


def test_batch_invariance_whatever_the_chunks(standin):
    rng = np.random.default_rng(0)
    a, b = random(rng, (8, 40), "float32"), random(rng, (40, 8), "float32")
    whole = gemm(a, b, batch_invariant=True)
    configure(batch_invariant=True)
    lazy = gemm(da.from_array(a[::-1], (4, 7)), da.from_array(b, (9, 8)))
    on_cpu = gemm(da.from_array(a), b, device="cpu")
    configure(batch_invariant=False)  # A graph keeps the choice, as a worker has its own settings.
    assert lazy.compute(scheduler="sync").tobytes() == whole[::-1].tobytes()
    with pytest.raises(IncompatibleError, match="batch invariance"):
        on_cpu.compute()


def test_partial_sums_stay_in_the_compute_type():
    a, b = np.full((1, 4096), 64, "f2"), np.ones((4096, 1), "f2")
    b[2048:] = -1
    assert gemm(da.from_array(a, 2048), b).compute() == 0


def test_nothing_runs_until_asked_and_bad_input_is_refused_at_once():
    huge = da.ones((10**6, 10**6), chunks=10**5)
    assert gemm(huge, huge).shape == huge.shape
    x = da.ones((4, 4), chunks=2)
    for arguments, complaint in [
        ({"b": x[:3]}, "must match"),
        ({"b": x.astype("f4")}, "one type"),
        ({"b": x[x[:, 0] > 0]}, "unknown size"),
        ({"b": da.ma.masked_array(x)}, "mask"),
        ({"out": np.ones((4, 4))}, "lazy"),
        ({"beta": 2}, "nothing to scale"),
    ]:
        with pytest.raises(OperandError, match=complaint):
            gemm(**{"a": x, "b": x} | arguments)


@pytest.fixture
def client():
    distributed = pytest.importorskip("distributed")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def die_once(block, marker, block_id):
    if block_id == (2, 2) and not marker.exists():
        marker.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return block


def test_a_worker_is_killed_midway(client, tmp_path):
    a, b, c = random(RNG, (3, 400, 400), "float64")
    workers = set(client.run(os.getpid).values())
    doomed = da.from_array(a, 100).map_blocks(die_once, tmp_path / "died", meta=a[:0, :0])
    assert_product(gemm(doomed, da.from_array(b, 150), c=c, beta=2).compute(), a, b, beta=2, c=c)
    assert int((tmp_path / "died").read_text()) in workers


def opened_gpus():
    from gemm_core import registry

    return list(registry.gpus()._devices)


@pytest.mark.gpu
def test_workers_on_the_gpu(client):
    a, b = random(RNG, (2, 1000, 1000), "float16")
    assert_product(
        gemm(da.from_array(a, 300), da.from_array(b, 400), device="cuda").compute(), a, b
    )
    assert list(client.run(opened_gpus).values()) == [[0], [0]]
    cupy = pytest.importorskip("cupy")
    blocks = [da.from_array(each, 500).map_blocks(cupy.asarray) for each in (a, b)]
    assert_product(gemm(*blocks, activation="relu").compute().get(), a, b, activation="relu")
