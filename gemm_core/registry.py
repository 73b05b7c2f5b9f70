"""The backends, rules and devices on offer: built-ins, entry points, and those added by a call."""

import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any, TypeVar

from gemm_core.backend import Backend, BaseBackend, PlugIn, Rule
from gemm_core.builtin import builtin
from gemm_core.caches import clear_caches, fork_safe_lock
from gemm_core.environment import Environment
from gemm_core.errors import GemmWarning, OperandError
from gemm_core.runtime.devices import Device, Gpus

AnyBackend = TypeVar("AnyBackend", bound=Backend | type[Backend])
AnyRule = TypeVar("AnyRule", bound=Rule)


class Registry:
    def __init__(self) -> None:
        self.backends: tuple[BaseBackend, ...] = ()  # Highest priority first.
        self.rules: tuple[Rule, ...] = ()  # Plug-ins'. Each backend has its own besides.
        self.loading = self.loaded = False


_registry = Registry()
_lock = fork_safe_lock()


def _loaded() -> Registry:
    if not _registry.loaded:
        with _lock:
            # A plug-in may call register_backend while it is being imported.
            if not _registry.loading:
                _registry.backends, _registry.loading = builtin("backends"), True
                try:
                    _load_entry_points("gemm_core.backends", register_backend)
                    _load_entry_points("gemm_core.rules", register_rule)
                finally:
                    _registry.loaded = True
    return _registry


def _load_entry_points(group: str, register: Callable[[Any], object]) -> None:
    for entry_point in entry_points(group=group):
        try:
            register(entry_point.load())
        except Exception as problem:  # Somebody's broken package must not take every GEMM down.
            message = f"the plug-in {entry_point.name!r} in {group} is skipped: {problem!r}"
            warnings.warn(message, GemmWarning, stacklevel=2)


def register_backend(backend: AnyBackend, *, replace: bool = False) -> AnyBackend:
    """Add a backend, given as an object or as a class that takes no arguments.

    With `replace`, it takes the place of one that has its name.
    """
    instance: Any = backend() if isinstance(backend, type) else backend
    needs = {"name": str, "priority": int | float, "objections": Callable, "prepare": Callable}
    for member, kind in needs.items():
        if not isinstance(getattr(instance, member, None), kind):  # type: ignore[arg-type]
            raise OperandError(f"{backend!r} is not a Backend: it needs a valid `{member}`")
    with _lock:
        known = [other for other in _loaded().backends if other.name != instance.name]
        # A plug-in may be older than the specialist that has its name.
        taken = {each.name for each in _registry.backends if not each.is_specialist}
        if instance.name in taken and not replace:
            raise OperandError(
                f"there is a backend named {instance.name!r} already: rename yours, "
                "or pass replace=True"
            )
        _registry.backends = tuple(
            sorted((*known, PlugIn(instance)), key=lambda each: -each.priority)
        )
    clear_caches()
    return backend


def unregister_backend(name: str) -> None:
    """Remove a plug-in's backend. If it had replaced a built-in one, that comes back."""
    with _lock:
        if not isinstance(backend_named(name), PlugIn):
            raise OperandError(f"{name} is built in: it can be replaced, but not removed")
        kept = [each for each in _registry.backends if each.name != name]
        kept += [each for each in builtin("backends") if each.name == name]
        _registry.backends = tuple(sorted(kept, key=lambda each: -each.priority))
    clear_caches()


def register_rule(rule: AnyRule) -> AnyRule:
    """Add a check: a pure function of (spec, env) that returns or yields `Finding`s."""
    if not callable(rule):
        raise OperandError(f"{rule!r} is not a rule: give a function of (spec, env)")
    with _lock:
        if rule not in _loaded().rules:
            _registry.rules += (rule,)
    clear_caches()
    return rule


def backends() -> tuple[BaseBackend, ...]:
    return _loaded().backends


def rules() -> tuple[Rule, ...]:
    return _loaded().rules


def has_plug_ins() -> bool:
    return bool(rules()) or any(isinstance(backend, PlugIn) for backend in backends())


def library_for(env: Environment) -> BaseBackend:
    """A backend of the library that does the ordinary work there: cuBLAS, or NumPy."""
    built_in: Sequence[BaseBackend] = builtin("backends")
    library = "cublas" if env.has_gpu else "numpy"
    return next(backend for backend in built_in if backend.library == library)


def backend_named(name: str) -> BaseBackend:
    for backend in backends():
        if backend.name == name:
            return backend
    names = ", ".join(backend.name for backend in backends())
    raise OperandError(f"backend is {name!r}: use one of {names}")


def gpus() -> Gpus:
    machine: Gpus = builtin("gpus")
    return machine


def cpu() -> Device:
    device: Device = builtin("cpu")
    return device


def is_live_gpu(env: Environment) -> bool:
    """Whether `env` is a GPU of this process, and not a description or another's snapshot."""
    index = env.device
    return index is not None and 0 <= index < gpus().count() and env == gpus().environment(index)


def lacks_nvrtc(env: Environment) -> bool:
    """A machine that is only described is taken to have it."""
    return is_live_gpu(env) and not gpus().device(env.device).can_compile()
