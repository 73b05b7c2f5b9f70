"""The tuning cache: one JSON file for each GPU and cuBLAS version. It never breaks a call."""

import json
import logging
import re
from pathlib import Path
from typing import Any, get_args

from gemm_core.caches import Cache, clear_caches
from gemm_core.environment import Environment
from gemm_core.planner import Choice, Request
from gemm_core.remedies.recipe import Effort
from gemm_core.settings import cache_dir
from gemm_core.spec import GemmSpec

SCHEMA = 1
_LOCK_SECONDS = 10
_log = logging.getLogger("gemm_core")

# A spec, the backend that the caller named, and whether remedies were on.
_Key = tuple[GemmSpec, str | None, bool]
_loaded: Cache[tuple[str | None, str | None], dict[_Key, Choice]] = Cache(64)
# Winners that could not be written still serve this process.
_unsaved: dict[tuple[str | None, str | None], dict[_Key, Choice]] = {}


def cache_path(env: Environment) -> Path:
    gpu = re.sub("[^a-z0-9]+", "-", (env.gpu or "").lower()).strip("-")
    return cache_dir() / f"tuning-v{SCHEMA}-{gpu}-cublas-{env.cublas}.json"


def _key(request: Request) -> _Key:
    return request.spec, request.options.backend, request.options.remedies


def _parse(entry: Any) -> tuple[_Key, Choice] | None:
    try:
        choice = Choice(entry["backend"], entry["variant"], entry["effort"])
        key = GemmSpec.model_validate(entry["spec"]), entry["named"], entry["remedies"]
        hash(key)
    except (KeyError, TypeError, ValueError):
        return None
    sound = isinstance(choice.backend, str) and type(choice.variant) is int and choice.variant >= 0
    return (key, choice) if sound and choice.effort in get_args(Effort) else None


def _entries(env: Environment) -> list[Any]:
    """The file's entries; none if it is missing, damaged, or for another GPU or version."""
    try:
        content = json.loads(cache_path(env).read_bytes())
        if (content["schema"], content["gpu"], content["cublas"]) == (SCHEMA, env.gpu, env.cublas):
            return list(content["entries"])
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as problem:
        _log.warning("the tuning cache is ignored: %r", problem)
    return []


def tuned_choice(request: Request) -> Choice | None:
    env = request.env
    if env.device is None:
        return None
    machine = env.gpu, env.cublas
    choices = _loaded.get(machine)
    if choices is None:
        choices = dict(filter(None, map(_parse, _entries(env)))) | _unsaved.get(machine, {})
        _loaded.keep(machine, choices)
    return choices.get(_key(request)) if choices else None


def remember(request: Request, choice: Choice, seconds: float) -> bool:
    """Add a winner to the file, beside those of other writers. False if it cannot be written."""
    from filelock import FileLock  # Slow to import, and seldom needed.

    env, key = request.env, _key(request)
    entry = {
        "spec": request.spec.model_dump(mode="json"),
        "named": key[1],
        "remedies": key[2],
        **choice._asdict(),
        "seconds": seconds,
    }
    try:
        path = cache_path(env)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            # Entries that we cannot read may be a later release's, so they stay.
            others = [each for each in _entries(env) if (_parse(each) or (None,))[0] != key]
            content = {
                "schema": SCHEMA,
                "gpu": env.gpu,
                "cublas": env.cublas,
                "entries": [*others, entry],
            }
            # Readers take no lock, so they must see the old file or the new one.
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(content, indent=1), "utf-8")
            partial.replace(path)
        _unsaved.get((env.gpu, env.cublas), {}).pop(key, None)
        return True
    except (OSError, RuntimeError) as problem:
        _log.warning("the tuning cache cannot be written: %r", problem)
        _unsaved.setdefault((env.gpu, env.cublas), {})[key] = choice
        return False
    finally:
        clear_caches()
