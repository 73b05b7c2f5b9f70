"""Every kernel compiles, with no GPU and no warning; and the cache of compiled code."""

import os
import re
from unittest import mock

import pytest

from gemm_core import DeviceError, Environment, GemmSpec, configure, registry
from gemm_core.backends.cuda.nvrtc import KERNELS_FOLDER, Kernel, Nvrtc, code_for, find_nvrtc
from gemm_core.config import cache_dir

INSTANCES = {
    "copy": ["copy_lines<u8, 2>", "copy_lines<u64, 1>", "transpose<u16>", "convert<float8_e4m3fn, bfloat16, 3, u32>", "convert<complex128, complex128, 5, u64>"],
    "epilogue": ["epilogue<float32, float16, 2>", "epilogue<int32, int32, 1>", "epilogue<int32, bfloat16, 1>", "epilogue<complex64, complex64, 1>", "epilogue<float64, float64, 2>"],
    "mirror": ["mirror<float32, 0>", "mirror<complex128, 1>"],
    "unpack": ["unpack_int4<bfloat16, 32>", "unpack_int4<float64, 128>", "scale_blocks<float8_e5m2, 128>", "permute<float16>"],
    "split": ["max_exponent<1>", "max_exponent<32>", "balance", "split"],
}  # fmt: skip
KERNELS = [Kernel(KERNELS_FOLDER / f"{file}.cu", each) for file in INSTANCES for each in INSTANCES[file]]  # fmt: skip
BALANCE = KERNELS[-2]
# Those of product.cu: each core, a split, and lines that must be shifted.
SPECS = {
    "tiny": GemmSpec(m=3, n=3, k=3, batch=10**6, dtype="c128", trans_a="C", bias=True),
    "small": GemmSpec(m=27, n=27, k=27, batch=10**5, dtype="bf16", activation="gelu_tanh"),
    "thin": GemmSpec(m=3, n=3, k=10**7 + 1, dtype="fp16", trans_b=True, accumulate=True),
    "decode": GemmSpec(m=8, n=50257, k=768, dtype="bf16", trans_b=True),
    "grouped": GemmSpec(m=999, n=100, k=75, batch=8, grouped="m", dtype="bf16", bias=True),
    "int4": GemmSpec(m=16, n=4096, k=4096, dtype="bf16", trans_b=True, int4_group=64),
}

# Those of matmul.cu: each kind of operand, tile and scheduler.
HOPPER_SPECS = [
    ("hopper", GemmSpec(m=4095, n=4095, k=4095, dtype="fp16", accumulate=True), "shared_256x128_1x2"),
    ("hopper", GemmSpec(m=4096, n=50257, k=768, dtype="bf16", trans_b=True, activation="gelu"), "interleaved_128x192_2x1"),
    ("hopper", GemmSpec(m=4096, n=4096, k=4096, dtype="int8", trans_b=True, scaling="vector", activation="swiglu", bias=True), "turns_128x192"),
    ("hopper", GemmSpec(m=4096, n=1536, k=2048, batch=128, grouped="m", dtype="bf16", trans_b=True, activation="swiglu", bias=True), "shared_128x256_2x1"),
    ("hopper", GemmSpec(m=16, n=4096, k=7168, dtype="fp8", trans_b=True, scaling="block"), "turns_64x128"),
    ("triangle", GemmSpec(m=4096, n=4096, k=4096, dtype="bf16", out_dtype="fp32", trans_a=True), "turns_128x128"),
]  # fmt: skip


def kernels_for(gpu):
    env = Environment.describe(gpu=gpu)
    on_hopper = [registry.backend_named(name).tiled(spec, env, config).kernel() for name, spec, config in HOPPER_SPECS if gpu == "H100"]  # fmt: skip
    return on_hopper + KERNELS + [kernel for name, spec in SPECS.items() if (name, gpu) != ("int4", "T4") for kernel in registry.backend_named(name).tiled(spec, env).kernels()]  # fmt: skip


@pytest.fixture
def nvrtc():
    return find_nvrtc(None, 90) or pytest.skip("needs NVRTC")


def test_no_kernel_is_left_out():
    pattern = r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)"
    files = KERNELS_FOLDER.parents[1].rglob("*.cu")
    defined = {(file, name) for file in files for name in re.findall(pattern, file.read_text())}
    assert defined == {
        (each.source, each.instance.partition("<")[0]) for each in kernels_for("H100")
    }


@pytest.mark.parametrize(("gpu", "architecture", "defines"), [("T4", 75, []), ("A10", 86, []), ("H100", 90, ["OVERLAPPED_LAUNCH"])])  # fmt: skip
def test_all_compile(nvrtc, caplog, gpu, architecture, defines):
    for kernel in kernels_for(gpu):
        assert code_for(kernel, nvrtc, architecture, defines).image.startswith(b"\x7fELF")
    assert not caplog.text


def test_targets(nvrtc, tmp_path):
    (source := tmp_path / "hopper.cu").write_text('__global__ void f() { asm("wgmma.fence.sync.aligned;"); }')  # fmt: skip
    assert code_for(Kernel(source, "f", specific=True), nvrtc, 90, []).image
    with pytest.raises(DeviceError, match="cannot compile f for sm_90:"):
        code_for(Kernel(source, "f"), nvrtc, 90, [])
    assert b".entry" in code_for(BALANCE, nvrtc, 990, []).image


def test_an_nvrtc_that_the_driver_cannot_follow_is_passed_over(nvrtc):
    older = find_nvrtc((nvrtc.version[0] - 1, 0), 90)
    assert older is None or older.version < nvrtc.version


@pytest.fixture
def compilations(nvrtc):
    with mock.patch.object(Nvrtc, "compile", wraps=nvrtc.compile) as compile_:
        yield lambda *arguments: (code_for(arguments[0], nvrtc, *arguments[1:]), compile_.call_count)[1]  # fmt: skip


def test_the_key_has_the_sources_the_options_and_the_architecture(compilations, tmp_path):
    (source := tmp_path / "f.cu").write_text(
        '#include "n.cuh"\n__global__ void f(int* x) { *x = N; }'
    )
    (tmp_path / "n.cuh").write_text("#define N 1")
    kernel = Kernel(source, "f")
    assert [compilations(kernel, *each) for each in ((90, []), (90, []), (80, []), (90, ["X"]))] == [1, 1, 2, 3]  # fmt: skip
    (tmp_path / "n.cuh").write_text("#define N 2")
    assert compilations(kernel, 90, []) == 4


@pytest.mark.parametrize("fault", ["cut short", "writable by all", "another's"])
def test_a_file_that_cannot_be_trusted_is_replaced(compilations, monkeypatch, fault):
    compilations(BALANCE, 90, [])
    (file,) = (cache_dir() / "kernels").iterdir()
    with monkeypatch.context() as patch:
        if fault == "cut short":
            file.write_bytes(file.read_bytes()[:-9])
        elif fault == "writable by all":
            file.chmod(0o666)
        else:
            patch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
        assert compilations(BALANCE, 90, []) == 2
    assert compilations(BALANCE, 90, []) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path):
    (tmp_path / "file").touch()
    configure(cache_dir=tmp_path / "file")
    assert [compilations(BALANCE, 90, []) for _ in range(2)] == [1, 2]
