"""The few calls of CUDA's runtime that the hang watch makes, from a thread of its own.

torch's own calls do not serve there. They hold the GIL, and one from another thread breaks a graph capture.
"""

import ctypes
import sys

import torch

_SUCCESS = 0
_NOT_READY = 600
_RELAXED_CAPTURE_MODE = 2
_WITHOUT_TIMING = 2
_DEFAULT_STREAM = None


class CudaFailure(Exception):
    """The runtime cannot be reached, or has answered with an error."""


class CudaRuntime:
    """Calls CUDA's runtime through ctypes.

    Make it on the thread that uses it. Any call may block for as long as the GPU is stuck.
    """

    def __init__(self, device_index: int) -> None:
        major_version = str(torch.version.cuda).partition(".")[0]
        try:  # torch has loaded it already, and on Linux with its names in view.
            self._library = ctypes.CDLL(f"cudart64_{major_version}.dll" if sys.platform == "win32" else None)
        except OSError as error:
            raise CudaFailure from error
        # In this mode, the thread's calls leave another thread's graph capture alone.
        self._call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))
        self._call("cudaSetDevice", device_index)  # Or the next call would make a context on card 0.
        self._own_event = ctypes.c_void_p()

    def has_passed(self, event: torch.cuda.Event) -> bool:
        return self._call("cudaEventQuery", ctypes.c_void_p(event.cuda_event)) == _SUCCESS

    def queue_own_event(self) -> None:
        """Puts an event behind the default stream's work. Blocks while the launch queue is full."""
        # This fails, and does no harm, while a capture forbids the use of the default stream.
        self._call("cudaStreamIsCapturing", _DEFAULT_STREAM, ctypes.byref(ctypes.c_int()))
        if not self._own_event:
            self._call("cudaEventCreateWithFlags", ctypes.byref(self._own_event), _WITHOUT_TIMING)
        self._call("cudaEventRecord", self._own_event, _DEFAULT_STREAM)

    def has_own_event_passed(self) -> bool:
        return not self._own_event or self._call("cudaEventQuery", self._own_event) == _SUCCESS

    def close(self) -> None:
        if self._own_event:
            self._library.cudaEventDestroy(self._own_event)

    def _call(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name, None)
        if function is None:  # As under ROCm.
            raise CudaFailure(name)
        code: int = function(*arguments)
        if code not in (_SUCCESS, _NOT_READY):
            raise CudaFailure(f"{name} gave {code}")
        return code
