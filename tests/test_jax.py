"""gemm under JAX's transforms: by JAX's own product on the CPU, and by ours on a GPU."""

import ctypes
from functools import partial
from itertools import product

import numpy as np
import pytest

from gemm_core import DeviceArray, IncompatibleError, OperandError, gemm, plan_for
from gemm_core.arrays.dlpack import _capsule_pointer
from gemm_core.dispatch.signature import MatmulParams
from gemm_core.planner.options import Options
from gemm_core.runtime import native
from gemm_core.runtime.executable import address_of
from gemm_core.spec.dtypes import default_out_dtype
from gemm_core.spec.regions import Region
from tests.support.calls import SUPPORTED, pick
from tests.support.oracle import assert_product, random
from tests.support.processes import in_new_process

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]), jax.enable_x64(True):
        yield request.param


def test_every_type_under_jit(platform):
    rng = np.random.default_rng(0)
    for types, (left, right) in product(SUPPORTED[None], [((5, 17), (17, 3)), ((2, 1, 8, 16), (3, 16, 8))]):  # fmt: skip
        a, b = random(rng, left, types.dtype), random(rng, right, types.dtype)
        names = pick(rng, (), ("bias",), ("c",), ("bias", "c"))
        vectors = {name: random(rng, right[-1], types.out_dtype) for name in names}
        vectors |= (
            {"a_scale": rng.uniform(0.01, 0.1, (left[-2], 1)).astype("f4")} if types.scaled else {}
        )
        settings = {
            "alpha": pick(rng, 1, -2, 0),
            "beta": 3 * ("c" in names),
            "compute": types.compute,
        }
        settings["activation"] = None if "complex" in types.dtype else pick(rng, None, "relu")
        call = jax.jit(partial(gemm, out_dtype=types.out_dtype, **settings))
        result = call(a, b, **vectors)
        assert result.dtype == types.out_dtype
        assert_product(result, a, b, **vectors, **settings)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("left", "right", "ops"),
    [((5, 4), (4, 3), "NN"), ((5, 4), (3, 4), "NT"), ((4, 5), (4, 3), "CN"), ((4, 5), (3, 4), "TC"), ((2, 4, 5), (4, 3), "TN"),
     ((5, 4), (2, 3, 4), "NT"), ((2, 1, 5, 4), (3, 4, 3), "NN"), ((4,), (4, 3), "NN"), ((2, 5, 4), (4,), "NN"), ((0, 4), (4, 3), "NN")],
)  # fmt: skip
def test_transforms_agree_with_jaxs_own_product(platform, left, right, ops, dtype):
    rng = np.random.default_rng(0)
    a, b = (jnp.asarray(random(rng, shape, dtype)) for shape in (left, right))

    def ours(x, y):
        return gemm(x, y, trans_a=ops[0], trans_b=ops[1], alpha=2)

    def theirs(x, y):
        x, y = (each if op == "N" else (each.conj() if op == "C" else each).mT for each, op in zip((x, y), ops, strict=True))  # fmt: skip
        return 2 * x @ y

    def transforms(function):
        gradient = jax.grad(lambda x, y: jnp.sin(function(x, y)).real.sum(), (0, 1))
        several = jnp.stack([a, 2 * a], -1), jnp.stack([b, -b])
        return (
            gradient(a, b),
            jax.jvp(function, (a, b), (a * a, b + 1)),
            jax.jvp(gradient, (a, b), (a, b * b)),
            jax.vmap(gradient, (-1, 0))(*several),
            jax.vmap(function, (-1, None))(several[0], b),
            jax.vmap(function, (None, 0))(a, several[1]),
        )

    results = [jax.tree.leaves(jax.jit(partial(transforms, each))()) for each in (ours, theirs)]
    for result, expected in zip(*results, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_through_an_epilogue_without_jit(platform, dtype):
    rng = np.random.default_rng(0)
    inputs = [jnp.asarray(random(rng, shape, dtype)) for shape in ((9, 7), (5, 7), (5,))]
    ours = jax.grad(lambda x, w, z: gemm(x, w, trans_b=True, bias=z, activation="gelu_tanh").sum(), (0, 1, 2))  # fmt: skip
    theirs = jax.grad(lambda x, w, z: jax.nn.gelu(x @ w.T + z).sum(), (0, 1, 2))
    for result, expected in zip(ours(*inputs), theirs(*(each.astype("f8") for each in inputs)), strict=True):  # fmt: skip
        assert result.dtype == dtype
        assert np.linalg.norm(result.astype("f8") - expected) < 2**-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("activation", ["gelu", "silu", "swiglu"])
@pytest.mark.parametrize("left", [(2, 5, 4), (4,), (0, 4)])
def test_activations_and_their_gradients(activation, left):
    rng = np.random.default_rng(0)
    a, b, bias = (random(rng, shape, "float32") for shape in ((3, *left), (4, 6), 6))
    finish = {
        "gelu": partial(jax.nn.gelu, approximate=False),
        "silu": jax.nn.silu,
        "swiglu": lambda x: jax.nn.silu(x[..., :3]) * x[..., 3:],
    }[activation]

    def ours(x, y, z):
        return jax.vmap(partial(gemm, b=y, bias=z, activation=activation))(x)

    def gradients(function):
        return jax.jit(jax.grad(lambda *each: jnp.sin(function(*each)).sum(), (0, 1, 2)))(
            a, b, bias
        )

    with jax.default_device(jax.devices("cpu")[0]):
        assert_product(jax.jit(ours)(a, b, bias), a, b, bias=bias, activation=activation)
        for pair in zip(gradients(ours), gradients(lambda x, y, z: finish(x @ y + z)), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)


def test_jaxs_own_product_never_stands_in_for_a_batch_invariant_one():
    multiply = partial(gemm, batch_invariant=True, device="cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jnp.ones((2, 4, 4), "f4")
        for call in (multiply, jax.jit(multiply), jax.vmap(multiply), jax.grad(lambda *each: multiply(*each).sum())):  # fmt: skip
            with pytest.raises(IncompatibleError, match="cannot promise"):
                call(x, x)
        assert (jax.jit(multiply)(x.astype("i1"), x.astype("i1")) == 4).all()


@pytest.mark.gpu
@pytest.mark.skipif(native.extension is None, reason=str(native.problem))
def test_batch_invariance_under_jit():
    rng = np.random.default_rng(0)
    a, w = (jnp.asarray(random(rng, shape, "bfloat16")) for shape in ((600, 2048), (64, 2048)))
    multiply = partial(gemm, b=w, trans_b=True, out_dtype="float32", batch_invariant=True)
    whole = np.asarray(multiply(a))
    for call in (jax.jit(multiply), jax.jit(jax.vmap(multiply))):
        assert np.asarray(call(a[7:12])).tobytes() == whole[7:12].tobytes()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x: gemm(x, x[:3]), "must match"), (lambda x: gemm(x, x, out=x), "no out"),
        (lambda x: gemm(x, x, alpha=x[0, 0]), "alpha is traced"), (lambda x: gemm(x, x, backend="none"), "use one of"),
        (lambda x: gemm(x, x.astype("f2")), "cast them"), (lambda x: plan_for(x, x), "needs real data"),
    ],
)  # fmt: skip
def test_bad_arguments_are_refused_as_it_is_traced(call, complaint):
    with pytest.raises(OperandError, match=complaint):
        jax.jit(call)(jnp.ones((4, 4), "f4"))


@pytest.mark.gpu
def test_a_jitted_gradient_of_odd_sizes_runs_on_our_executables():
    a, b, weights = jax.random.normal(jax.random.key(0), (3, 4095, 4095), "bfloat16")
    gradient = jax.jit(jax.grad(lambda x, y: (gemm(x, y) * weights).sum(), (0, 1)))
    assert gradient.lower(a, b).as_text().count("@gemm_core") == 2 * bool(native.extension)
    wide = [each.astype("f4") for each in (a, b, weights)]
    with jax.default_matmul_precision("highest"):
        expected = wide[2] @ wide[1].T, wide[0].T @ wide[2]
    for result, right in zip(gradient(a, b), expected, strict=True):
        assert jnp.linalg.norm(result - right) < 2**-8 * jnp.linalg.norm(right)


@pytest.mark.skipif(native.extension is None, reason=str(native.problem))
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_the_handler_on_the_standin(standin, monkeypatch, dtype):
    """XLA has no stream to give on a CPU, so the test plays its part. The structs are c_api.h's."""
    from gemm_core import jax as ours

    handlers, keep = [], []
    monkeypatch.setattr(ours, "_offered", {})
    monkeypatch.setattr(ours, "_new_handle", lambda index: standin.gpu.new_handle())
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name, capsule, platform: handlers.append(capsule))  # fmt: skip
    a, b = map(np.copy, random(np.random.default_rng(0), (2, 9, 9), dtype))
    out = np.zeros((9, 9), default_out_dtype(dtype, False))
    regions = tuple(Region(name, 0, dtype, (9, 9), (9, 1)) for name in "ab")
    key, nbytes = ours._offer(regions, MatmulParams(out_dtype=out.dtype.name), Options())

    def at(*words):
        keep.append(np.array(words, np.int64))
        return keep[-1].ctypes.data

    def get_stream(arguments):
        arguments[3] = 77

    callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
    create_error, get_stream = callback(lambda arguments: arguments[2]), callback(get_stream)
    api = at(*[0] * 6, address_of(create_error), 0, 0, 0, address_of(get_stream))
    scratch = DeviceArray(nbytes, "int8")
    inputs, results = (at(*(at(0, 0, 0, each) for each in pair)) for pair in ((a.ctypes.data, b.ctypes.data), (out.ctypes.data, scratch.address)))  # fmt: skip
    handler = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int64)(_capsule_pointer(handlers[0], None))

    def run(key):
        return handler(at(0, 0, api, 0, 3, 0, 0, 2, 0, inputs, 0, 0, 2, 0, results, 0, 0, 1, 0, 0, at(at(0, at(key)))))  # fmt: skip

    assert run(key) is None and standin.last_gemm["stream"] == 77
    assert_product(out, a, b)
    assert b"another process" in run(key + 1024)


def gradients_over_a_mesh():
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, rows = jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.sharding.PartitionSpec("x")
    x = np.arange(16, dtype="f4").reshape(4, 4)

    def gradients(product):
        parts = jax.shard_map(product, mesh=mesh, in_specs=(rows, type(rows)()), out_specs=rows)
        return jax.jit(jax.grad(lambda a, b: parts(a, b).sum(), (0, 1)))(x, x)

    np.testing.assert_array_equal(gradients(gemm), gradients(jnp.matmul))


def test_a_replicated_weights_gradient_is_summed_over_the_mesh():
    in_new_process(gradients_over_a_mesh, JAX_PLATFORMS="cpu")


def test_jaxs_debugging_modes(platform):
    ones, gradient = jnp.ones((4, 4)), jax.grad(lambda x, y: gemm(x, y).sum())
    with jax.disable_jit():
        assert (gradient(ones, ones) == 4).all()
    infinite, zeros = ones * jnp.inf, ones * 0
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        gradient(infinite, zeros)
