"""What the core asks of the CPU and of GPUs. gemm_core.backends supplies them."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from gemm_core.environment import Environment
from gemm_core.errors import GemmError
from gemm_core.runtime.executable import Call, Launch
from gemm_core.runtime.steps import KernelStep


class Memory(Protocol):
    """Memory that lives as long as this object."""

    @property
    def address(self) -> int: ...


class Device(Protocol):
    """Runs our own steps, and supplies their scratch memory."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this the thread's current device for a while."""

    def compile(self, step: KernelStep) -> list[Launch]: ...

    def scratch(self, nbytes: int, stream: int) -> Memory:
        """Memory for work on `stream`, which may be dropped as soon as that work is queued."""

    def seconds(self, work: Callable[[int], None]) -> float:
        """The device's time for one run of `work`, which takes a stream."""


class Graph(Protocol):
    """Recorded work. `launch` queues it on a stream."""

    @property
    def launch(self) -> Callable[[int], None]: ...


class Lane(Protocol):
    """A stream, with pinned host memory at `address`."""

    stream: int
    address: int

    def close(self) -> None: ...


class Gpu(Device, Protocol):
    """A device with memory and streams of its own."""

    index: int
    # Its CUcontext.
    context: int
    # The address of a word that is not 0 if `release_finished` has a graph's memory to let go of.
    graph_ended: int
    # What `hold` still keeps, the oldest first: each as a CUevent, and the owners.
    held: deque[tuple[int, object]]

    def can_compile(self) -> bool:
        """Whether there is an NVRTC for our kernels."""

    def address_of(self, routine: str) -> int:
        """That of one of the driver's functions."""

    def new_handle(self) -> int:
        """A cuBLAS handle for the caller alone."""

    def handle(self) -> int:
        """This thread's cuBLAS handle."""

    def error(self, call: Call, status: int) -> GemmError: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def free_bytes(self) -> int: ...

    def lane(self, nbytes: int) -> Lane: ...

    def fence(self, stream: int) -> Callable[[], None]:
        """A function that waits, on any thread, for the work that is now on `stream`."""

    def workspace(self, stream: int, nbytes: int) -> Memory:
        """Memory for a library's own use, which only this thread's work on `stream` shares."""

    def outside_capture(self) -> AbstractContextManager[object]:
        """Permit set-up calls, which a graph capture would otherwise forbid."""

    def upload(self, dst: int, src: int, nbytes: int, stream: int) -> None: ...

    def download(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        """Returns when the data has arrived."""

    def synchronize(self, stream: int | None = None) -> None:
        """Wait for a stream, or for the whole device."""

    def settle(self) -> None:
        """Wait for the whole device, from a finalizer: on any thread, and with no error."""

    def order(self, earlier: int, later: int) -> None:
        """Make what is queued on `later` from now on wait for what `earlier` has now."""

    def is_capturing(self, stream: int) -> bool: ...

    def hold(self, stream: int, owners: object) -> None:
        """Keep `owners` alive until the work now on `stream` is done (or its graph is gone)."""

    def release_finished(self) -> None: ...

    def record(self, work: Callable[[int], None]) -> Graph:
        """Capture `work`, which takes a stream, without running it."""


class Gpus(Protocol):
    """The GPUs of this machine. An index of None means the current one."""

    def count(self) -> int: ...

    def device(self, index: int | None) -> Gpu: ...

    def environment(self, index: int | None) -> Environment: ...

    def index_of(self, address: int) -> int | None:
        """The GPU that an address belongs to, or None if no GPU can reach it."""
