"""Repeat calls, full GPUs, our own array, and the commands, on a real GPU."""

import json

import numpy as np
import pytest

from gemm_core import DeviceArray, GemmSpec, OperandError, gemm, plan, plan_for
from gemm_core.tuning.cache import cache_path
from tests.support.doctor import doctor

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("door", ["gemm", "plan"])
def test_a_repeat_is_checked_like_a_first_call(torch, randn, error, door):
    run = gemm if door == "gemm" else plan(GemmSpec(m=64, n=64, k=64, dtype="fp32"))
    a, b, out = (randn(64, 64, dtype=torch.float32) for _ in range(3))
    for _ in range(3):
        version = out._version
        assert run(a.normal_(), b, out=out) is out
        assert out._version == version + 1
        assert error(out, a, b) < 1e-6
        assert error(run(a, b), a, b) < 1e-6
    assert error(run(a, b, out=out, alpha=0.5) * 2, a, b) < 1e-6
    assert not run(a * torch.nan, b, out=out, alpha=0).any()

    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(a, a)
        with pytest.raises(OperandError, match="gradient"):
            run(dual, b, out=out)
    for arguments, complaint in [
        ({"out": a}, "overlaps a"),
        ({"out": b}, "overlaps b"),
        ({"a": a.clone().requires_grad_()}, "requires a gradient"),
        ({"b": b.cpu()}, "one device"),
        ({"b": b.to_sparse()}, "sparse"),
        ({"alpha": 1j}, "real number"),
        ({"out": torch._neg_view(out)}, "negated"),
    ]:
        with pytest.raises(OperandError, match=complaint):
            run(**{"a": a, "b": b, "out": out, **arguments})
    assert not out.any()


def test_a_repeat_with_other_flags_or_alignment(torch, randn, error):
    a, b, out = randn(64, 64), randn(64, 64), randn(64, 64)
    shifted = randn(64 * 64 + 1)[1:].view(64, 64)
    for left in (a, a, torch._neg_view(a), shifted, a.T, a):
        assert error(gemm(left, b, out=out), left, b) < 4e-4
    for beta in (0, 1, 2.0, 0.0, 1):
        before = out.clone()
        assert error(gemm(a, b, out=out, beta=beta).double() - beta * before.double(), a, b) < 2e-3
    x = randn(64, 64, dtype=torch.complex64)
    for left in (x, x, x.conj(), x.mH):
        torch.testing.assert_close(gemm(left, x), left @ x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["lt", "gemm_ex"])
def test_a_repeat_with_a_bias(torch, randn, error, backend):
    a, b, out, biases = randn(64, 64), randn(64, 64), randn(64, 64), randn(400)
    for start in (0, 64, 128, 129, 256):
        bias = biases[start : start + 64]
        assert error(gemm(a, b, out=out, bias=bias, backend=backend).double() - bias, a, b) < 6e-4
    with pytest.raises(OperandError, match="overlaps bias"):
        gemm(a, b, out=out, bias=out[8], backend=backend)


def test_a_repeat_with_scales(torch, randn, error):
    a, b = (randn(64, 64).to(torch.float8_e4m3fn) for _ in range(2))
    for value in (0.5, 2.0, 0.25, 3.0):
        scale = torch.tensor(value, device="cuda")
        result = gemm(a, b.T, a_scale=scale, b_scale=scale + 1, out_dtype="float32")
        assert error(result / (value * (value + 1)), a, b.T) < 5e-4


def test_the_direct_call_runs_when_scratch_cannot_be_had(torch, randn, error):
    a, b, out = randn(4095, 4095), randn(4095, 4095), randn(4095, 4095)
    assert plan_for(a, b).scratch_bytes > 2**26
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        gemm(a, b, out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert error(out, a, b) < 4e-4


def test_scratch_stays_under_the_limit(torch, randn, error, cublas_alone):
    a, b, out = randn(4096, 50257), randn(50257, 768), randn(4096, 768)
    torch.cuda.reset_peak_memory_stats()
    gemm(a, b, out=out)
    assert 0 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**28
    assert error(out, a, b) < 4e-4


def test_frameworks_take_our_array_without_a_copy(torch):
    cupy = pytest.importorskip("cupy")
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    ours = DeviceArray.from_numpy(values).mT
    tensor, array = torch.from_dlpack(ours), cupy.asarray(ours)
    assert tensor.data_ptr() == array.data.ptr == ours.address
    del ours, array
    assert tensor.tolist() == values.T.tolist()
    with pytest.raises(MemoryError):
        DeviceArray(2**50, "fp32")


def test_large_host_arrays_go_to_the_gpu_and_small_ones_stay():
    small, large = np.ones((64, 64)), np.ones((4096, 4096))
    assert plan_for(small, small).backend == "numpy"
    assert plan_for(large, large).backend != "numpy"
    assert (gemm(large, large) == 4096).all()


def test_tuning(torch, randn, error):
    spec = GemmSpec(m=1001, n=1001, k=1000, dtype="fp16", trans_b=True)
    tuned, a, b = plan(spec, tune=True), randn(1001, 1000), randn(1001, 1000)
    assert error(tuned(a, b), a, b.T) < 4e-4
    (entry,) = json.loads(cache_path(tuned.environment).read_text())["entries"]
    assert entry["backend"] == tuned.backend == plan(spec).backend


def test_the_commands():
    env = doctor("env --json --require-gpus 1").json
    assert env["devices"][0]["cublas_path"]
    assert env["environment"]["driver"]
    assert not [each for each in env["findings"] if each["severity"] != "info"]
    sizes = "-m 512 -n 5025 -k 768 --dtype bf16 --trans-b T"
    runs = doctor(f"run {sizes} --json").json["reports"][0]["runs"]
    assert {"plan", "lt", "gemm_ex", "sgemm_ex_64"} <= {
        each["name"] for each in runs if each["verified"]
    }
    assert "kept" in doctor(f"tune {sizes}").stdout


@pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")  # Padding 37 rows does not pay.
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("n", [64, 4099])
def test_rows_that_change_from_call_to_call(torch, randn, error, library, n):
    wrap = pytest.importorskip("cupy").from_dlpack if library == "cupy" else lambda tensor: tensor
    a, b, room = randn(2000, 1032)[:, :1024], randn(n, 1024).T, randn(2001, n)
    for m in (1000, 1001, 1999, 2, 37, 1):
        out = room.fill_(7)[:m]
        gemm(wrap(a[:m]), wrap(b), out=wrap(out))
        assert error(out, a[:m], b) < 4e-4
        assert (room[m:] == 7).all()
        stacked = a[: m // 2 * 2].unflatten(0, (2, -1)) if m > 1 else a[:1]
        assert error(torch.from_dlpack(gemm(wrap(stacked), wrap(b))), stacked, b) < 4e-4


def test_an_overlap_is_seen_in_rows_that_no_earlier_call_had(randn):
    room, b = randn(200, 64), randn(64, 64)
    gemm(room[:10], b, out=room[100:110])
    gemm(room[:100], b, out=room[100:])
    for a, out in ((room[:101], room[99:]), (room[99:], room[:101])):
        with pytest.raises(OperandError, match="overlaps a"):
            gemm(a, b, out=out)
