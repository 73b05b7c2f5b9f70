"""Random calls of gemm, with poisoned outputs and guard bands, held to float64."""

from typing import NamedTuple

import numpy as np

from gemm_core import IncompatibleError, gemm
from gemm_core.spec.activations import ACTIVATIONS
from gemm_core.spec.dtypes import DTYPES, FP8, PRODUCTS, SCALED_RESULTS
from gemm_core.spec.regions import packed_strides
from tests.support.kinds import Numpy
from tests.support.oracle import assert_product, poison, random, with_non_finite

GUARD = 64


class Types(NamedTuple):
    dtype: str
    out_dtype: str
    compute: str | None = None
    scaled: bool = False
    b_dtype: str | None = None


_LEGACY = [Types(name, name) for name in ("float32", "float64", "complex64", "complex128")]
_LEGACY.append(Types("float16", "float16", "fp16"))
_MIXED = [Types(name, out) for name in ("float16", "bfloat16") for out in (name, "float32")]
_SGEMM_EX = [*_MIXED, Types("float32", "float32"), Types("int8", "float32")]
_FP8 = [
    Types(FP8[0], out, scaled=scaled) for out in ("bfloat16", "float32") for scaled in (False, True)
]
_ROUNDED = [Types("float32", "float32", compute) for compute in ("tf32", "fp32_split")]
_INT8 = [Types("int8", "int32"), Types("int8", "float32"), Types("int8", "bfloat16", scaled=True)]
_GEMM_EX = [*_LEGACY, *_MIXED, *_ROUNDED, *_INT8]
_ALL = [*_GEMM_EX, *_FP8, Types(FP8[1], "float16", scaled=True)]
SUPPORTED = {
    None: _ALL,
    "numpy": _ALL,
    "lt": [*_LEGACY[:2], _LEGACY[-1], *_MIXED, *_ROUNDED, *_FP8],
    **dict.fromkeys(("gemm_ex", "gemm_ex_64"), _GEMM_EX),
    **dict.fromkeys(("sgemm_ex", "sgemm_ex_64"), _SGEMM_EX),
    **dict.fromkeys(("legacy", "legacy_64"), _LEGACY),
    **dict.fromkeys(("tiny", "small", "decode", "thin"), (*_LEGACY[:4], *_MIXED)),
    "syrk": _LEGACY[:4],
    "hopper": [*_MIXED, _INT8[1], *(Types("int8", out, scaled=True) for out in SCALED_RESULTS)],
    "triangle": _MIXED,
    "invariant": (*_LEGACY[:4], *_MIXED),
}
# Each call of these compiles a kernel, or needs one array twice, so they have suites of their own.
SPECIALISTS = ("tiny", "small", "decode", "thin", "syrk", "hopper", "triangle", "invariant")
BACKENDS = [name for name in SUPPORTED if name not in (None, "numpy", *SPECIALISTS)]
EVERY_PRODUCT = [
    *(
        Types(dtype, out, compute, scaled, b_dtype)
        for dtype, results in PRODUCTS.items()
        for b_dtype in (FP8 if dtype in FP8 else (dtype,))
        for out, computes in results.items()
        for compute in computes
        for scaled in ((False,) if DTYPES[dtype].kind != "float" else (False, True))
    ),
    *(Types("int8", out, scaled=True) for out in SCALED_RESULTS),
]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


class Placed:
    """An array of some kind, laid out at random inside a poisoned buffer."""

    def __init__(self, rng, kind, values, plain=False):
        self.kind, self.flat = kind, None
        if not kind.has_views:
            self.array = kind.put(values.copy())
            return
        shape, axes = values.shape, list(range(values.ndim))
        style = (
            "packed"
            if plain
            else pick(rng, "packed", "packed", "turned", "turned", "padded", "any")
        )
        if style == "turned":
            axes[-2:] = axes[-2:][::-1]
        elif style == "any":
            rng.shuffle(axes)
        steps = [pick(rng, 1, 1, 2) if style == "any" else 1 for _ in axes]
        room = [shape[axis] * step for axis, step in zip(axes, steps, strict=True)]
        if room and style != "packed":
            room[-1] += pick(rng, 0, 0, 1, -room[-1] % 16)
        strides, offset = [0] * len(shape), GUARD + (0 if plain else pick(rng, 0, 0, 0, 1, 4))
        for axis, step, stride in zip(axes, steps, packed_strides(tuple(room)), strict=True):
            strides[axis] = step * stride if values.strides[axis] or not values.size else 0
            if style == "any" and kind.has_negative_strides and shape[axis] and rng.random() < 0.3:
                offset += (shape[axis] - 1) * strides[axis]
                strides[axis] *= -1
        self.layout = (offset, shape, tuple(strides))
        size = int(np.prod([max(each, 1) for each in room]))
        self.before = np.full(size + 3 * GUARD, poison(values.dtype.name), values.dtype)
        Numpy().view(self.before, *self.layout)[...] = values
        self.flat = kind.put(self.before)
        self.array = kind.view(self.flat, *self.layout)

    def read(self):
        """The array's values, once it is known that nothing around them has changed."""
        if self.flat is None:
            return self.kind.get(self.array)
        after = self.kind.get(self.flat).copy()
        values = Numpy().view(after, *self.layout).copy()
        Numpy().view(after, *self.layout)[...] = Numpy().view(self.before, *self.layout)
        assert after.tobytes() == self.before.tobytes(), "something outside out was written"
        return values


def check_random_call(rng, kind, types, backend=None, largest=(40, 40, 40), remedies=True):
    """`largest` bounds m, n and k."""

    def extent(most):
        return int(
            pick(rng, 1, *rng.integers(1, most + 1, 3), *16 * rng.integers(1, most // 16 + 1, 3))
        )

    def operand(shape, dtype, repeats=False):
        if len(shape) < 2 or not repeats:
            return random(rng, shape, dtype)
        axis = rng.integers(len(shape))
        return np.broadcast_to(random(rng, (*shape[:axis], 1, *shape[axis + 1 :]), dtype), shape)

    m, n, k = (0 if rng.random() < 0.02 else extent(most) for most in largest)
    batches = [((), ())] * 4 + [
        ((3,), (3,)),
        ((3,), ()),
        ((), (2,)),
        ((2, 3), (2, 3)),
        ((2, 1), (3,)),
    ]
    a_batch, b_batch = ((), ()) if "sgemm" in (backend or "") else pick(rng, *batches)
    b_dtype = types.b_dtype or types.dtype
    # Never both: the oracle takes the terms of a sum to be independent.
    repeated = rng.integers(30)
    a = operand((*a_batch, m, k), types.dtype, repeated == 0)
    b = operand((*b_batch, k, n), b_dtype, repeated == 1)
    if not types.scaled and rng.random() < 0.1:
        a, b = pick(rng, (operand((k,), types.dtype), b), (a, operand((k,), b_dtype)))
    shape = np.matmul(
        np.zeros((*a.shape[:-1], 0)), np.zeros((*b.shape[:-2], 0, *b.shape[1:][-1:]))
    ).shape
    out_kind, plain = DTYPES[types.out_dtype].kind, rng.random() < 0.3
    scalars = (
        (2, -3) if out_kind == "int" else (0.5, -1.25, 0.5 - 2j if out_kind == "complex" else 2)
    )

    shared = {"alpha": pick(rng, 1, 1, 1, 1, 1, 0, *scalars), "compute": types.compute}
    values = {}
    if rng.random() < 0.3 and min(a.ndim, b.ndim) > 1:
        values["bias"] = random(rng, n, types.out_dtype)
    if rng.random() < 0.2 and out_kind != "complex":
        shared["activation"] = "relu" if out_kind == "int" else pick(rng, *ACTIVATIONS)
    if is_gated := shared.get("activation") == "swiglu":
        if b.ndim == 1 or n % 2:
            shared["activation"], is_gated = "silu", False
        else:
            shape = (*shape[:-1], n // 2)
    if types.scaled:
        for name, vector in (("a_scale", (m, 1)), ("b_scale", (n,))):
            values[name] = rng.uniform(0.01, 0.1, pick(rng, (), vector)).astype(np.float32)
        if rng.random() < 0.2:
            del values[pick(rng, "a_scale", "b_scale")]
    style = pick(rng, "new", "new with c", "out", "out", "out in place", "out with c")
    style = style.split()[0] if is_gated else style
    if "with c" in style:
        values["c"] = random(rng, pick(rng, shape, shape[-1:]), types.out_dtype)
    if style not in ("new", "out") and (kind.writable or "c" in values):
        shared["beta"] = pick(rng, 1, 0, *scalars)
    old = np.full(shape, poison(types.out_dtype), DTYPES[types.out_dtype].numpy)
    if style == "out in place" and shared.get("beta"):
        old = random(rng, shape, types.out_dtype)
    if rng.random() < 0.2:
        name = pick(rng, "a", "a", "b", "b", *sorted(values.keys() & {"bias", "c"}))
        planted = with_non_finite(rng, {"a": a, "b": b, **values}[name])
        a, b = planted if name == "a" else a, planted if name == "b" else b
        values |= {name: planted} if name in values else {}
    out = Placed(rng, kind, old, plain) if style.startswith("out") and kind.writable else None

    placed = {
        name: Placed(rng, kind, each, plain) for name, each in {"a": a, "b": b, **values}.items()
    }
    arguments = {name: each.array for name, each in placed.items()}
    try:
        result = gemm(
            **arguments, **shared, **kind.options,
            out=out and out.array, out_dtype=types.out_dtype, backend=backend, remedies=remedies,
        )  # fmt: skip
        assert result is out.array if out else kind.is_result(result)
        actual = out.read() if out else kind.get(result)
        assert actual.dtype.name == types.out_dtype
        assert_product(actual, a, b, **{"c": old, **values}, **shared)
        for name, given in {"a": a, "b": b, **values}.items():
            assert placed[name].read().tobytes() == given.tobytes(), f"{name} was written"
    except IncompatibleError:
        assert not out or out.read().tobytes() == old.tobytes(), "a refused call wrote"
        raise
    except Exception as problem:
        layouts = {
            name: getattr(each, "layout", None) for name, each in {**placed, "out": out}.items()
        }
        problem.add_note(f"{types} {backend} {a.shape} @ {b.shape} {style} {shared} {layouts}")
        raise


def check_conformance(kind, backend, calls_per_type, largest=40, seed=0):
    rng = np.random.default_rng(seed)
    usable = [each for each in SUPPORTED[backend] if {each.dtype, each.out_dtype} <= kind.dtypes]
    assert usable
    with kind.side_stream():
        for types in usable:
            for _ in range(calls_per_type):
                check_random_call(rng, kind, types, backend, (largest,) * 3)
