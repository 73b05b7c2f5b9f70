import pytest


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    yield module
    module.cuda.synchronize()
    module.cuda.empty_cache()


@pytest.fixture
def randn(torch):
    return lambda *shape, dtype=torch.float16: torch.randn(*shape, device="cuda", dtype=dtype)


@pytest.fixture
def error():
    """Relative to the float64 product, in the Frobenius norm."""

    def measure(result, a, b):
        expected = a.double() @ b.double()
        return float((result.double() - expected).norm() / expected.norm())

    return measure
