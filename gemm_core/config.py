"""Process-wide settings."""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemm_core.caches import clear_caches
from gemm_core.errors import OperandError

SMALLEST_SCRATCH_LIMIT = 64 * 2**10
SMALLEST_DEVICE_BUDGET = 2**20
Progress = bool | Callable[[int, int], object]


@dataclass
class Settings:
    scratch_limit: int = 256 * 2**20
    device_budget: int | None = None
    cache_dir: Path | None = None
    progress: Progress = False
    batch_invariant: bool = False


settings = Settings()


def _bytes(name: str, value: Any, least: int) -> int:
    if not (hasattr(value, "__index__") and value >= least):
        raise OperandError(f"{name} is {value!r}: give a whole number of bytes, at least {least}")
    return operator.index(value)


def configure(
    *,
    scratch_limit: int | None = None,
    device_budget: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    batch_invariant: bool | None = None,
) -> None:
    """Change settings for the calls from now on. Those left out stay as they are.

    `scratch_limit` bounds the temporary memory of one call, in bytes (default 256 MiB).
    `device_budget` bounds the GPU memory of one call on host arrays; 0, the default, means most
    of what is free. `cache_dir` is the folder of the tuning cache. `progress` is for calls on host
    arrays that take several tiles: True shows a bar, and a function is given (done, total).
    `batch_invariant` is the default of that option, in every call that does not give it.
    """
    changes: dict[str, Any] = {}
    if scratch_limit is not None:
        changes["scratch_limit"] = _bytes("scratch_limit", scratch_limit, SMALLEST_SCRATCH_LIMIT)
    if device_budget is not None:
        budget = device_budget and _bytes("device_budget", device_budget, SMALLEST_DEVICE_BUDGET)
        changes["device_budget"] = budget or None
    if cache_dir is not None:
        if not isinstance(cache_dir, str | os.PathLike):
            raise OperandError(f"cache_dir is {cache_dir!r}: give the path of a folder")
        changes["cache_dir"] = Path(cache_dir).expanduser().absolute()
    if progress is not None:
        if not (isinstance(progress, bool) or callable(progress)):
            raise OperandError(
                f"progress is {progress!r}: give a bool, or a function of two counts"
            )
        changes["progress"] = progress
    if batch_invariant is not None:
        if not isinstance(batch_invariant, bool):
            raise OperandError(f"batch_invariant is {batch_invariant!r}: give True or False")
        changes["batch_invariant"] = batch_invariant
    vars(settings).update(changes)
    clear_caches()


def cache_dir() -> Path:
    if settings.cache_dir:
        return settings.cache_dir
    if chosen := os.environ.get("GEMM_CORE_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return (Path(base) if base else Path.home() / ".cache") / "gemm-core"
