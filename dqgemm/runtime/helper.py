"""Hands kernels to the helper process of nvrtc.py, which starts on demand and never outlives this one."""

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

from dqgemm.runtime import nvrtc, toolchain


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)  # the application may have set a default
    return ends


class _Helper:
    def __init__(self) -> None:
        self.requests, theirs = _socket_pair()
        self.draft = Path(tempfile.gettempdir(), f"dqgemm-{uuid.uuid4().hex}.pch")
        script = [nvrtc.__file__, str(toolchain.find_compiler().library), str(self.draft), str(os.getpid())]
        with theirs:  # in a session of its own, Ctrl-C does not reach it
            self.process = subprocess.Popen(
                [sys.executable or "", "-I", "-S", *script], stdin=theirs.fileno(), start_new_session=True, umask=0o077
            )
        threading.Thread(target=self.process.wait, name="dqgemm-helper", daemon=True).start()
        if not self.requests.recv(1):
            raise OSError(f"{sys.executable} did not run {nvrtc.__file__}")

    def run(self, request: bytes) -> nvrtc.Result:
        ours, theirs = _socket_pair()
        with ours, ours.makefile("rb") as reply:
            with theirs:
                socket.send_fds(self.requests, [b"."], [theirs.fileno()])
            ours.sendall(request)
            return pickle.load(reply)


_lock = threading.Lock()
_helper: _Helper | None = None
_exiting = False


def run(text: str, entry: str, flags: list[str]) -> nvrtc.Result:
    """Compiles one kernel. Calls from several threads run in parallel."""
    global _helper
    request, failed = pickle.dumps((text, entry, flags)), None
    for _ in range(2):  # the helper may have just exited for lack of work, or been killed
        with _lock:
            if _exiting:
                return b"", "", "Python is exiting"
            if _helper is None or _helper is failed or _helper.process.returncode is not None:
                try:
                    _helper = _Helper()
                except OSError:  # a program that embeds Python may have no interpreter to start
                    return nvrtc.Nvrtc(str(toolchain.find_compiler().library)).compile(text, entry, flags)
            helper = _helper
        try:
            return helper.run(request)
        except nvrtc.HUNG_UP:
            failed = helper
    return b"", "", "the compiler's process died, perhaps for lack of memory"


@atexit.register
def _stop() -> None:
    global _exiting
    with _lock:
        _exiting = True
        if _helper and _helper.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(_helper.process.pid, signal.SIGKILL)
            _helper.process.wait()
            _helper.draft.unlink(missing_ok=True)


def _leave_to_parent() -> None:
    global _helper
    if _helper:
        _helper.requests.close()
    _helper = None
    _lock.release()


# A fork waits while the helper starts. Otherwise the child would keep a pipe open whose end Popen is waiting for.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_leave_to_parent)
