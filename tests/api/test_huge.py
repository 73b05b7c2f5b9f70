"""Sizes past int32. The values are small integers, so the right results are exact."""

import pytest

from gemm_core import Environment, IncompatibleError, gemm, plan_for

pytestmark = pytest.mark.gpu
PIECE = 2**27


@pytest.fixture(params=["as planned", "cuBLAS alone"])
def both_ways(request):
    if request.param == "cuBLAS alone":
        request.getfixturevalue("cublas_alone")


@pytest.fixture
def integers(torch):
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of GPU memory")

    def make(*shape, dtype=torch.float16):
        array = torch.empty(shape, device="cuda", dtype=dtype)
        for piece in array.view(-1).split(PIECE):
            piece.random_(-3, 4)
        return array

    return make


@pytest.mark.parametrize(
    ("m", "backend", "how"),
    [
        (2**32 + 8, None, "thin"),
        (2**31 + 8, "gemm_ex_64", "gemm_ex_64"),
        (2**32 + 8, "gemm_ex_64", "gemm_ex_64"),
        (2**31 + 8, "gemm_ex", "tile"),
    ],
)
def test_more_rows_than_int32(torch, integers, m, backend, how):
    a, b = integers(m, 2), integers(2, 2)
    out = torch.full((m, 2), torch.nan, device="cuda", dtype=a.dtype)
    planned = plan_for(a, b, out=out, backend=backend)
    assert how in (planned.backend, *planned.remedies)
    gemm(a, b, out=out, backend=backend)
    for rows, result in zip(a.split(PIECE), out.split(PIECE), strict=True):
        assert torch.equal(result, rows[:, :1] * b[0] + rows[:, 1:] * b[1])


def test_a_batch_past_int32(torch, integers, both_ways):
    a, b = integers(2**31 + 8, 1, 1), integers(2**31 + 8, 1, 1)
    assert torch.equal(gemm(a, b), a * b)


def test_sums_longer_than_int32(torch, integers, both_ways):
    k = 2**31 + 8
    a, b = integers(2, k), integers(k, 2)
    pieces = zip(a.split(PIECE, 1), b.split(PIECE), strict=True)
    expected = sum((x.T[:, :, None] * y[:, None]).sum(0, dtype=torch.float64) for x, y in pieces)
    assert torch.equal(gemm(a, b, out_dtype="float32").double(), expected)
    assert torch.equal(gemm(a, b, alpha=2**-6), (expected / 64).half())


@pytest.mark.parametrize("distant", ["a", "b", "out"])
def test_k51_leading_dimensions(torch, integers, both_ways, distant):
    shapes = {"a": (8, 64), "b": (8, 64), "out": (8, 8)}
    arrays = {name: integers(*shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    spread = torch.empty_strided(
        shapes[distant], (2**30 + 64, 1), device="cuda", dtype=torch.bfloat16
    )
    arrays[distant] = spread.copy_(arrays[distant])
    gemm(**arrays, trans_b=True)
    assert torch.equal(arrays["out"], (arrays["a"].double() @ arrays["b"].double().T).bfloat16())
    if Environment.current().cublas == "13.1.0":
        with pytest.raises(IncompatibleError, match="K51"):
            gemm(**arrays, trans_b=True, remedies=False)


def test_k51_wide_result(torch, integers, both_ways):
    a, b = integers(8, 8, dtype=torch.bfloat16), integers(8, 2**30 + 64, dtype=torch.bfloat16)
    result = gemm(a, b)
    for columns, part in zip(b.split(2**24, 1), result.split(2**24, 1), strict=True):
        assert torch.equal(part.float(), a.float() @ columns.float())


@pytest.mark.parametrize(
    ("backend", "a_shape", "b_shape"),
    [
        ("tiny", (2**28, 3, 3), (2**28, 3, 3)),
        ("small", (2**21, 35, 33), (2**21, 35, 33)),
        ("decode", (8, 4096), (2**19 + 9, 4096)),
    ],
)
def test_our_kernels_past_int32(torch, integers, backend, a_shape, b_shape):
    a, b = integers(*a_shape), integers(*b_shape)
    assert plan_for(a, b.mT).backend == backend and b.numel() > 2**31
    result, ends = gemm(a, b.mT), (slice(999), slice(-999, None))
    for end in ends:
        left, part = (a[end], result[end]) if a.ndim == 3 else (a, result[:, end])
        assert torch.equal(part, (left.double() @ b[end].double().mT).half())


def test_a_symmetric_result_past_int32(torch, integers):
    x = integers(46400, 8, dtype=torch.float32)
    result = gemm(x, x.T, backend="syrk")
    for rows, part in zip(x.split(4096), result.split(4096), strict=True):
        assert torch.equal(part, rows @ x.T)
