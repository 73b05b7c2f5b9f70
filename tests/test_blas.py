"""What reference BLAS's own testers (see reference_blas/) do not cover."""

import numpy as np
import pytest

from gemm_core import DeviceArray, OperandError
from gemm_core.blas import dgemm, zgemm
from tests.support.oracle import assert_product, random

RNG = np.random.default_rng(0)


def fortran(rows, columns, dtype="float64"):
    return np.asfortranarray(random(RNG, (rows, columns), dtype))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_views_of_one_matrix(standin, device):
    x = fortran(9, 9)
    before = x.copy()
    dgemm(
        "No transpose", "n", 5, 6, 3, -1, x[4:, :], 9, x[:, 3:], 9, 1, x[4:, 3:], 9, device=device
    )
    assert_product(x[4:, 3:], before[4:, :3], before[:3, 3:], alpha=-1, beta=1, c=before[4:, 3:])
    assert (x[:4] == before[:4]).all()


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_device_buffers(request, real):
    if not real:
        request.getfixturevalue("standin")
    a, b, c = (fortran(*shape, "complex128") for shape in ((5, 3), (4, 2), (3, 2)))
    buffers = [DeviceArray.from_numpy(each.ravel("F")) for each in (a, b, c)]
    zgemm("C", "N", 3, 2, 4, 1j, buffers[0], 5, buffers[1], 4, 2, buffers[2], 3)
    assert_product(buffers[2].to_numpy().reshape(2, 3).T, a[:4].conj().T, b, alpha=1j, beta=2, c=c)


def test_what_is_not_referenced():
    c = np.full(4, np.nan)
    dgemm("N", "N", 2, 2, 2, 0, None, 2, None, 2, 0, c, 2)
    assert not c.any()
    dgemm("N", "N", 2, 0, 2, 1, None, 2, None, 2, 0, None, 2)


A = fortran(4, 4)


@pytest.mark.parametrize(
    ("changes", "parameter", "complaint"),
    [
        ({"transa": 1}, 1, "N, T or C"),
        ({"n": 2.0}, 4, "whole number"),
        ({"alpha": 1j}, 6, "real"),
        ({"a": np.ones(15)}, 7, "15 elements, and its sizes need 16"),
        ({"a": np.ones((4, 4))}, 7, "Fortran"),
        ({"a": np.ones(32)[::2]}, 7, "Fortran"),
        ({"a": fortran(6, 4)[2:]}, 7, "6 apart"),
        ({"a": fortran(6, 4)[3:], "lda": 6}, 7, "3 x 4"),
        ({"b": A.astype("f4")}, 9, "float32"),
        ({"b": [1.0] * 16}, 9, "list"),
        ({"ldb": 3, "ldc": 3}, 10, "4 or more"),
        ({"c": A}, 12, "overlaps a"),
        ({"c": np.frombuffer(bytes(128))}, 12, "read-only"),
    ],
)
def test_bad_arguments(changes, parameter, complaint):
    arguments = {
        "transa": "N", "transb": "N", "m": 4, "n": 4, "k": 4, "alpha": 1, "a": A, "lda": 4,
        "b": fortran(4, 4), "ldb": 4, "beta": 0, "c": fortran(4, 4), "ldc": 4,
    } | changes  # fmt: skip
    before = arguments["c"].copy()
    with pytest.raises(OperandError, match=complaint) as caught:
        dgemm(**arguments)
    assert caught.value.parameter == parameter
    assert (arguments["c"] == before).all()
