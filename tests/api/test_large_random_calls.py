"""Random calls at sizes where the cost model acts and cuBLAS changes kernels, checked on the GPU.

The values are -1, 0 and 1, so every sum is exact, and one lost term shows.
"""

from collections import Counter
from math import prod

import numpy as np
import pytest

from gemm_core import IncompatibleError, gemm
from tests.support.calls import BACKENDS, EVERY_PRODUCT, SUPPORTED, Types, pick
from tests.support.oracle import ROUNDING

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")]
# The largest m, n, k and batch, as powers of two.
SIZES = [(12, 12, 12, 0)] * 2 + [(8, 8, 18, 0), (3, 3, 23, 0), (23, 3, 4, 0), (3, 23, 4, 0)]
SIZES += [(7, 7, 9, 7), (3, 3, 4, 17)]
MOST_ELEMENTS = 2**26
# cuBLAS refuses more of int8 than of any other type.
TYPES = EVERY_PRODUCT + [Types("int8", "int32")] * 15


def matrices(torch, rng, shape, dtype, may_turn=True):
    *batch, rows, columns = shape
    turned = may_turn and rng.random() < 0.5
    lines, width = (columns, rows) if turned else (rows, columns)
    ld = width + pick(rng, 0, 0, 0, 1, 2, -width % 4, -width % 16)
    skip = pick(rng, 0, 0, 0, 0, 1, 4, 8)
    flat = torch.randint(-1, 2, (skip + prod(batch) * lines * ld,), device="cuda", dtype=torch.int8)
    stored = flat.float().to(getattr(torch, dtype))[skip:].view(*batch, lines, ld)[..., :width]
    return stored.mT if turned else stored


def check_large_call(torch, rng, types, batch, m, n, k, **options):
    a = matrices(torch, rng, (*batch, m, k), types.dtype)
    b = matrices(torch, rng, (*pick(rng, batch, batch, ()), k, n), types.b_dtype or types.dtype)
    out = matrices(torch, rng, (*batch, m, n), types.out_dtype, may_turn=False)
    wide = torch.complex128 if out.is_complex() else torch.float64
    pieces = zip(a.split(2**16, -1), b.split(2**16, -2), strict=True)
    expected = sum(left.to(wide) @ right.to(wide) for left, right in pieces)
    # The result is rounded, perhaps before an addend too. fp8 tensor cores keep about 13 bits.
    rounding = 2 * ROUNDING[types.out_dtype] if out.itemsize == 2 else 0
    allowed = rounding * (expected.abs() + 3) + 2**-8 * (expected.abs() + k**0.5) * ("float8" in types.dtype)  # fmt: skip
    if types.scaled:
        options["a_scale"] = torch.full(pick(rng, (1,), (m, 1)), 0.5, device="cuda")
        options["b_scale"] = torch.full(pick(rng, (1,), (n,)), 2.0, device="cuda")
    if rng.random() < 0.25:
        options["beta"], expected = 2, expected + 2 * out.to(wide)
    if rng.random() < 0.25:
        options["bias"] = matrices(torch, rng, (1, n), types.out_dtype)[0]
        expected = expected + options["bias"].to(wide)
    gemm(a, b, out=out, compute=types.compute, **options)
    layouts = [(each.shape, each.stride(), each.data_ptr() % 16) for each in (a, b, out)]
    wrong = int((~((out.to(wide) - expected).abs() <= allowed)).sum())
    assert not wrong, f"{types} {layouts} {list(options)} {options['backend']}"


@pytest.mark.parametrize("seed", range(10))
def test_large_random_calls(request, torch, seed):
    """Nearly each call of our own backends compiles a kernel, so they get two of the seeds."""
    if seed > 1:
        request.getfixturevalue("cublas_alone")
    rng, seen = np.random.default_rng(seed), Counter()
    torch.manual_seed(seed)
    while seen["ran"] < 1000:
        backend = pick(rng, *BACKENDS) if rng.random() < 0.3 else None
        types, remedies = pick(rng, *(SUPPORTED[backend] if backend else TYPES)), rng.random() < 0.7
        *sizes, count = (int(2 ** rng.uniform(0.3 * most, most)) for most in pick(rng, *SIZES))
        granule = pick(rng, 1, 1, 4, 8, 16)
        m, n, k = (size + -size % granule for size in sizes)
        if types.compute == "fp16" or count * max(m * k, k * n, m * n) > MOST_ELEMENTS:
            continue  # Sums in float16 are not exact.
        try:
            batch = (count,) * (count > 1)
            check_large_call(torch, rng, types, batch, m, n, k, backend=backend, remedies=remedies)
            seen["ran"] += 1
        except IncompatibleError:
            if remedies and backend is None:
                raise
            seen["refused"] += 1
    print(dict(seen))
