"""Where copies of cuBLAS may be, in the order in which they should be tried."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OVERRIDE = "GEMM_CORE_CUBLAS"
_NAME = re.compile(r"libcublas(?:-[0-9a-f]+)?\.so\.([0-9]+)[0-9.]*|cublas64_(9|1[0-9])[0-9]?\.dll")
_WHEEL_FOLDERS = ("nvidia/cu*/lib", "nvidia/cu*/bin", "nvidia/cu*/bin/x86_64", "torch/lib")
_TOOLKIT_FOLDERS = (
    "lib64",
    "lib",
    "targets/*/lib",
    "bin",
    "bin/x64",
    "Library/bin",
    "Library/bin/x64",
)
_SONAMES = ("13", "12", "11", "10", "10.0", "9.2", "9.1", "9.0")
_DLL_NUMBERS = ("13", "12", "11", "10", "100", "92", "91", "90")


class Candidate(NamedTuple):
    path: str  # or a bare name, for the system's loader to find
    major: int | None
    origin: str


def major_of(path: str) -> int | None:
    match = _NAME.fullmatch(Path(path).name)
    return int(match[1] or match[2]) if match else None


def sibling_of(path: str) -> Path | None:
    """The libcublasLt that lies beside a libcublas, if there is one."""
    sibling = Path(path).parent / Path(path).name.replace("cublas", "cublasLt", 1)
    return sibling if sibling.is_absolute() and sibling != Path(path) and sibling.exists() else None


def _loader_names() -> list[str]:
    if sys.platform == "win32":
        return [f"cublas64_{number}.dll" for number in _DLL_NUMBERS]
    return [f"libcublas.so.{suffix}" for suffix in _SONAMES]


def mapped_files() -> list[tuple[range, str]]:
    """The files mapped into this process, with their addresses (Linux only)."""
    found = []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            addresses, *_, path = line.split(maxsplit=5)
            if path.startswith("/"):
                found.append((range(*(int(each, 16) for each in addresses.split("-"))), path))
    return found


def already_loaded() -> list[Candidate]:
    if sys.platform == "win32":
        paths = [name for name in _loader_names() if ctypes.windll.kernel32.GetModuleHandleW(name)]
    else:
        paths = list(dict.fromkeys(path for _, path in mapped_files() if major_of(path)))
    return [Candidate(path, major_of(path), "already loaded") for path in paths]


def _inside(root: str | None, patterns: tuple[str, ...], origin: str) -> list[Candidate]:
    """Newest first."""
    found: list[Path] = []
    with suppress(OSError):
        for pattern in patterns if root else ():
            found += Path(root or "").glob(f"{pattern}/*cublas*" if pattern else "*cublas*")
    named = [Candidate(str(path), major_of(str(path)), origin) for path in sorted(found)]
    return sorted((each for each in named if each.major), key=lambda each: -(each.major or 0))


def installed(
    python_path: Sequence[str] | None = None, variables: Mapping[str, str] = os.environ
) -> Iterator[Candidate]:
    """Wheels come first, because they are what a framework in this environment will load.

    `python_path` is another Python's sys.path, to search in the place of ours.
    """
    for folder in sys.path if python_path is None else python_path:
        yield from _inside(folder, _WHEEL_FOLDERS, "wheel")
    yield from _inside(variables.get("CONDA_PREFIX"), _TOOLKIT_FOLDERS, "conda")
    search_path = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    for folder in variables.get(search_path, "").split(os.pathsep):
        yield from _inside(folder, ("",), search_path)
    for name in ("CUDA_PATH", "CUDA_HOME"):
        yield from _inside(variables.get(name), _TOOLKIT_FOLDERS, name)
    for name in _loader_names():
        yield Candidate(name, major_of(name), "system loader")
    program_files = Path(variables.get("PROGRAMFILES", "C:/Program Files"))
    roots = [*Path("/usr/local").glob("cuda*"), *Path("/opt").glob("cuda*")]
    for root in roots + list(program_files.glob("NVIDIA GPU Computing Toolkit/CUDA/v*")):
        yield from _inside(str(root), _TOOLKIT_FOLDERS, "toolkit")
