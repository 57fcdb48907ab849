"""NVRTC, and the helper process that runs it.

The helper is this file run as a script, so it imports only the standard library. It forks once for each kernel: threads
that share one NVRTC wait for each other, and a precompiled header is valid only at the addresses where it was made.
"""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

Result = tuple[bytes, str, str]  # cubin, symbol, log; on failure only the log is filled

END_OF_PRECOMPILED = "#pragma nv_hdrstop\n"  # what precedes it in a kernel's text is parsed once for many kernels
KEPT_HEADERS = 4  # each takes about 110 MB
IDLE_SECONDS = 30  # then the helper exits, which frees them
HUNG_UP = (ConnectionError, EOFError, pickle.UnpicklingError)  # the other end of a socket is gone


class Nvrtc:
    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        # NVRTC opens this by name alone, which finds pip's copy only if it is loaded already.
        builtins = os.path.join(os.path.dirname(library), "libnvrtc-builtins.so.{}.{}".format(*self.version()))
        if os.path.exists(builtins):
            ctypes.CDLL(builtins)

    def version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def compile(self, text: str, entry: str, flags: Sequence[str]) -> Result:
        program, symbol = ctypes.c_void_p(), ctypes.c_char_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
        try:
            self._call("nvrtcAddNameExpression", program, entry.encode())
            options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
            status = self._library.nvrtcCompileProgram(program, len(flags), options)
            log = self._fetch("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status:
                return b"", "", log or self._library.nvrtcGetErrorString(status).decode()
            self._call("nvrtcGetLoweredName", program, entry.encode(), ctypes.byref(symbol))
            return self._fetch("nvrtcGetCUBIN", program), (symbol.value or b"").decode(), log
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, getter: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(getter + "Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        self._call(getter, program, data)
        return data.raw

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed with {self._library.nvrtcGetErrorString(status).decode()}")


class _Server:
    def __init__(self, nvrtc: Nvrtc, draft: str) -> None:
        self._nvrtc = nvrtc
        self._draft = draft  # where NVRTC writes a precompiled header
        self._headers: dict[tuple[str, ...], BinaryIO | None] = {}  # None for one that could not be made

    def serve(self, requests: socket.socket, parent: int) -> None:
        """Each request is a socket that brings a kernel and takes the result. Returns when idle or orphaned."""
        requests.sendall(b".")  # says that it has started
        idle_seconds = 0
        while idle_seconds < IDLE_SECONDS and os.getppid() == parent:
            if not select.select([requests], [], [], 1)[0]:
                idle_seconds = 0 if _has_children() else idle_seconds + 1
                continue
            idle_seconds = 0
            _, received, _, _ = socket.recv_fds(requests, 1, 1)
            if not received:
                return
            with contextlib.suppress(*HUNG_UP), socket.socket(fileno=received[0]) as caller:
                with caller.makefile("rb") as request:
                    text, entry, flags = pickle.load(request)
                self._answer(caller, text, entry, flags)

    def _answer(self, caller: socket.socket, text: str, entry: str, flags: list[str]) -> None:
        start, precompiles, _ = text.partition(END_OF_PRECOMPILED)
        key = (start, *flags)
        if precompiles and key not in self._headers:
            if len(self._headers) == KEPT_HEADERS:
                del self._headers[next(iter(self._headers))]
            self._headers[key] = self._precompile(start, flags)
        if header := self._headers.get(key):
            flags.append(f"--use-pch=/proc/self/fd/{header.fileno()}")
        if os.fork() == 0:
            try:
                caller.sendall(pickle.dumps(self._nvrtc.compile(text, entry, flags)))
            finally:
                os._exit(0)

    def _precompile(self, start: str, flags: list[str]) -> BinaryIO | None:
        """Without a header, as when the temporary folder is full, kernels only take longer."""
        text = start + END_OF_PRECOMPILED + "__global__ void nothing() {}"
        cubin, _, _ = self._nvrtc.compile(text, "nothing", [*flags, f"--create-pch={self._draft}"])
        header = self._take_draft()
        return header if cubin else None

    def _take_draft(self) -> BinaryIO | None:
        """Keeps the file open but removes its name, so that it disappears however this process ends."""
        try:
            with open(self._draft, "rb") as named:
                os.unlink(self._draft)
                return open(f"/proc/self/fd/{named.fileno()}", "rb")  # proves that NVRTC can open it this way too
        except OSError:
            return None


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    _, library, draft, parent = sys.argv
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that finished forks need no waiting for
    _Server(Nvrtc(library), draft).serve(socket.socket(fileno=sys.stdin.fileno()), int(parent))
    os.killpg(os.getpid(), signal.SIGKILL)  # this process and its forks
