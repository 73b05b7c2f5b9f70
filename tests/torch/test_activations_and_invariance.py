"""swiglu and batch invariance under autograd, torch.compile, torch.vmap and torch.export."""

import io
from functools import partial

import pytest

from gemm_core import IncompatibleError, OperandError, configure, gemm
from gemm_core.spec.activations import ACTIVATIONS

torch = pytest.importorskip("torch")
from gemm_core.torch import linear  # noqa: E402
from gemm_core.torch.activations import FUNCTIONS  # noqa: E402
from gemm_core.torch.custom_op import Settings  # noqa: E402
from gemm_core.torch.layers import AcceleratedLinear  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
close, OPERATOR = torch.testing.assert_close, torch.ops.gemm_core.gemm.default


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [torch.randn(each, dtype=dtype).to(device).requires_grad_() for each in shapes]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Tensors on the CPU travel to the stand-in."""
    if request.param == "cpu":
        request.getfixturevalue("standin")
    return request.param


def swiglu(x, w, bias):
    return gemm(x, w, trans_b=True, bias=bias, activation="SwiGLU")


def reference(x, w, bias):
    sums, half = x @ w.mT + bias, w.shape[-2] // 2
    return sums[..., :half] * sums[..., :half].sigmoid() * sums[..., half:]


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3, 4), (6, 4)), ((4,), (2, 6, 4)), ((3, 0), (6, 0)), ((0, 4), (6, 4)), ((3, 4), (0, 4))],
)
def test_swiglu_and_its_gradients(left, right):
    inputs = leaves(left, right, right[-2:-1])
    result, expected = swiglu(*inputs), reference(*inputs)
    close(result, expected)
    close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (result, expected)))
    with torch.no_grad():
        close(swiglu(*inputs), expected)


@pytest.mark.parametrize("gradients", [False, True])
def test_swiglu_compiled_and_mapped(gradients):
    compiled = torch.compile(swiglu, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.set_grad_enabled(gradients):
        for m, n in ((3, 6), (5, 10)):
            x, w, bias = leaves((2, m, 4), (2, n, 4), (2, n))
            close(compiled(x, w[0], bias[0]), reference(x, w[0], bias[0]))
        close(torch.vmap(swiglu, (0, 0, None))(x, w, bias[0]), reference(x, w, bias[0]))
        close(torch.vmap(swiglu)(x, w, bias), reference(x, w, bias[:, None]))


def test_what_swiglu_refuses():
    x, odd = leaves((4, 4), (4, 3))
    for arguments in ({"b": odd}, {"b": x[0]}, {"b": x, "c": x[:, :2]}):
        with pytest.raises(OperandError, match="two halves"):
            gemm(x, **arguments, activation="swiglu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_of_a_fused_activation(activation):
    a, b, bias, c = leaves((2, 3, 4), (4, 6), (6,), (3, 6))
    c, beta = (None, 0) if activation == "swiglu" else (c, -2)

    def fused(a, b, c, bias):
        return OPERATOR(a, b, c, bias, None, None, 0.5, beta, a.dtype, activation, *Settings())

    close(fused(a, b, c, bias), FUNCTIONS[activation](gemm(a, b, c=c, bias=bias, alpha=0.5, beta=beta)))  # fmt: skip
    assert torch.autograd.gradcheck(fused, (a, b, c, bias), fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, (a, b, c, bias), fast_mode=True)


def test_training_has_the_bits_of_inference(device):
    x, w, bias = leaves((12, 40), (48, 40), (48,), dtype=torch.bfloat16, device=device)
    compiled = torch.compile(swiglu, fullgraph=True, backend="aot_eager")
    compiled(x, w, bias)  # This graph is for the old setting.
    configure(batch_invariant=True)
    with torch.no_grad():
        whole = swiglu(x, w, bias)
    for function in (swiglu, compiled, torch.vmap(swiglu, (0, None, None))):
        assert torch.equal(function(x, w, bias), whole)
    assert torch.equal(swiglu(x[3], w, bias), whole[3])

    wide = [each.detach().double().requires_grad_() for each in (x, w, bias)]
    expected = torch.autograd.grad(reference(*wide).sum(), wide)
    for function in (swiglu, compiled):
        gradients = torch.autograd.grad(function(x, w, bias).sum(), (x, w, bias))
        for ours, right in zip(gradients, expected, strict=True):
            assert (ours - right).norm() < 2**-7 * right.norm()
    per_row = torch.func.vmap(torch.func.grad(lambda row: swiglu(row, w, bias).sum()))(x[3:6])
    assert torch.equal(per_row, torch.autograd.grad(swiglu(x, w, bias).sum(), x)[0][3:6])


def test_linear_follows_configure(device):
    layer = torch.nn.Linear(40, 48, device=device, dtype=torch.bfloat16)
    layer.__class__, layer.fewest_rows = AcceleratedLinear, 8
    (x,) = leaves((12, 40), dtype=torch.bfloat16, device=device)
    configure(batch_invariant=True)
    whole = gemm(x, layer.weight, trans_b=True, bias=layer.bias)
    assert torch.equal(linear(x[3:5], layer.weight, layer.bias), whole[3:5])
    if device == "cuda":  # It leaves the CPU to PyTorch.
        assert "GemmCore" in layer(x[3:5]).grad_fn.name()


def test_the_cpu_is_refused():
    (x,) = leaves((4, 4))
    multiply = partial(gemm, x, x, device="cpu")
    compiled = torch.compile(lambda: gemm(x, x, device="cpu"), fullgraph=True, backend="aot_eager")
    for call in (multiply, compiled) * 2:
        close(call(), x @ x)
    with pytest.raises(IncompatibleError, match="batch invariance"):
        multiply(batch_invariant=True)
    configure(batch_invariant=True)
    close(multiply(batch_invariant=False), x @ x)
    for call in (multiply, compiled):
        with pytest.raises(IncompatibleError, match="batch invariance"):
            call()


@pytest.mark.filterwarnings("ignore")
def test_graphs_from_before_the_operator_had_batch_invariant():
    class Old(torch.nn.Module):
        def forward(self, a, b):
            settings = None, None, None, None, True, False, "", False
            return OPERATOR(a, b, None, None, None, None, 1, 0, a.dtype, None, *settings)

    inputs = tuple(leaves((3, 4), (4, 2)))
    expected = torch.matmul(*inputs)
    gradients = torch.autograd.grad(expected.sum(), inputs)
    exported, traced = io.BytesIO(), io.BytesIO()
    torch.export.save(torch.export.export(Old(), inputs), exported)
    torch.jit.save(torch.jit.trace(Old(), inputs), traced)
    for module in (
        torch.export.load(io.BytesIO(exported.getvalue())).module(),
        torch.jit.load(io.BytesIO(traced.getvalue())),
        torch.compile(Old(), fullgraph=True, backend="aot_eager"),
    ):
        close(result := module(*inputs), expected)
        close(torch.autograd.grad(result.sum(), inputs), gradients)
