"""The cheap look at a call's tensors. It is most of what a repeat call costs, so it is frugal."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from gemm_core.arrays.adapter import Glance, Key
from gemm_core.caches import Cache

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_grad_enabled, _is_tracing = torch.is_grad_enabled, torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
# By the shapes of a and b: a test for tensors like the last ones, whether those have gradients,
# and their key.
_latest: Cache[tuple[Any, ...], tuple[Callable[..., bool], bool, Key]] = Cache(1024)


def _guard_maker() -> Callable[..., Any] | None:
    """torch.compile's test that tensors are like some others, in all but addresses and values.

    It takes a fifth of the time that Python does, and notices autocast too. It is not public, so
    it must first show that it works as we think.
    """
    # The first tensor, which brings us here, may come from inside any mode.
    with (
        suppress(AttributeError, TypeError, RuntimeError),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
    ):
        guards = torch._C._dynamo.guards.TensorGuards
        make = partial(guards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
        check, unlike = make(x).check, (x.T, x[:1], x.half(), torch._neg_view(x), x.to("meta"))
        if check(x.clone()) and not any(map(check, unlike)):
            return make
    return None


_make_guard = _guard_maker()


def _key(a: Any, b: Any, out: Any) -> Key | None:
    # Conjugate views need no look here: complex calls never take the shortcut.
    if type(a) not in _PLAIN or a.is_neg() or b.is_neg():
        return None
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return None
    kind = a.dtype, a.get_device(), b.dtype, b.get_device()
    layouts = a.shape, a.stride(), b.shape, b.stride()
    if out is None:
        return None if torch._C._is_any_autocast_enabled() else (kind, layouts)
    if type(out) not in _PLAIN or out.requires_grad or out.is_neg():
        return None
    return (*kind, out.dtype, out.get_device()), (*layouts, out.shape, out.stride())


def glance(a: Any, b: Any, out: Any) -> Glance | None:
    if type(b) not in _PLAIN or forward_ad._current_level >= 0:
        return None
    # The guard is made to overlook some of these.
    if _dispatch_modes() or _is_transformed() or _is_tracing():
        return None
    try:
        shapes = a.shape, b.shape, out is None
        latest = _latest.get(shapes)
        if latest and (latest[0](a, b) if out is None else latest[0](a, b, out)):
            _, has_gradients, key = latest
        elif found := _key(a, b, out):
            has_gradients, key = a.requires_grad or b.requires_grad, found
            if _make_guard and a is not b:  # No guard passes one tensor twice.
                guard = _make_guard(a, b) if out is None else _make_guard(a, b, out)
                _latest.keep(shapes, (guard.check, has_gradients, key))
        else:
            return None
        if has_gradients and _grad_enabled():
            return None
        return key, a.data_ptr(), b.data_ptr(), 0 if out is None else out.data_ptr(), ()
    except RuntimeError:  # Sparse, nested or wrapped: `read` explains.
        return None
