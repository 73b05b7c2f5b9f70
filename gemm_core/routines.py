"""A routine: a framing and its plan, prepared for a device. This is what the caches hold."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import cast

from gemm_core.errors import OutOfMemoryError
from gemm_core.execution import Program
from gemm_core.framing import Framing
from gemm_core.planner import Decision, decide
from gemm_core.protocols import Device, Gpu, Scalar
from gemm_core.steps import Buffer


class Routine:
    def __init__(self, framing: Framing, decision: Decision, device: Device) -> None:
        self.framing, self.decision, self.device = framing, decision, device
        self.spec = framing.spec
        self._program = Program(decision, device)
        self._before = [device.prepare(step) for step in framing.before]
        self.scratch_bytes = framing.scratch_bytes + self._program.scratch_bytes
        # The backend's own launcher, if that is all there is to run.
        self.direct = None if framing.before or framing.loops else self._program.direct

    def run(self, addresses: Sequence[int], alpha: Scalar, beta: Scalar, stream: int) -> None:
        if self._program.workspace_bytes and not self.direct:
            cast(Gpu, self.device).workspace(stream, self._program.workspace_bytes)
        for action in self._before:
            action(addresses, alpha, beta, stream)
        framing, inner = self.framing, list(addresses)
        for buffer, offset in framing.moved:
            inner[buffer] = addresses[Buffer.SCRATCH] + offset
        inner[Buffer.SCRATCH] += framing.scratch_bytes
        if not framing.loops:
            self._program.run(inner, alpha, beta, stream)
            return
        starts = inner[:3]
        for indices in product(*(range(loop.extent) for loop in framing.loops)):
            for buffer in (Buffer.A, Buffer.B, Buffer.OUT):
                moves = zip(indices, framing.loops, strict=True)
                inner[buffer] = starts[buffer] + sum(
                    [index * loop[1 + buffer] for index, loop in moves]
                )
            self._program.run(inner, alpha, beta, stream)

    def without_scratch(self, problem: OutOfMemoryError) -> "Routine":
        """The direct call, for when scratch cannot be had; or `problem`, if that is not legal."""
        if self._direct_routine is None:
            raise problem
        return self._direct_routine

    @cached_property
    def _direct_routine(self) -> "Routine | None":
        decision = decide(
            self.decision.request, self.decision.choice._replace(effort="direct", variant=0)
        )
        if (
            decision.schedule is None
            or decision.schedule.scratch_bytes >= self._program.scratch_bytes
        ):
            return None
        return Routine(self.framing, decision, self.device)
