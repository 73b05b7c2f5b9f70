"""Calls that follow others of their kind, which skip the long way."""

import gc
import sys

import numpy as np
import pytest

from gemm_core import DeviceArray, Finding, IncompatibleError, OperandError, gemm, register_rule
from gemm_core.arrays.lookup import adapter_for
from gemm_core.calls import eager
from gemm_core.steps import Buffer
from tests.support.oracle import assert_product, random


@pytest.fixture
def long_ways(standin, monkeypatch):
    taken, prepare = [], eager.prepare
    monkeypatch.setattr(eager, "prepare", lambda *each: taken.append(each) or prepare(*each))
    return taken


def ones(*shape):
    return DeviceArray.from_numpy(np.ones(shape, "f2"))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_new_shapes_of_a_known_kind(long_ways, dtype):
    rng = np.random.default_rng(0)
    for batch, m, n, k in [((), 8, 8, 8), ((), 9, 8, 8), ((), 5, 3, 7), ((2, 3), 4, 8, 16)] * 2:
        a, b = random(rng, (*batch, m, k), dtype), random(rng, (n, k), dtype)
        bias = random(rng, n, "int32" if dtype == "int8" else dtype)
        x, y, z = map(DeviceArray.from_numpy, (a, b, bias))
        assert_product(gemm(x, y.mT, bias=z, alpha=2).to_numpy(), a, b.T, bias=bias, alpha=2)
    assert len(long_ways) == 1


def test_a_new_shape_is_checked_like_any_other(long_ways):
    @register_rule
    def unlucky(spec, env):
        return [Finding(code="unlucky", severity="error", message="13")] * (spec.m == 13)

    b, square = ones(8, 8), ones(16, 16)
    gemm(ones(4, 8), b, out=ones(4, 8))
    with pytest.raises(IncompatibleError, match="unlucky"):
        gemm(ones(13, 8), b, out=ones(13, 8))
    with pytest.raises(OperandError, match="must match"):
        gemm(ones(4, 9), b, out=ones(4, 8))
    with pytest.raises(OperandError, match="out has shape"):
        gemm(ones(5, 8), b, out=ones(4, 8))
    assert len(long_ways) == 1
    with pytest.raises(OperandError, match="overlaps a"):
        gemm(square, ones(16, 16), out=square)
    assert (gemm(ones(3, 0), ones(0, 8), out=ones(3, 8)).to_numpy() == 0).all()


def test_memory_is_flat_once_the_caches_are_full(standin):
    standin.number("skip_arithmetic").value = 1
    b, readings = ones(8, 8), []
    for number in range(1, 10_001):
        m = 8 * number
        gemm(DeviceArray((m, 8), "fp16"), b, backend=("lt", "lt", "lt", "gemm_ex")[number % 4])
        if number in (7_000, 10_000):
            gc.collect()
            readings.append((sys.getallocatedblocks(), standin.number("live_descriptors").value))
    assert readings[1][0] - readings[0][0] < 300
    assert readings[1][1] == readings[0][1]


def test_a_glance_at_tensors_notices_all_that_matters():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    a, b, out = (torch.ones(4, 4) for _ in range(3))
    glance = adapter_for(a, Buffer.A).glance
    key = glance(a, b, out)[0]

    def after_the_usual(*tensors):
        assert glance(a.clone(), b, out)[0] == key
        return glance(*tensors)

    for place in range(3):
        for change in (torch.t, torch.Tensor.half, torch._neg_view, torch.Tensor.to_sparse, torch.nn.Parameter, torch.Tensor.tolist):  # fmt: skip
            tensors = [change(each) if index == place else each for index, each in enumerate((a, b, out))]  # fmt: skip
            if isinstance(tensors[0], torch.Tensor):
                seen = after_the_usual(*tensors)
                assert seen is None or seen[0] != key
    weight = torch.nn.Parameter(b)
    with torch.no_grad():
        assert glance(a, weight, out) and glance(a, weight, out)
    assert glance(a, weight, out) is None
    assert after_the_usual(a, b, None)
    with torch.autocast("cpu"):
        assert glance(a, b, None) is None
    with FlopCounterMode(display=False):
        assert glance(a, b, out) is None
    traced = []
    torch.jit.trace(lambda x: traced.append(glance(x, b, out)) or x + 1, a, check_trace=False)
    assert traced == [None]
