"""Bounded caches of planning results, which are dropped together when their premises change."""

import weakref
from typing import Any, TypeVar

from gemm_core.locks import fork_safe_lock

Key = TypeVar("Key")
Value = TypeVar("Value")

_lock = fork_safe_lock()
_caches: "weakref.WeakValueDictionary[int, Cache[Any, Any]]" = weakref.WeakValueDictionary()


class Cache(dict[Key, Value]):
    """A dict that forgets its oldest entry when full. A hit is a plain look-up, with no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        with _lock:
            _caches[id(self)] = self

    def keep(self, key: Key, value: Value) -> Value:
        with _lock:
            if len(self) >= self.capacity:
                del self[next(iter(self))]
            self[key] = value
        return value


def clear_caches() -> None:
    with _lock:
        for cache in list(_caches.values()):
            cache.clear()
