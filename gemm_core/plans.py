"""Plan: a decision that can be inspected, called and bound."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

from gemm_core import registry
from gemm_core.arrays.adapter import READERS
from gemm_core.dispatch.arguments import (
    Arguments,
    Operation,
    check_overlap,
    stream_handle,
    validate,
)
from gemm_core.dispatch.binding import bind
from gemm_core.dispatch.cache import prepared_for
from gemm_core.dispatch.hits import try_hit
from gemm_core.dispatch.launch import launch, scalars_for
from gemm_core.dispatch.plan_lowering import check_alignment, match_matrices
from gemm_core.dispatch.signature import PlanParams, Signature, signature_of
from gemm_core.environment import Environment
from gemm_core.errors import IncompatibleError, OperandError
from gemm_core.findings import Report
from gemm_core.planner.decision import Decision
from gemm_core.planner.report import report_of
from gemm_core.spec import GemmSpec, derive, format_of
from gemm_core.spec.operands import OPERANDS
from gemm_core.spec.regions import SCRATCH


class Plan:
    """How one GEMM runs on one machine. Get one from `plan` or `plan_for`."""

    def __init__(self, decision: Decision) -> None:
        self._decision = decision

    @property
    def spec(self) -> GemmSpec:
        return self._decision.request.spec

    @property
    def environment(self) -> Environment:
        return self._decision.request.env

    @property
    def backend(self) -> str:
        """The name of the backend that runs the largest multiply."""
        return self._decision.backend

    @property
    def remedies(self) -> tuple[str, ...]:
        """Any of split, widen, relayout, realign and tile."""
        return self._decision.remedies

    @property
    def copies(self) -> tuple[str, ...]:
        """The arguments that are copied because BLAS strides cannot express them."""
        return ()

    @property
    def scratch_bytes(self) -> int:
        """The temporary memory that one call takes."""
        return self._params.regions[SCRATCH].nbytes

    @cached_property
    def report(self) -> Report:
        return report_of(self._decision)

    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        c: Any = None,
        alpha: Any = 1,
        beta: Any = None,
        bias: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        stream: Any = None,
        scratch: Any = None,
    ) -> Any:
        """Run on arrays that are stored as the spec says, or on raw device addresses.

        `scratch` is an address or an array with `scratch_bytes` bytes, to use in place of ours.
        """
        given = a, b, out, c, bias, a_scale, b_scale, None, scratch
        keys = try_hit(READERS, self, self._spans, given, alpha, beta, stream_handle(stream))
        if type(keys) is not tuple:
            return keys
        return launch(*self._validate(Arguments(_named(given), alpha, beta, stream, keys)))

    def bind(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        c: Any = None,
        alpha: Any = 1,
        beta: Any = None,
        bias: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        stream: Any = None,
        scratch: Any = None,
    ) -> Callable[[], Any]:
        """Fix the buffers, and get a function that runs the GEMM on their contents of the moment.

        On a GPU it replays a CUDA graph. It keeps its arrays alive, and returns `out`.
        """
        arrays = _named((a, b, out, c, bias, a_scale, b_scale, None, scratch))
        return bind(*self._validate(Arguments(arrays, alpha, beta, stream)))

    def __str__(self) -> str:
        lines = str(self.report).split("\n")
        lines[2:2] = self._notes()
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan {self.spec}: {' + '.join((self.backend, *self.remedies))}>"

    def _notes(self) -> list[str]:
        notes = [f"copies: {', '.join(self.copies)}"] if self.copies else []
        return notes + ([f"scratch: {self.scratch_bytes:,} bytes"] if self.scratch_bytes else [])

    @cached_property
    def _params(self) -> PlanParams:
        return PlanParams(self._decision)

    @cached_property
    def _spans(self) -> tuple[int, ...] | None:
        return self._params.spans

    @cached_property
    def _is_live(self) -> bool:
        return registry.is_live_gpu(self.environment)

    def _validate(self, arguments: Arguments) -> tuple[Operation, Signature]:
        request, env = self._decision.request, self.environment
        if needed := format_of(self.spec):
            raise OperandError(f"a spec's plan with {needed} only tells: call gemm or grouped_gemm")
        options = request.options._replace(device_index=env.device if self._is_live else None)
        call = validate(arguments, options, self._params.regions)
        if call.lead.device is not None and not self._is_live:
            raise IncompatibleError(
                f"the arrays are on cuda:{call.lead.device}, but this plan is for {env}, which is "
                "not a GPU of this process: plan without env, or pass host arrays",
                self.report,
            )
        check_alignment(self.spec, call.operands)
        match_matrices(call.operands, self._params.regions)
        return call, signature_of(call, self._params, request.options, env)


class ArrayPlan(Plan):
    """The plan of a `gemm` call. It takes its arrays as `gemm` does, with the same layouts."""

    _spans = None  # It takes no raw addresses.

    def __init__(self, call: Operation, signature: Signature) -> None:
        check_overlap(call.operands)
        prepared = prepared_for(signature, exact=True)
        scalars_for(call, prepared)
        super().__init__(prepared.decision)
        self._lowering, self._matmul_params = prepared.lowering, signature.params

    @property
    def copies(self) -> tuple[str, ...]:
        return self._lowering.copies()

    def _notes(self) -> list[str]:
        launches = prod(loop.extent for loop in self._lowering.loops)
        return super()._notes() + ([f"looped: {launches} times"] if self._lowering.loops else [])

    def _validate(self, arguments: Arguments) -> tuple[Operation, Signature]:
        env = self.environment
        options = self._decision.request.options
        where = options._replace(
            device_kind="cuda" if env.has_gpu else "cpu", device_index=env.device
        )
        call = validate(arguments, where, out_dtype=self.spec.out_dtype)
        signature = signature_of(call, self._matmul_params, options, env)
        planned, given = self.spec, prepared_for(signature, exact=True).lowering.spec
        if call.alpha != 0 and _identity(given) != _identity(planned):
            raise OperandError(
                f"these arrays make {given}, but this plan is for {planned}: use gemm"
            )
        return call, signature


def _named(arrays: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((*OPERANDS, SCRATCH), arrays, strict=True))


def _identity(spec: GemmSpec) -> GemmSpec:
    """Without what may differ between two calls of one plan."""
    return derive(spec, accumulate=False, alignment=16)
