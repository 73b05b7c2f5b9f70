"""A mock of cuda.bindings.driver, whose GPUs are host memory. Launches go to standin.c."""

import ctypes
import re
import threading
from collections import deque
from itertools import count

from cuda.bindings import driver as real

from gemm_core.backends.cpu.device import HostMemory
from gemm_core.machine.gpus import capability_of
from gemm_core.machine.versions import parse_version
from gemm_core.runtime.executable import address_of

Status = real.CUresult
_OK = (Status.CUDA_SUCCESS,)


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []


class MockDriver:
    def __init__(self, name, library, gpus=1, pools=True, version=13000):
        self.name, self.gpus, self.pools, self.version = name, gpus, pools, version
        self._skip = ctypes.c_int.in_dll(library, "skip_arithmetic")
        self.full, self.free, self.uploaded, self.peak = False, 2**36, 0, 0
        # The sizes of GPU allocations and of pinned ones, and the GPU of each, by address.
        self.live, self.pinned, self._owners, self._blocks = {}, {}, {}, {}
        self._thread, self._numbers = _Thread(), count(1000)
        # By stream, the graph that it captures; by graph, its work and its user objects' flags.
        self.captures, self._work, self._flags = {}, {}, {}
        self.recording = None
        # Streams whose work never finishes, and the stream of each live event.
        self.busy, self.events = set(), {}
        # Each time that one stream was made to wait for another, as (earlier, later).
        self.waits = deque(maxlen=64)

    def __getattr__(self, name):
        """Types are the real ones. A call that is not mocked must not pass for one that worked."""
        if re.match("cu[A-Z]", name):
            raise AttributeError(f"the mock driver has no {name}")
        return getattr(real, name)

    def _succeed(self, *_):
        return _OK

    def _create(self, *_):
        return *_OK, next(self._numbers)

    cuCtxSynchronize = cuStreamSynchronize = cuStreamQuery = cuStreamDestroy = _succeed
    cuEventSynchronize = cuMemPoolSetAttribute = cuFuncSetAttribute = _succeed
    cuStreamCreate = cuMemPoolCreate = _create

    def cuInit(self, flags):
        return _OK if self.gpus else (Status.CUDA_ERROR_NO_DEVICE,)

    def cuDriverGetVersion(self):
        return *_OK, self.version

    def cuDeviceGetCount(self):
        return *_OK, self.gpus

    def cuDeviceGetName(self, length, index):
        return *_OK, self.name.encode()

    def cuDeviceGetAttribute(self, attribute, index):
        major, minor = parse_version(capability_of(self.name))
        values = {"MAJOR": major, "MINOR": minor, "SUPPORTED": self.pools}
        return *_OK, values[attribute.name.rpartition("_")[2]]

    # A context's handle is its GPU's index, plus one.
    def cuDevicePrimaryCtxRetain(self, index):
        return *_OK, index + 1

    def cuCtxGetCurrent(self):
        return *_OK, (self._thread.contexts or [0])[-1]

    def cuCtxGetDevice(self):
        context = self.cuCtxGetCurrent()[1]
        return (*_OK, context - 1) if context else (Status.CUDA_ERROR_INVALID_CONTEXT, None)

    def cuCtxSetCurrent(self, context):
        self._thread.contexts[-1:] = [context]
        return _OK

    def cuCtxPushCurrent(self, context):
        self._thread.contexts.append(context)
        return _OK

    def cuCtxPopCurrent(self):
        return *_OK, self._thread.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return *_OK, mode

    def _allocate(self, sizes, nbytes):
        status, index = self.cuCtxGetDevice()
        if status or nbytes > 2**40 or (self.full and sizes is self.live):
            return status or Status.CUDA_ERROR_OUT_OF_MEMORY, None
        block = HostMemory(nbytes)
        self._blocks[block.address], self._owners[block.address] = block, index
        sizes[block.address] = nbytes
        self.peak = max(self.peak, sum(list(self.live.values())))
        return *_OK, block.address

    def cuMemAlloc(self, nbytes):
        return self._allocate(self.live, nbytes)

    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        return self._allocate(self.live, nbytes)

    def cuMemHostAlloc(self, nbytes, flags):
        return self._allocate(self.pinned, nbytes)

    def cuMemFree(self, address, stream=0):
        for table in (self.live, self.pinned, self._owners, self._blocks):
            table.pop(address, None)
        return _OK

    cuMemFreeAsync = cuMemFreeHost = cuMemFree

    def cuMemGetInfo(self):
        return *_OK, self.free, 2**36

    def cuPointerGetAttribute(self, attribute, address):
        """Any address is taken for GPU 0's, so that tests can make up huge arrays."""
        return *_OK, self._owners.get(address, 0)

    def cuMemcpyHtoDAsync(self, dst, src, nbytes, stream):
        self.uploaded += nbytes
        return self.cuMemcpyDtoHAsync(dst, src, nbytes, stream)

    def cuMemcpyDtoHAsync(self, dst, src, nbytes, stream):
        ctypes.memmove(dst, src, nbytes)
        return _OK

    def cuModuleLoadData(self, path):
        return *_OK, ctypes.CDLL(path.decode())

    def cuModuleGetFunction(self, module, symbol):
        return *_OK, address_of(module[symbol.decode()])

    def cuStreamGetId(self, stream):
        assert self.version >= 12000
        return *_OK, stream

    def cuEventCreate(self, flags):
        self.events[event := next(self._numbers)] = None
        return *_OK, event

    def cuEventRecord(self, event, stream):
        self.events[event] = stream
        return _OK

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((self.events[event], stream))
        return _OK

    def cuEventQuery(self, event):
        return (Status.CUDA_ERROR_NOT_READY,) if self.events[event] in self.busy else _OK

    def cuEventDestroy(self, event):
        self.events.pop(event, None)
        return _OK

    def cuStreamBeginCapture(self, stream, mode=None):
        self.captures[stream], self._skipped = next(self._numbers), self._skip.value
        self._skip.value = 1
        return _OK

    def cuStreamEndCapture(self, stream):
        self._skip.value = self._skipped
        return *_OK, self.captures.pop(stream)

    def cuStreamIsCapturing(self, stream):
        return *_OK, int(stream in self.captures)

    def cuUserObjectCreate(self, flag, *_):
        return *_OK, flag

    def cuGraphRetainUserObject(self, graph, flag, *_):
        self._flags.setdefault(graph, []).append(flag)
        return _OK

    def cuGraphInstantiate(self, graph, flags):
        """The executable graph takes over the user objects."""
        self._work[-graph], self.recording = self.recording, None
        self._flags[-graph] = self._flags.pop(graph, [])
        return *_OK, -graph

    def cuGraphLaunch(self, graph, stream):
        self._work[graph](stream)
        return _OK

    def cuGraphDestroy(self, graph):
        self._work.pop(graph, None)
        for flag in self._flags.pop(graph, ()):
            ctypes.c_int64.from_address(flag).value = 1
        return _OK

    cuGraphExecDestroy = cuGraphDestroy


def _out(function, kind=ctypes.c_int64):
    """A mocked call as C has it: the result goes where its first argument points."""

    def call(place, *arguments):
        status, value = function(*arguments)
        kind.from_address(place).value = value
        return status

    return call


class MockLibrary:
    """The driver as ctypes and the C runtime see it: the mock, and standin.c for launches."""

    def __init__(self, mock, standin):
        def capture_info(stream, status, number, graph, *_):
            for place in (number, graph):
                ctypes.c_uint64.from_address(place).value = mock.captures[stream]
            return 0

        def status_of(function):
            return lambda *arguments: function(*arguments)[0]

        functions = {
            "cuCtxGetCurrent": (1, _out(mock.cuCtxGetCurrent)),
            "cuPointerGetAttribute": (3, _out(mock.cuPointerGetAttribute, ctypes.c_int)),
            "cuStreamIsCapturing": (2, lambda stream, place: _out(mock.cuStreamIsCapturing, ctypes.c_int)(place, stream)),
            "cuThreadExchangeStreamCaptureMode": (1, lambda mode: 0),
            "cuEventCreate": (2, _out(mock.cuEventCreate)),
            "cuEventRecord": (2, status_of(mock.cuEventRecord)),
            "cuStreamWaitEvent": (3, status_of(mock.cuStreamWaitEvent)),
            "cuEventQuery": (1, status_of(mock.cuEventQuery)),
            "cuEventDestroy_v2": (1, status_of(mock.cuEventDestroy)),
            "cuEventElapsedTime": (3, _out(lambda start, end: (0, 2.0), ctypes.c_float)),
            "cuStreamGetCaptureInfo_v2": (6, capture_info),
        }  # fmt: skip
        for name, (count_, function) in functions.items():
            setattr(
                self, name, ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count_)(function)
            )
        for name in (
            "cuLaunchKernel",
            "cuLaunchKernelEx",
            "cuMemsetD32Async",
            "cuTensorMapEncodeTiled",
        ):
            setattr(self, name, standin[name])

    def __getitem__(self, name):
        return getattr(self, name)
