import pytest

from gemm_core import gemm, plan_for

pytestmark = pytest.mark.gpu


def test_float16_sums_in_float32(randn, error):
    a, b = randn(128, 65536), randn(65536, 128)
    hgemm = error(gemm(a, b, compute="fp16", backend="legacy"), a, b)
    for backend in ("lt", "gemm_ex", "sgemm_ex"):
        assert error(gemm(a, b, backend=backend), a, b) <= hgemm / 4


@pytest.mark.parametrize("backend", ["lt", "gemm_ex"])
@pytest.mark.parametrize("remedies", [True, False])
def test_partial_sums_are_not_kept_in_float16(torch, backend, remedies):
    """Each half of k adds up to far more than float16 holds, and the two cancel."""
    a = torch.full((67, 16384), 8.0, device="cuda", dtype=torch.float16)
    b = torch.full((16384, 67), 8.0, device="cuda", dtype=torch.float16)
    b[8192:] *= -1
    assert not gemm(a, b, backend=backend, remedies=remedies, ignore=["misaligned"]).any()


def test_cublas_rounds_before_it_adds(torch, randn):
    """On Hopper, beta = 1 adds c to a product that is already 16 bits wide."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("seen on Hopper")
    a, b = (torch.randint(-30, 31, (256, 256), device="cuda").bfloat16() for _ in range(2))
    c, product = 1000 * randn(256, 256, dtype=torch.bfloat16), a.double() @ b.double()
    once, twice = (product + c).bfloat16(), (product.bfloat16().double() + c).bfloat16()
    result = gemm(a, b, c=c, backend="gemm_ex")
    assert not torch.equal(once, twice)
    assert torch.equal(result, twice)


@pytest.mark.parametrize(("m", "k"), [(8, 25608), (16, 23056), (16, 21512)])
def test_long_sums_that_k50_would_cut_short(torch, m, k):
    a, b = torch.ones(m, k, device="cuda").bfloat16(), torch.zeros(k, 8, device="cuda").bfloat16()
    b[-64:] = 1
    assert (gemm(a, b) == 64).all()
    assert (gemm(a, b.flip(0)) == 64).all()


def test_split_is_as_accurate_as_float32(torch, randn, error):
    a, b = randn(2048, 8192, dtype=torch.float32), randn(8192, 2048, dtype=torch.float32)
    assert plan_for(a, b, compute="fp32_split").remedies == ("split",)
    assert error(gemm(a, b, compute="fp32_split"), a, b) <= error(a @ b, a, b)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("scaled", ["rows and columns", "k"])
def test_split_holds_over_thirty_orders_of_magnitude(torch, randn, scaled, turned):
    def magnitudes(count):
        return 10 ** (30 * torch.rand(count, device="cuda") - 15)

    a, b = randn(301, 2500, dtype=torch.float32).relu(), randn(2500, 203, dtype=torch.float32)
    if scaled == "k":
        along = magnitudes(2500)
        a, b = a * along, b / along[:, None]
    else:
        a, b = a * magnitudes(301)[:, None], b * magnitudes(203)
    if turned:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    wrong = (gemm(a, b, compute="fp32_split").double() - a.double() @ b.double()).abs()
    assert (wrong / (a.double().abs() @ b.double().abs())).max() < 2**-21


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_split_keeps_what_is_not_finite(torch, randn, value):
    a, b = randn(64, 96, dtype=torch.float32), randn(96, 80, dtype=torch.float32)
    a[3, 5] = b[7, 9] = value
    assert torch.equal(gemm(a, b, compute="fp32_split").isfinite(), (a @ b).isfinite())
