"""Times several ways to do one thing, interleaved, in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch

Ways = dict[str, Callable[[], object]]
_CYCLES_PER_MICROSECOND = 2000


def _interleaved(ways: Ways, rounds: int, measure: Callable[[str], float]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(rounds):
        # Whoever runs first meets a cooler GPU, so they take turns.
        for name in list(ways)[:: -1 if number % 2 else 1]:
            times[name].append(measure(name))
    return {name: statistics.median(each) for name, each in times.items()}


def _queued(work: Callable[[], object], calls: int, nap: float) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(nap * _CYCLES_PER_MICROSECOND))
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / calls


def _host(work: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1e6 / calls


def gpu_times(ways: Ways, rounds: int = 10) -> dict[str, float]:
    """The calls queue up behind a kernel that sleeps, so the host's time is not counted."""
    for work in ways.values():
        work()
    host = {name: _host(work, 3) for name, work in ways.items()}
    slowest = max(_queued(work, 1, 2 * host[name]) for name, work in ways.items())
    calls = max(2, min(20, int(3000 / slowest)))
    nap = 1.5 * calls * max(host.values()) + 200
    return _interleaved(ways, rounds, lambda name: _queued(ways[name], calls, nap))


def call_times(ways: Ways, calls: int = 300, rounds: int = 30) -> dict[str, float]:
    """Wall time of one call in a loop, with the wait for the last one included."""

    def measure(name: str) -> float:
        queueing = _host(ways[name], calls)
        start = time.perf_counter()
        torch.cuda.synchronize()
        return queueing + (time.perf_counter() - start) * 1e6 / calls

    for name in ways:
        measure(name)
    return _interleaved(ways, rounds, measure)
