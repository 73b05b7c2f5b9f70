"""The one cache: from a call's signature to its executable, which is prepared on a miss."""

from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from gemm_core import registry
from gemm_core.caches import Cache
from gemm_core.compiler import compile_schedule, compile_steps, first_to_compile
from gemm_core.dispatch import ranges
from gemm_core.dispatch.grouped import lower_any
from gemm_core.dispatch.host.pipeline import Pipeline
from gemm_core.dispatch.plan_lowering import lower_for_plan
from gemm_core.dispatch.planning import decision_for
from gemm_core.dispatch.preamble import Lowering
from gemm_core.dispatch.signature import PlanParams, Signature
from gemm_core.errors import IncompatibleError, PrepareError
from gemm_core.planner.decision import Choice, Decision, decide
from gemm_core.planner.report import enforce
from gemm_core.runtime.devices import Device, Gpu
from gemm_core.runtime.executable import Executable, PythonCall
from gemm_core.runtime.interpreter import workspace_bytes
from gemm_core.runtime.native import Bytecode, bytecode_for
from gemm_core.spec import derive, format_of, has_product


class Prepared(NamedTuple):
    lowering: Lowering
    decision: Decision
    executable: Executable
    # Where the arrays are, and the GPU that multiplies them, if one does.
    device: Device
    gpu: Gpu | None
    # The executable as the C runtime takes it, if it can.
    bytecode: Bytecode | None


# Under a signature is its own executable. Under a signature with no rows are the first call that
# had it, and the executables for ranges of m. Under the C extension's keys are its hits.
CACHE: Cache[Hashable, tuple[Any, ...]] = Cache(8192)


def prepared_for(signature: Signature, *, exact: bool = False) -> Prepared:
    """Unless it must be `exact`, its decision and its spec may be those of a larger m."""
    if found := CACHE.get(signature):
        return cast(Prepared, found[0])
    key, m = (None, 0) if exact else ranges.key_of(signature)
    if key and (ranged := _in_range(key, m)):
        shape = (*signature.regions["a"].shape[:-1], ranged.lowering.result_shape[-1])
        lowering = ranged.lowering._replace(result_shape=shape)
        return ranged._replace(lowering=lowering._replace(spec=derive(lowering.spec, m=m)))
    prepared = _prepare(signature)
    if key and key not in CACHE:
        CACHE.keep(key, (prepared,))
    CACHE.keep(signature, (prepared,))
    return prepared


def _in_range(key: ranges.RangeKey, m: int) -> Prepared | None:
    """A program whose shapes never change pays nothing for ranges: a second m must come first."""
    known = CACHE.get(key)
    if not known:
        return None
    found: Prepared | None = next((each for each in known if m in each.executable.rows), None)
    try:
        if found is None:
            first = known[0]
            with first.device.activate():
                made = ranges.compile_range(key, m, first.decision, first.device)
            found = (
                Prepared(*made, first.device, first.gpu, bytecode_for(made[2])) if made else None
            )
            # With nothing under the key, each m of this range is planned by itself from now on.
            CACHE.keep(key, (*known, found) if found else ())
        if found:
            workspace_bytes(found.executable, found.executable.steps_down(m))
    except PrepareError:  # As when cuBLASLt has no algorithm for this m. Another backend may.
        return None
    return found


def _prepare(signature: Signature) -> Prepared:
    params, env = signature.params, signature.env
    if isinstance(params, PlanParams):
        lowering, decision = lower_for_plan(signature, params), params.decision
    else:
        lowering, decision = lower_any(signature, params), None
    request = lowering.request(signature)
    if signature.direct:
        decision = enforce(decide(request, Choice(effort="direct")), quietly=True)
    elif decision is None or lowering.spec != decision.request.spec or lowering.scratch_bytes:
        decision = enforce(decision_for(request))

    gpu = registry.gpus().device(env.device) if registry.is_live_gpu(env) else None
    device = registry.cpu() if signature.on_host or gpu is None else gpu

    def build(decision: Decision) -> Executable:
        before = compile_steps(lowering.before, decision, device)
        if gpu is None or device is gpu or not has_product(lowering.spec):
            return lowering.around(before, compile_schedule(decision, device))
        if needed := format_of(lowering.spec):
            raise IncompatibleError(f"{needed} on the host run only on the CPU: move the arrays")
        pipeline = Pipeline(decision, gpu, repeats=bool(lowering.loops))
        if lowering.before:
            before = before._replace(launches=(PythonCall(pipeline.reserve), *before.launches))
        return lowering.around(before, Executable((PythonCall(pipeline.run),)))

    with (gpu or device).activate():
        decision, executable = first_to_compile(decision, build)
    return Prepared(lowering, decision, executable, device, gpu, bytecode_for(executable))
