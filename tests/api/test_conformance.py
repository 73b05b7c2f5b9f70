"""One suite, over every backend and every kind of array."""

import pytest

from gemm_core import configure, registry
from tests.support.calls import BACKENDS, SUPPORTED, check_conformance
from tests.support.kinds import GPU_KINDS, HOST_KINDS, PLAIN_GPU_KINDS

GPU_BACKENDS = [None, *BACKENDS]
pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")


def test_the_suite_knows_every_backend():
    assert {backend.name for backend in registry.backends()} == {*SUPPORTED, "grouped", "int4"} - {
        None
    }


@pytest.mark.parametrize("kind", HOST_KINDS)
def test_on_the_cpu(kind):
    check_conformance(HOST_KINDS[kind](), "numpy", 30)


@pytest.mark.parametrize("kind", PLAIN_GPU_KINDS)
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_on_the_standin(standin, backend, kind):
    check_conformance(PLAIN_GPU_KINDS[kind](), backend, 10)


@pytest.mark.parametrize(
    ("gpu", "cublas", "lacking"),
    [
        (
            "K80",
            "9.0.0",
            ("*_64", "cublasLt*", "cublasSetWorkspace_v2", "cublasGemmStridedBatchedEx"),
        ),
        (
            "P100",
            "9.0.0",
            ("*_64", "cublasLt*", "cublasSetWorkspace_v2", "cublasGemmStridedBatchedEx"),
        ),
        ("P100", "9.2.0", ("*_64", "cublasLt*", "cublasSetWorkspace_v2")),
        ("V100", "10.2.2", ("*_64", "cublasSetWorkspace_v2")),
        ("T4", "11.11.3", ("*_64",)),
        ("A100", "12.1.3", ()),
    ],
)
def test_on_older_machines(standin, gpu, cublas, lacking):
    standin.install(gpu, cublas, lacking)
    check_conformance(PLAIN_GPU_KINDS["interface"](), None, 12)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_on_the_gpu(backend, kind):
    """PyTorch's and CuPy's arrays are made, multiplied and read on a stream of their own."""
    check_conformance(GPU_KINDS[kind](), backend, 10, seed=list(GPU_KINDS).index(kind))


@pytest.mark.gpu
@pytest.mark.parametrize("scratch_limit", [2**16, 2**28])
def test_larger_sizes_on_the_gpu(scratch_limit):
    configure(scratch_limit=scratch_limit)
    check_conformance(GPU_KINDS["torch"](), None, 12, largest=400, seed=scratch_limit)
