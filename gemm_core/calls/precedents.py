"""Shortcuts for new shapes, as when the number of tokens changes from call to call.

Most of what the long way reads and checks depends only on the kind of a call: its types, devices
and options. A precedent remembers that. A call of the same kind is then framed, checked and
planned like any other, but straight from the shapes and strides in its glance.
"""

from typing import Any, NamedTuple

from gemm_core.arrays.adapter import Adapter, Glance, region_from_bytes
from gemm_core.calls.dispatch import routine_for
from gemm_core.calls.framing import Geometry
from gemm_core.calls.lowering import Wishes, lower
from gemm_core.calls.shortcuts import Shortcut, make_shortcut
from gemm_core.environment import Environment
from gemm_core.options import Options
from gemm_core.steps import Region


class Precedent(NamedTuple):
    """A call on a GPU's arrays that took the long way, and left a shortcut."""

    geometry: Geometry
    wishes: Wishes
    options: Options
    env: Environment
    adapter: Adapter

    def shortcut_for(self, seen: Glance, alpha: Any) -> Shortcut | None:
        (_, layouts), a_at, b_at, out_at, vectors = seen
        # These make another geometry, whose findings may differ.
        if (a_at | b_at | out_at) & 15 or type(alpha) not in (int, float) or alpha == 0:
            return None
        if vectors and any(at & 15 for at in vectors):
            return None
        old, wishes, options, env, adapter = self
        regions, given = list(old.regions), iter(layouts)
        for each in filter(None, old.regions):
            buffer, dtype, shape, strides = each.buffer, each.dtype, tuple(next(given)), next(given)
            if 0 in shape or min(strides, default=0) < 0:
                return None  # These get no shortcut, and would be planned here on every call.
            if not adapter.byte_strides:
                regions[buffer] = Region(buffer, 0, dtype, shape, strides)
            elif region := region_from_bytes(buffer, dtype, shape, strides):
                regions[buffer] = region
            else:
                return None
        geometry = Geometry(tuple(regions), *old[1:])
        routine = routine_for(lower(geometry, wishes), env, options, on_host=False)
        return make_shortcut(routine, geometry, adapter)
