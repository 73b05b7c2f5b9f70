"""Runs a `gemm` call on real memory, the long way, and leaves a shortcut for its repeats."""

from gemm_core.caches import Cache
from gemm_core.dispatch import job_for, place
from gemm_core.environment import HOST
from gemm_core.errors import CublasError, DeviceError, IncompatibleError
from gemm_core.launching import Job, launch
from gemm_core.lowering import Wishes
from gemm_core.operands import Arguments, read_call
from gemm_core.options import Options
from gemm_core.shortcuts import Shortcut, make_shortcut

SHORTCUTS: Cache[object, Shortcut] = Cache(2048)


def prepare(arguments: Arguments, wishes: Wishes, options: Options) -> tuple[Job, bool]:
    """The job, and whether the CPU may take over because the GPU was only our own choice."""
    call = read_call(arguments, options, out_dtype=wishes.out_dtype)
    env, optional = place(call, wishes, options)
    try:
        return job_for(call, wishes, options, env), optional
    except (IncompatibleError, CublasError, DeviceError):
        if not optional:
            raise
    return job_for(call, wishes, options, HOST), False


def run(arguments: Arguments, wishes: Wishes, options: Options, key: object) -> object:
    """`key` is where the caller will look for a shortcut, or None if it will not."""
    job, optional = prepare(arguments, wishes, options)
    try:
        result = launch(job)
    except (CublasError, DeviceError):  # A host `out` is written only when all has gone well.
        if not optional:
            raise
        return launch(job_for(job.call, wishes, options, HOST))
    # Many shapes are seen only once, so the shortcut waits for the second call.
    if key is not None and job.repeated and (shortcut := make_shortcut(job)):
        SHORTCUTS.keep(key, shortcut)
    return result
