"""What lowering gives: a spec, and the steps and loops that bring a call's arrays to it."""

from typing import Any, NamedTuple

from gemm_core import registry
from gemm_core.config import settings
from gemm_core.dispatch.signature import Signature
from gemm_core.dispatch.strides import Axis
from gemm_core.errors import OperandError
from gemm_core.planner.candidates import Request
from gemm_core.planner.symmetry import Symmetry
from gemm_core.runtime.executable import Assign, Executable, Loop, Slot
from gemm_core.runtime.steps import Copy, Fill, KernelStep, Permute
from gemm_core.spec import GemmSpec
from gemm_core.spec.alignment import ALIGNMENT
from gemm_core.spec.operands import MATRICES, OPERANDS
from gemm_core.spec.regions import (
    SCRATCH,
    Arena,
    Region,
    broadcast,
)


class Lowering(NamedTuple):
    """How the arrays of a call are brought to one spec."""

    spec: GemmSpec
    result_shape: tuple[int, ...]
    # The matrices that BLAS strides cannot express.
    views: tuple[Region, ...] = ()
    # What runs first. It may put operands in scratch, at the offsets in `moved`.
    before: tuple[KernelStep, ...] = ()
    moved: tuple[tuple[str, int], ...] = ()
    scratch_bytes: int = 0
    # The batch axes that the spec has no room for, with their strides in bytes.
    loops: tuple[Axis, ...] = ()
    # A new result is allocated with its last two axes swapped, and handed back transposed.
    transposed_result: bool = False
    symmetry: Symmetry | None = None

    def copies(self) -> tuple[str, ...]:
        copied = {region.buffer for region in self.views}
        copied.update(step.src.buffer for step in self.before if isinstance(step, Copy | Permute))
        return tuple(name for name in OPERANDS if name in copied)

    def request(self, signature: Signature) -> Request:
        env, options, limit = signature.env, signature.options, settings.scratch_limit
        symmetry = None if self.symmetry and registry.lacks_nvrtc(env) else self.symmetry
        return Request(self.spec, env, options, limit, self.views, self.scratch_bytes, symmetry)

    def around(self, before: Executable, body: Executable) -> Executable:
        """The whole call, given its compiled first steps and the executable of its spec."""
        launches = body.launches
        for extent, *strides in reversed(self.loops):
            pairs = list(zip(MATRICES, strides, strict=True))
            onward = [Assign(name, Slot(name, stride)) for name, stride in pairs]
            back = [Assign(name, Slot(name, -extent * stride)) for name, stride in pairs]
            launches = (Loop(extent, (*launches, *onward)), *back)
        moves = (*self.moved, (SCRATCH, self.scratch_bytes)) if self.scratch_bytes else ()
        assignments = [Assign(name, Slot(SCRATCH, offset)) for name, offset in moves]
        return body._replace(
            launches=(*before.launches, *assignments, *launches),
            scratch_bytes=self.scratch_bytes + body.scratch_bytes,
        )


class Preamble:
    """Gathers the steps that run before the plan."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.steps: list[KernelStep] = []
        self.moved: list[tuple[str, int]] = []

    def lowering(self, spec: GemmSpec, result_shape: tuple[int, ...], **fields: Any) -> Lowering:
        steps, moved = tuple(self.steps), tuple(self.moved)
        return Lowering(spec, result_shape, (), steps, moved, self.arena.size)._replace(**fields)

    def copy(self, region: Region) -> Region:
        """A packed one, in scratch."""
        copy = self.arena.take(region.dtype, region.shape)
        self.steps.append(Copy(region, copy))
        return copy

    def move(self, region: Region) -> None:
        """Have a packed copy stand in for the region's buffer."""
        self.moved.append((region.buffer, self.copy(region).offset))

    def vector(self, name: str, region: Region | None, length: int, alignment: int) -> None:
        """Make a bias or scale `length` adjacent, aligned values. A missing scale is all ones."""
        if not length:
            return
        if region is None:
            ones = self.arena.take("float32", (length,))
            self.steps.append(Fill(ones, 1.0))
            self.moved.append((name, ones.offset))
            return
        axes = [axis for axis in zip(region.shape, region.strides, strict=True) if axis[0] != 1]
        shape, strides = zip(*axes, strict=True) if axes else ((length,), (int(length == 1),))
        region = region._replace(shape=shape, strides=strides)
        if strides != (1,) or alignment < ALIGNMENT or region.conj or region.neg:
            self.move(region)

    def start_from(self, c: Region, out: Region, beta_is_zero: bool) -> None:
        """cuBLAS scales out in place, so c is copied there first."""
        stretched = broadcast(c, out.shape)
        if stretched is None:
            raise OperandError(f"c has shape {c.shape}, which does not broadcast to {out.shape}")
        require_dtype(c, out.dtype, "the result")
        if not beta_is_zero and 0 not in out.shape:
            self.steps.append(Copy(stretched, out))


def require_dtype(region: Region, dtype: str, reason: str) -> None:
    if region.dtype != dtype:
        name = region.buffer
        raise OperandError(
            f"{name} is {region.dtype}, but {reason} is {dtype}: cast it, as in "
            f'{name}.astype("{dtype}") or {name}.to(torch.{dtype})'
        )
