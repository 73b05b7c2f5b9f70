"""Runs one spec on one backend and configuration, between NaNs, and holds it to float64."""

import numpy as np

from gemm_core import DeviceArray
from gemm_core.dispatch.planning import request_for
from gemm_core.planner.decision import Choice, decide
from gemm_core.planner.options import Options
from gemm_core.plans import Plan
from gemm_core.spec.dtypes import DTYPES
from gemm_core.spec.operands import MATRICES, SCALES, stored_regions
from gemm_core.spec.regions import byte_range
from tests.support.calls import GUARD, pick
from tests.support.kinds import Numpy
from tests.support.oracle import assert_product, poison, random, with_non_finite


def check_spec(rng, spec, backend, config, symmetric=False):
    """An input may end its allocation, so that a sanitizer sees any read past it. Returns out."""
    regions, flats, values, addresses, on_gpu = stored_regions(spec), {}, {}, {}, {}
    for name, region in regions.items():
        dtype = DTYPES[region.dtype]
        start = GUARD + (name in MATRICES) * -(-(spec.alignment % 16) // dtype.size)
        length = start + byte_range(region)[1] // dtype.size + (GUARD if name == "out" else pick(rng, 0, GUARD))  # fmt: skip
        flats[name] = np.full(length, poison(region.dtype), dtype.numpy)
        values[name] = Numpy().view(flats[name], start, region.shape, region.strides)
        if name in SCALES:
            values[name][...] = rng.uniform(0.001, 0.01, region.shape)
        elif name != "out" or spec.accumulate:
            drawn = random(rng, region.shape, region.dtype)
            values[name][...] = with_non_finite(rng, drawn) if rng.random() < 0.1 else drawn
        on_gpu[name] = DeviceArray.from_numpy(flats[name])
        addresses[name] = on_gpu[name].address + start * dtype.size
    if symmetric:
        values["b"], addresses["b"] = values["a"], addresses["a"]

    request = request_for(spec, None, Options(backend))._replace(symmetry="symmetric" if symmetric else None)  # fmt: skip
    decision = decide(request, Choice(backend, config, "direct"))
    assert (decision.backend, decision.remedies) == (backend, ())
    scalars = {"alpha": pick(rng, 1, 0.5 - 2j if "complex" in spec.dtype else -1.25), "beta": pick(rng, 1, 2) * spec.accumulate}  # fmt: skip
    Plan(decision)(**addresses, **scalars)

    def multiplied(name, op):
        matrix = values[name] if op == "N" else values[name].swapaxes(-1, -2)
        return matrix.conj() if op == "C" else matrix

    old, before = values["out"].copy(), flats["out"].copy()
    flats["out"][...] = on_gpu["out"].to_numpy()
    a, b, out, c = multiplied("a", spec.trans_a), multiplied("b", spec.trans_b), values["out"].copy(), old  # fmt: skip
    scales = [values.get(name, np.ones(1)) for name in SCALES]
    if spec.layout == "col":  # The oracle's bias and swiglu run along the rows.
        a, b, out, c = (each.swapaxes(-1, -2) for each in (b, a, out, c))
        scales.reverse()
    vectors = {"bias": values.get("bias"), "a_scale": scales[0][:, None], "b_scale": scales[1]} if spec.scaling else {"bias": values.get("bias")}  # fmt: skip
    assert_product(out, a, b, c=c, activation=spec.activation, **vectors, **scalars)
    values["out"][...] = old
    assert flats["out"].tobytes() == before.tobytes(), "something outside out was written"
    return out
