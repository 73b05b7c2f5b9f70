import os
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from gemm_core import config, registry
from gemm_core.caches import clear_caches
from gemm_core.planner import report
from gemm_core.tuning import cache as tuning_cache
from tests.support.standin import StandIn

# JAX would otherwise take three quarters of the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@cache
def _why_no_gpu():
    env = registry.gpus().environment(None)
    return env.gpu_problem or env.cublas_problem


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(f"needs a GPU: {_why_no_gpu()}")


@pytest.fixture(autouse=True)
def _fresh_process_state(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMM_CORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(registry._registry, "backends", registry.backends())
    monkeypatch.setattr(registry._registry, "rules", registry.rules())
    monkeypatch.setattr(report, "warned_codes", set())
    monkeypatch.setattr(tuning_cache, "_unsaved", {})
    for name, value in vars(config.Settings()).items():
        monkeypatch.setattr(config.settings, name, value)
    clear_caches()


@pytest.fixture
def cublas_alone(_fresh_process_state, monkeypatch):
    """For tests of cuBLAS and its remedies, on shapes that a kernel of ours would take."""
    kept = tuple(each for each in registry.backends() if not each.is_specialist)
    monkeypatch.setattr(registry._registry, "backends", kept)


@pytest.fixture
def standin(monkeypatch, tmp_path_factory):
    """A machine with one pretend GPU, whose cuBLAS is the C stand-in. `install` changes it."""
    machine = StandIn(monkeypatch, tmp_path_factory.getbasetemp())
    machine.install()
    yield machine
    machine.uninstall()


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
