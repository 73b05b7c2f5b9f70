"""grouped_gemm and Int4Matrix under autograd and torch.compile, and as a model's experts."""

from functools import partial
from itertools import pairwise

import pytest

from gemm_core import Int4Matrix, OperandError, gemm, grouped_gemm

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemm_core.torch import register_experts  # noqa: E402
from gemm_core.torch.activations import FUNCTIONS  # noqa: E402

close = torch.testing.assert_close


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def leaves(device, dtype, *shapes):
    return [torch.randn(each, dtype=dtype, device=device, requires_grad=True) for each in shapes]


@pytest.mark.parametrize(("dtype", "turned", "bias"), [(torch.float64, False, (3, 4)), (torch.complex128, True, (4,))])  # fmt: skip
def test_gradients_of_two_orders(device, dtype, turned, bias):
    ends = torch.tensor([2, 2, 5], device=device)

    def product(x, w, bias):
        activation = None if turned else "swiglu"
        return grouped_gemm(x, w.mT if turned else w, ends, bias=bias, activation=activation)

    inputs = leaves(device, dtype, (6, 3), (3, 4, 3) if turned else (3, 3, 4), bias)
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


def by_loop(x, w, ends, bias):
    parts = [x[first:end] @ w[g] + bias[g] for g, (first, end) in enumerate(pairwise([0, *ends.tolist()]))]  # fmt: skip
    return FUNCTIONS["swiglu"](torch.cat(parts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compiled_and_under_autocast(device, dtype):
    x, w, bias = inputs = leaves(device, torch.float32, (300, 64), (4, 32, 64), (4, 32))
    ends = torch.tensor([90, 90, 101, 300], device=device, dtype=torch.int32)
    eager = partial(grouped_gemm, activation="swiglu")
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    expected = by_loop(x.double(), w.double().mT, ends, bias.double())
    for product in (eager, compiled):
        with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
            result = product(x, w.mT, ends, bias=bias)
            with torch.no_grad():
                fused = product(x, w.mT, ends, bias=bias)
        assert result.dtype is fused.dtype is dtype
        ours, theirs = (torch.autograd.grad(each.sum(), inputs, retain_graph=True) for each in (result, expected))  # fmt: skip
        for found, wanted in zip(
            (result, fused, *ours), (expected, expected, *theirs), strict=True
        ):
            assert (found - wanted).norm() < 4 * torch.finfo(dtype).eps * wanted.norm()


def test_a_graph_traced_without_gradients_has_those_of_its_activation(device):
    x, w, bias = inputs = leaves(device, torch.float64, (6, 3), (3, 3, 4), (3, 4))
    ends = torch.tensor([2, 2, 6], device=device)
    with torch.no_grad():
        traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x, w, bias: grouped_gemm(x, w, ends, bias=bias, activation="swiglu"))(*inputs)  # fmt: skip
    close(*(torch.autograd.grad(each.sum(), inputs) for each in (traced(*inputs), by_loop(x, w, ends, bias))))  # fmt: skip


def test_transforms(device):
    xs, w, bias = leaves(device, torch.float64, (2, 6, 3), (3, 3, 4), (3, 4))
    ends, matrix = torch.tensor([2, 2, 6], device=device), Int4Matrix.quantize(w[0])

    def each_gradient(product):
        return torch.vmap(torch.func.grad(lambda x, w: product(x, w).square().sum(), (0, 1)), (0, None))(xs, w)  # fmt: skip

    ours = partial(grouped_gemm, ends=ends, bias=bias, activation="swiglu")
    close(each_gradient(ours), each_gradient(lambda x, w: FUNCTIONS["swiglu"](torch.cat((x[:2] @ w[0] + bias[0], x[2:] @ w[2] + bias[2])))))  # fmt: skip
    values = matrix.dequantize()
    close(each_gradient(lambda x, _: gemm(x, matrix)), each_gradient(lambda x, _: x @ values))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="it counts no custom operator")
def test_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        grouped_gemm(*leaves("cpu", torch.float32, (6, 3), (2, 3, 4)), [2, 6]).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 6 * 3 * 4


def test_an_int4_matrix_keeps_nothing_of_a_mode(device):
    x = torch.ones(2, 32, device=device)
    matrix = Int4Matrix.quantize(x.T)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        gemm(x, matrix)
    assert not matrix._views
    close(gemm(x, matrix), x @ matrix.dequantize())


def test_a_host_tensor_and_a_matrix_on_a_gpu_are_refused(standin, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OperandError, match="one device"):
        gemm(torch.ones(2, 32), Int4Matrix.quantize(torch.ones(32, 8)).to("cuda"))


def test_a_vector_has_block_scales_under_vmap(device):
    x, w = (torch.randn(rows, 256, device=device).to(torch.float8_e4m3fn) for rows in (3, 16))
    of_x, of_w = torch.rand(3, 2, device=device), torch.rand(2, 1, device=device)

    def product(x, of_x):
        return gemm(x, w.T, a_scale=of_x, b_scale=of_w)

    close(torch.vmap(product)(x, of_x), torch.stack(list(map(product, x, of_x))))


def test_refusals_where_autograd_follows():
    (x, w), ends = leaves("cpu", torch.float32, (6, 3), (2, 3, 4)), torch.tensor([2, 6])
    matrix = Int4Matrix.quantize(w[0])
    for call, message in (
        (lambda: grouped_gemm(x, w.to("meta"), ends), "one device"),
        (lambda: grouped_gemm(x, w[0, 0, 0], ends, activation="swiglu"), r"\(groups, k, n\)"),
        (lambda: grouped_gemm(x, w, ends, activation=torch.relu), "take names"),
        (lambda: gemm(x, matrix, trans_b="x"), "no trans_b"),
        (lambda: gemm(x, matrix, b_scale=2), "own scales"),
    ):
        with pytest.raises(OperandError, match=message):
            call()


def test_an_int4_matrix_passes_gradients_autocast_and_compile(device):
    (x, bias), matrix = leaves(device, torch.float32, (5, 64), 24), Int4Matrix.quantize(torch.randn(64, 24, device=device))  # fmt: skip
    expected = x @ matrix.dequantize() + bias
    for product in (gemm, torch.compile(lambda *a, **k: gemm(*a, **k), backend="aot_eager")):
        result = product(x, matrix, bias=bias)
        close(result, expected)
        close(*(torch.autograd.grad(each.sum(), (x, bias), retain_graph=True) for each in (result, expected)))  # fmt: skip
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            narrow = product(x, matrix, bias=bias)
        assert (
            narrow.dtype is torch.bfloat16 and (narrow - expected).norm() < 2**-7 * expected.norm()
        )


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_a_model_gives_the_logits_and_gradients_of_its_own_experts(device, family):
    transformers = pytest.importorskip("transformers", "5")
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=24, num_hidden_layers=2, head_dim=8, num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=2)  # fmt: skip
    experts = dict(num_experts=6, moe_intermediate_size=20) if family == "Qwen3Moe" else dict(num_local_experts=6)  # fmt: skip
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes, **experts)).to(device)  # fmt: skip
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.3)
    words, results = torch.randint(50, (2, 9), device=device), []
    for name in ("eager", register_experts()):
        model.set_experts_implementation(name)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            answer = model(words, labels=words)
        assert any("grouped_gemm" in each.key for each in profile.key_averages()) == (
            name != "eager"
        )
        with torch.no_grad():
            inferred = model(words).logits
        results.append((answer.logits, inferred, *torch.autograd.grad(answer.loss, list(model.parameters()))))  # fmt: skip
    close(*results)
