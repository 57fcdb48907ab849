"""A Decoder's CUDA graphs, captured and destroyed so that Decoders in other threads are not disturbed."""

import ctypes
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dqgemm.runtime import in_green_context

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: work on the default stream does not invalidate the stream's capture
SCARCE_BYTES = 1 << 30  # of free GPU memory

# PyTorch allows one capture at a time, during which no other thread may draw from the GPU's random generator.
capture_lock = threading.Lock()

_Graphs = dict[int, torch.cuda.CUDAGraph]
_retired: list[tuple[_Graphs, torch.cuda.Stream]] = []  # of Decoders that were collected during a capture
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class StepGraphs:
    """A graph of the decode step for each batch size. They share one memory pool. The device must be current."""

    def __init__(self, device: torch.device) -> None:
        self.captured: _Graphs = {}
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream: torch.cuda.Stream | None = None

    def run(self, step: Callable[[int], None], requests: int) -> None:
        """Replays step(requests). The first time, it runs the step, which loads its kernels, and then captures it."""
        if in_green_context(self._device.index):  # a graph would run on the SMs of the stream that captured it
            step(requests)
            return
        if requests in self.captured:
            self.captured[requests].replay()
            return
        step(requests)
        with capture_lock:
            try:
                self.captured[requests] = self._capture(step, requests)
            finally:
                _destroy_retired()

    def _capture(self, step: Callable[[int], None], requests: int) -> torch.cuda.CUDAGraph:
        """torch.cuda.graph would synchronize the whole device, which is an error while any thread captures."""
        if self._stream is None:
            spare = _spare_streams[self._device]
            self._stream = spare.pop() if spare else _private_stream(self._device)
            weakref.finalize(self, _retire, self.captured, self._stream).atexit = False
        if torch.cuda.mem_get_info()[0] < SCARCE_BYTES:
            torch.cuda.empty_cache()  # the graph's pool cannot use cached memory, nor free it during the capture
        graph, callers = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(callers)  # capture_begin resets the state that graphs draw random numbers from
        with _garbage_collection_paused(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                step(requests)
            finally:
                graph.capture_end()
        callers.wait_stream(self._stream)
        return graph


def _private_stream(device: torch.device) -> torch.cuda.Stream:
    """torch.cuda.Stream hands the same 32 streams out in turn, so it may give one that has another user.

    That user's work would be captured, and two Decoders' graphs would share the stream's cuBLAS workspace.
    """
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), NON_BLOCKING):
        raise RuntimeError(f"cannot create a stream on {device} to capture a CUDA graph: driver error {status}")
    return torch.cuda.ExternalStream(handle.value, device)


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """A collection could destroy someone's CUDA graph or event in this thread, which would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _retire(graphs: _Graphs, stream: torch.cuda.Stream) -> None:
    """Destroys a collected Decoder's graphs: now, or if a capture is under way, after a later one."""
    _retired.append((graphs, stream))
    if not torch.cuda.is_current_stream_capturing() and capture_lock.acquire(blocking=False):
        try:
            _destroy_retired()
        finally:
            capture_lock.release()


def _destroy_retired() -> None:
    while _retired:
        graphs, stream = _retired.pop()
        graphs.clear()
        _spare_streams[stream.device].append(stream)
