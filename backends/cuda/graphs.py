"""Records work as a CUDA graph, replays it, and times it."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack

from gemm_core.backends.cuda.context import Context
from gemm_core.backends.cuda.driver import api, call, fail, outside_capture

_TIMED_SECONDS = 1e-3  # Long enough to hide the launch of the graph.
_MOST_REPEATS = 50


class Graph:
    _handle = None

    def __init__(self, context: Context, work: Callable[[int], None]) -> None:
        self._context = context
        with outside_capture(), ExitStack() as cleanup:
            stream = call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
            cleanup.callback(api().cuStreamDestroy, stream)
            call(
                "cuStreamBeginCapture",
                stream,
                api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
            )
            try:
                work(int(stream))
            finally:
                status, graph = api().cuStreamEndCapture(stream)
                if not status:
                    cleanup.callback(api().cuGraphDestroy, graph)
            if status:
                raise fail("cuStreamEndCapture", status)
            self._handle = call("cuGraphInstantiate", graph, 0)
        self._launch = api().cuGraphLaunch
        # With one GPU the current context is right or missing, and the launch itself tells which.
        self._alone = call("cuDeviceGetCount") == 1

    def launch(self, stream: int) -> None:
        if (self._alone or self._context.is_current()) and not self._launch(self._handle, stream)[
            0
        ]:
            return
        with self._context.activate():
            call("cuGraphLaunch", self._handle, stream)

    def __del__(self) -> None:
        if self._handle is not None:
            self._context.release("cuGraphExecDestroy", self._handle)


def gpu_seconds(record: Callable[[int], Graph]) -> float:
    """The time of one repeat, free of the host's overhead. `record` takes a number of repeats."""
    with ExitStack() as cleanup:
        start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
        cleanup.callback(api().cuEventDestroy, start)
        cleanup.callback(api().cuEventDestroy, end)

        def replay(graph: Graph) -> float:
            graph.launch(0)  # Keeps the GPU busy while the timed launch is queued.
            call("cuEventRecord", start, 0)
            graph.launch(0)
            call("cuEventRecord", end, 0)
            call("cuEventSynchronize", end)
            return float(call("cuEventElapsedTime", start, end)) / 1e3

        once = replay(record(1))
        if once > 100 * _TIMED_SECONDS:
            return once
        repeats = min(_MOST_REPEATS, int(_TIMED_SECONDS / max(once, 1e-6)) + 1)
        graph = record(repeats)
        return statistics.median(replay(graph) for _ in range(5)) / repeats
