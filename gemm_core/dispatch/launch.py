"""Runs a call: finds its executable, and sees to memory, streams and lifetimes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from gemm_core.arrays.adapter import Borrowed, Operand, Reader
from gemm_core.arrays.lookup import adapter_for, as_int32
from gemm_core.dispatch.arguments import (
    Arguments,
    Operands,
    Operation,
    check_overlap,
    fitted,
    stream_handle,
    validate,
)
from gemm_core.dispatch.cache import Prepared, prepared_for
from gemm_core.dispatch.hits import remember, try_hit
from gemm_core.dispatch.host.pipeline import PARTLY_WRITTEN
from gemm_core.dispatch.planning import options_for, place
from gemm_core.dispatch.signature import MatmulParams, Signature, signature_of
from gemm_core.environment import HOST
from gemm_core.errors import (
    CublasError,
    DeviceError,
    IncompatibleError,
    OperandError,
    OutOfMemoryError,
    PrepareError,
)
from gemm_core.planner.options import Options
from gemm_core.runtime import interpreter
from gemm_core.runtime.devices import Gpu, Memory
from gemm_core.runtime.executable import Slots
from gemm_core.spec.regions import SCRATCH, packed_strides

Result = TypeVar("Result")


def launch(call: Operation, signature: Signature) -> Any:
    """Returns the result. Every allocation comes before the first write."""
    check_overlap(call.operands)
    prepared = prepared_for(signature)
    slots = scalars_for(call, prepared)
    lead = call.lead
    with prepared.device.activate():
        operands = with_out(call, prepared)
        slots |= {name: operand.address for name, operand in operands.items()}
        if prepared.gpu is None or lead.device is None:
            allocate = partial(prepared.device.scratch, stream=0)
            prepared, scratch = with_scratch(call, signature, prepared, allocate)
            slots |= {SCRATCH: scratch.address if scratch else 0, "stream": 0}
            slots["owners"] = operands, scratch
            interpreter.run(prepared.executable, None, slots)
        else:
            _queue(call._replace(operands=operands), signature, prepared, slots)
        if call.keys:
            remember(call.keys, call, prepared)
        out = operands["out"]
        if "out" not in call.operands:
            return lead.adapter.finish(out.array, lead.array, prepared.lowering.transposed_result)
        out.adapter.written(out.array)
        return out.array


def scalars_for(call: Operation, prepared: Prepared) -> Slots:
    spec = prepared.lowering.spec
    return {"alpha": fitted("alpha", call.alpha, spec), "beta": fitted("beta", call.beta, spec)}


def with_out(call: Operation, prepared: Prepared) -> Operands:
    """The operands, with a new `out` if the caller gave none."""
    if "out" in call.operands:
        return call.operands
    lead, lowering = call.lead, prepared.lowering
    array = lead.adapter.empty(
        lead.array, lowering.result_shape, lowering.spec.out_dtype, lead.device
    )
    return call.operands | {"out": adapter_for(array, "out").read(array, "out")}


def with_scratch(
    call: Operation, signature: Signature, prepared: Prepared, allocate: Callable[[int], Memory]
) -> tuple[Prepared, Memory | None]:
    """If its scratch cannot be had, the direct call takes its place, where that needs less."""
    nbytes = prepared.executable.scratch_bytes
    if given := call.operands.get(SCRATCH):
        return prepared, _callers_scratch(given, nbytes)
    try:
        return prepared, allocate(nbytes) if nbytes else None
    except OutOfMemoryError:
        with suppress(IncompatibleError):
            direct = prepared_for(signature._replace(direct=True))
            if direct.executable.scratch_bytes < nbytes:
                return with_scratch(call, signature, direct, allocate)
        raise


def _callers_scratch(given: Operand, nbytes: int) -> Memory:
    region = given.region
    if given.read_only or given.address % 16 or region.strides != packed_strides(region.shape):
        raise OperandError("scratch must be writable, contiguous, and aligned to 16 bytes")
    if region.nbytes < nbytes:
        raise OperandError(
            f"scratch has {region.nbytes:,} bytes, and this call needs {nbytes:,}. A missing "
            "scale, or a bias or scale that is not aligned and contiguous, adds to scratch_bytes"
        )
    return Borrowed(given.address, given.array)


def _queue(call: Operation, signature: Signature, prepared: Prepared, slots: Slots) -> None:
    gpu, lead, operands = cast(Gpu, prepared.gpu), call.lead, call.operands.values()
    stream = (lead.stream or 0) if call.stream is None else call.stream
    others = {operand.stream for operand in operands if operand.stream is not None} - {stream}
    waits = (call.stream is None and others) or any(each.adapter.waits for each in operands)
    gpu.release_finished()
    # Operands may still be in the making on their own streams, and a framework's new memory may
    # still be in use there.
    for other in others:
        gpu.order(other, stream)
    prepared, scratch = with_scratch(
        call, signature, prepared, lambda nbytes: lead.adapter.scratch(gpu, nbytes, stream)
    )
    slots |= {SCRATCH: scratch.address if scratch else 0, "stream": stream}
    run = (
        prepared.bytecode.run
        if prepared.bytecode
        else partial(interpreter.run, prepared.executable)
    )
    run(gpu, slots, prepared.lowering.spec.m)
    if waits and not gpu.is_capturing(stream):
        gpu.synchronize(stream)
    elif others or waits:
        # Their owners know nothing of this stream, and would reuse the memory too soon.
        gpu.hold(stream, (call.operands, scratch if isinstance(scratch, Borrowed) else None))


def placed(
    call: Operation, params: MatmulParams, options: Options,
    work: Callable[[Operation, Signature], Result],
) -> Result:  # fmt: skip
    """Does `work` where `gemm` runs. If a GPU was only our own choice, the CPU may take over."""
    env, optional = place(call, params, options)
    if optional:  # If the CPU stands in, the next call must try the GPU again.
        call = call._replace(keys=())
    try:
        return work(call, signature_of(call, params, options, env))
    except (IncompatibleError, CublasError, DeviceError, PrepareError) as problem:
        # To start again would apply beta twice to whatever the GPU had finished.
        in_place = call.beta != 0 and "c" not in call.operands
        if not optional or (in_place and PARTLY_WRITTEN in getattr(problem, "__notes__", ())):
            raise
    return work(call, signature_of(call, params, options, HOST))


def run_gemm(arguments: Arguments, params: MatmulParams, options: Options) -> Any:
    return placed(validate(arguments, options, None, params.out_dtype), params, options, launch)


def run_grouped(
    readers: Mapping[type, Reader],
    arrays: dict[str, Any],
    params: MatmulParams,
    backend: str | None,
    stream: Any = None,
) -> Any:
    ends = as_int32(arrays["ends"], "ends")
    given = arrays["a"], arrays["b"], arrays.get("out"), None, arrays["bias"], None, None, ends
    keys = try_hit(readers, (params, backend), None, given, 1, None, stream_handle(stream))
    if type(keys) is not tuple:
        return keys
    arguments = Arguments(arrays | {"ends": ends}, stream=stream, keys=keys)
    return run_gemm(arguments, params, options_for(backend, None, True, False, (), False, None))
