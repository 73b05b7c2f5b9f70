"""Compiles our kernels with NVRTC, the first time that each is needed, and launches them."""

import importlib
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from gemm_core.backends.cuda.driver import api, call, fail, identify, outside_capture
from gemm_core.errors import DeviceError

THREADS = 256
_lock = threading.Lock()
# (blocks, the kernel's argument as 64-bit words, stream)
Launch = Callable[[int, Sequence[int], int], None]


def _nvrtc(routine: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(importlib.import_module("cuda.bindings.nvrtc"), routine)(
            *arguments
        )
    except (ImportError, RuntimeError, OSError) as problem:
        raise DeviceError(
            "this call needs a kernel of ours, but NVRTC, which compiles them, does not load: "
            f"install the cu12 or cu13 extra ({problem})"
        ) from problem
    if status and routine != "nvrtcCompileProgram":
        raise DeviceError(f"{routine} failed with {status.name}")
    return status if routine == "nvrtcCompileProgram" else results[0] if results else None


def _text(getter: str, program: Any) -> bytes:
    content: bytes = b" " * _nvrtc(f"{getter}Size", program)
    _nvrtc(getter, program, content)
    return content


def compile_kernel(
    source: str, instance: str, architecture: int, overlapped: bool
) -> tuple[bytes, bytes]:
    """The code and the symbol of `instance`, such as "convert<float, double, 2>", from a file."""
    folder = files("gemm_core.backends.cuda") / "kernels"
    text = (folder / "common.cuh").read_bytes() + (folder / f"{source}.cu").read_bytes()
    known = _nvrtc("nvrtcGetSupportedArchs")
    # For a GPU newer than NVRTC, the driver finishes the job from PTX.
    nearest = max((each for each in known if each <= architecture), default=architecture)
    native = nearest == architecture
    options = [
        b"--std=c++17",
        f"--gpu-architecture={'sm' if native else 'compute'}_{nearest}".encode(),
    ]
    options += [b"-DOVERLAPPED_LAUNCH"] * overlapped
    program = _nvrtc("nvrtcCreateProgram", text, f"{source}.cu".encode(), 0, [], [])
    try:
        _nvrtc("nvrtcAddNameExpression", program, instance.encode())
        if _nvrtc("nvrtcCompileProgram", program, len(options), options):
            log = _text("nvrtcGetProgramLog", program).decode(errors="replace").strip("\0\n")
            raise DeviceError(f"NVRTC cannot compile {instance} for sm_{architecture}: {log}")
        symbol = bytes(_nvrtc("nvrtcGetLoweredName", program, instance.encode()))
        return _text("nvrtcGetCUBIN" if native else "nvrtcGetPTX", program), symbol
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


@lru_cache(maxsize=1024)
def _overlapped_config(blocks: int, stream: int) -> Any:
    """For a programmatic dependent launch."""
    attribute, config = api().CUlaunchAttribute(), api().CUlaunchConfig()
    attribute.id = api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.hStream, config.attrs, config.numAttrs = stream, [attribute], 1
    return config


@cache
def kernel(index: int, source: str, instance: str) -> Launch:
    """GPU `index` must be current. Every kernel takes one struct of 64-bit fields."""
    major, minor = identify(index)[1]
    # Graphs can hold such launches from CUDA 12.3.
    overlapped = major >= 9 and call("cuDriverGetVersion") >= 12030
    with _lock, outside_capture():
        code, symbol = compile_kernel(source, instance, 10 * major + minor, overlapped)
        function = call("cuModuleGetFunction", call("cuModuleLoadData", code), symbol)
    driver = api()

    def launch(blocks: int, words: Sequence[int], stream: int) -> None:
        # The driver wants an array of pointers to arguments. Ours is the first word, and points
        # at the second.
        packed = array("q", (0, *words))
        pointers = packed.buffer_info()[0]
        packed[0] = pointers + 8
        if overlapped:
            config = _overlapped_config(blocks, stream)
            (status,) = driver.cuLaunchKernelEx(config, function, pointers, 0)
        else:
            grid = (blocks, 1, 1, THREADS, 1, 1)
            (status,) = driver.cuLaunchKernel(function, *grid, 0, stream, pointers, 0)
        if status:
            raise fail(f"cuLaunchKernel({instance})", status)

    return launch
