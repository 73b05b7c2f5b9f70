"""Tries every backend, algorithm and remedy for a spec, and keeps the fastest that is right."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, get_args

from gemm_core import registry
from gemm_core.compiler import compile_decision
from gemm_core.errors import CublasError, GemmError, OutOfMemoryError, PrepareError
from gemm_core.planner.candidates import Request
from gemm_core.planner.decision import Choice, Decision, decide
from gemm_core.planner.recipe import Effort
from gemm_core.tuning.cache import remember
from gemm_core.tuning.trial import Outcome, Trial

# The default stays unless another way beats it by more than the noise of a timing.
_WORTHWHILE = 0.98
_WORST_ERROR_RATIO = 1.2


class Timed(NamedTuple):
    choice: Choice
    # That of its configuration among the backend's, from 1. The default's is 0.
    place: int
    remedies: tuple[str, ...]
    outcome: Outcome


class Tuned(NamedTuple):
    winner: Timed
    # The untuned plan comes first.
    candidates: list[Timed]
    saved: bool


def _decisions(request: Request) -> Iterator[tuple[Decision, int]]:
    default = decide(request)
    names = (
        [request.options.backend]
        if request.options.backend
        else [each.name for each in registry.backends()]
    )
    seen = set()
    for effort in get_args(Effort):
        for name in dict.fromkeys([default.backend, *names]):
            decision = decide(request, Choice(name, None, effort))
            if decision.schedule is None or decision.backend != name:
                continue
            # A _64 call runs the same kernels as its twin.
            identity = (
                name.removesuffix("_64"),
                decision.schedule.specs,
                decision.schedule.scratch_bytes,
            )
            if identity in seen:
                continue
            seen.add(identity)
            yield decision, 0
            spec, backend = next(iter(decision.backends.items()))
            with suppress(PrepareError):
                for place, config in enumerate(backend.configs(spec, request.env), 1):
                    yield decision._replace(choice=Choice(name, config, effort)), place


def tune(request: Request) -> Tuned:
    """The request must be one that the planner accepts, for a GPU of this process."""
    request = request._replace(views=(), symmetry=None)
    gpu, candidates = registry.gpus().device(request.env.device), []
    # The caller may be capturing a graph, which trials are no part of.
    with gpu.activate(), gpu.outside_capture():
        trial = Trial(request.spec, request.env)
        for decision, place in _decisions(request):
            try:
                # One that gives way to another would be kept for the other's time.
                if compile_decision(decision, gpu)[0] is decision:
                    outcome = trial.run(decision)
                    candidates.append(Timed(decision.choice, place, decision.remedies, outcome))
            except PrepareError:
                continue
            except (CublasError, OutOfMemoryError):
                if not candidates:
                    raise
    right = [each for each in candidates if each.outcome.verified]
    if not right:
        raise GemmError(f"no way to run {request.spec} gave the right result on {request.env}")
    # A kernel that drops a few terms of a long sum (K50) can stay inside any general tolerance.
    allowed = _WORST_ERROR_RATIO * right[0].outcome.error + right[0].outcome.tolerance / 100
    right = [each for each in right if each.outcome.error <= allowed]
    winner = min(right, key=lambda each: each.outcome.seconds)
    if winner.outcome.seconds > right[0].outcome.seconds * _WORTHWHILE:
        winner = right[0]
    return Tuned(winner, candidates, remember(request, winner.choice, winner.outcome.seconds))
