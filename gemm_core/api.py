"""The front doors: gemm, plan, plan_for and diagnose."""

from collections.abc import Iterable
from typing import Any

from gemm_core.arrays.lookup import GLANCES
from gemm_core.caches import Cache
from gemm_core.dispatch import decision_for, job_for, place, request_for
from gemm_core.environment import HOST, Environment
from gemm_core.errors import IncompatibleError, OutOfMemoryError
from gemm_core.findings import Report
from gemm_core.launching import Job, launch
from gemm_core.lowering import Wishes
from gemm_core.operands import Arguments, read_call
from gemm_core.options import Options, parse_options
from gemm_core.planner import Request
from gemm_core.plans import ArrayPlan, Plan
from gemm_core.shortcuts import Shortcut, make_shortcut, with_vectors
from gemm_core.spec import GemmSpec
from gemm_core.verdicts import enforce, report_of

_shortcuts: Cache[object, Shortcut] = Cache(2048)
_plans: Cache[Request, Plan] = Cache(1024)


def gemm(
    a: Any,
    b: Any,
    *,
    trans_a: Any = False,
    trans_b: Any = False,
    out_dtype: Any = None,
    compute: str | None = None,
    activation: str | None = None,
    algo: int | str | None = None,
    out: Any = None,
    c: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    stream: Any = None,
    backend: str | None = None,
    device: int | str | None = None,
    remedies: bool = True,
    strict: bool = False,
    ignore: Iterable[str] = (),
    tune: bool = False,
) -> Any:
    """Return activation(alpha * (a_scale * a) @ (b_scale * b) + beta * c + bias).

    Shapes follow `numpy.matmul`, and the result is of the same kind as `a`, unless `out` is given.
    `beta` defaults to 1 with a `c` and to 0 without; with no `c` it scales `out` itself.

    Raises `OperandError` for a bad argument and `IncompatibleError` if this machine cannot run the
    GEMM safely. Both come before anything is written.
    """
    glance, key = GLANCES.get(type(a)), None
    seen = glance(a, b, out) if glance and c is None and stream is None else None
    if glance and seen and (bias is not None or a_scale is not None or b_scale is not None):
        seen = with_vectors(seen, glance, a, bias, a_scale, b_scale)
    if seen and (beta is None or type(beta) in (int, float)):
        key = (
            seen[0], not beta, trans_a, trans_b, out_dtype, compute, activation, algo,
            backend, device, remedies, strict, ignore, tune,
        )  # fmt: skip
        try:
            shortcut = _shortcuts.get(key)
        except TypeError:  # Something in the key is a list, say.
            shortcut = key = None
        if shortcut and (result := shortcut(seen, a, out, alpha, beta)) is not None:
            return result

    job, fallback = _job(
        Arguments(a, b, out, bias, a_scale, b_scale, c, alpha, beta, stream),
        wishes := Wishes(trans_a, trans_b, out_dtype, compute, activation, algo),
        options := parse_options(backend, device, remedies, strict, ignore, tune),
    )
    try:
        result = launch(job)
    except OutOfMemoryError:
        if not fallback:
            raise
        return launch(job_for(job.call, wishes, options, HOST))
    # Many shapes are seen only once, so the shortcut waits for the second call.
    if key and job.repeated and (shortcut := make_shortcut(job)):
        _shortcuts.keep(key, shortcut)
    return result


def _job(arguments: Arguments, wishes: Wishes, options: Options) -> tuple[Job, bool]:
    """The job, and whether the CPU may take over because the GPU was only our own choice."""
    call = read_call(arguments, options, out_dtype=wishes.out_dtype)
    env, optional = place(call, wishes, options)
    try:
        return job_for(call, wishes, options, env), optional
    except (IncompatibleError, OutOfMemoryError):
        if not optional:
            raise
    return job_for(call, wishes, options, HOST), False


def plan_for(
    a: Any,
    b: Any,
    *,
    trans_a: Any = False,
    trans_b: Any = False,
    out_dtype: Any = None,
    compute: str | None = None,
    activation: str | None = None,
    algo: int | str | None = None,
    out: Any = None,
    c: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    stream: Any = None,
    backend: str | None = None,
    device: int | str | None = None,
    remedies: bool = True,
    strict: bool = False,
    ignore: Iterable[str] = (),
    tune: bool = False,
) -> Plan:
    """The plan that `gemm` would run with these arguments, copies included. Nothing is written."""
    wishes = Wishes(trans_a, trans_b, out_dtype, compute, activation, algo)
    arguments = Arguments(a, b, out, bias, a_scale, b_scale, c, alpha, beta, stream)
    job, _ = _job(arguments, wishes, parse_options(backend, device, remedies, strict, ignore, tune))
    job.scalars()
    return ArrayPlan(job, wishes)


def plan(
    spec: GemmSpec,
    env: Environment | None = None,
    *,
    backend: str | None = None,
    device: int | str | None = None,
    remedies: bool = True,
    strict: bool = False,
    ignore: Iterable[str] = (),
    tune: bool = False,
) -> Plan:
    """Check `spec` against `env` (by default this machine), and choose how to run it.

    Raises `IncompatibleError` if it cannot run safely.
    """
    request = request_for(spec, env, parse_options(backend, device, remedies, strict, ignore, tune))
    return _plans.get(request) or _plans.keep(request, Plan(enforce(decision_for(request))))


def diagnose(
    spec: GemmSpec,
    env: Environment | None = None,
    *,
    backend: str | None = None,
    device: int | str | None = None,
    remedies: bool = True,
    strict: bool = False,
    ignore: Iterable[str] = (),
    tune: bool = False,
) -> Report:
    """What `plan` would find and choose, as a report. A finding never raises or warns here."""
    options = parse_options(backend, device, remedies, strict, ignore, tune)
    return report_of(decision_for(request_for(spec, env, options)))
