"""Process-wide settings."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path

from gemm_core.caches import clear_caches
from gemm_core.errors import OperandError

SMALLEST_SCRATCH_LIMIT = 64 * 2**10


@dataclass
class Settings:
    scratch_limit: int = 256 * 2**20
    cache_dir: Path | None = None


settings = Settings()


def configure(
    *, scratch_limit: int | None = None, cache_dir: str | os.PathLike[str] | None = None
) -> None:
    """Change settings for the plans made from now on.

    `scratch_limit` bounds the temporary memory of one call, in bytes (default 256 MiB).
    `cache_dir` is the folder of the tuning cache.
    """
    if scratch_limit is not None and not (
        hasattr(scratch_limit, "__index__") and scratch_limit >= SMALLEST_SCRATCH_LIMIT
    ):
        raise OperandError(
            f"scratch_limit is {scratch_limit!r}: "
            f"give a whole number of bytes, at least {SMALLEST_SCRATCH_LIMIT}"
        )
    if cache_dir is not None and not isinstance(cache_dir, str | os.PathLike):
        raise OperandError(f"cache_dir is {cache_dir!r}: give the path of a folder")
    if scratch_limit is not None:
        settings.scratch_limit = operator.index(scratch_limit)
    if cache_dir is not None:
        settings.cache_dir = Path(cache_dir).expanduser().absolute()
    clear_caches()


def cache_dir() -> Path:
    if settings.cache_dir:
        return settings.cache_dir
    if chosen := os.environ.get("GEMM_CORE_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return (Path(base) if base else Path.home() / ".cache") / "gemm-core"
