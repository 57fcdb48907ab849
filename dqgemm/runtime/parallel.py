"""Compiles many kernels at once: while the caller waits, or in the background before they are needed."""

import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue

from tqdm.auto import tqdm

from dqgemm.runtime.compiler import Job, compile_kernel, find_kernel, is_switched_on
from dqgemm.runtime.cores import usable_cores
from dqgemm.runtime.device import device_facts, load
from dqgemm.runtime.kernel import Compiled, Kernel

MOST_IN_BACKGROUND = 16  # each compiler takes a few hundred megabytes

logger = logging.getLogger("dqgemm")


class _Background:
    """Kernels that wait to be compiled, and threads that live while there are any."""

    def __init__(self) -> None:
        self.paused = threading.Lock()  # held by a caller that is using all the cores itself
        self._lock = threading.Lock()
        self._waiting: dict[Job, int] = {}  # each with its best place in any caller's list
        self._started: set[Job] = set()
        self._threads = 0

    def add(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for place, job in enumerate(jobs):
                if job not in self._started:
                    self._waiting[job] = min(place, self._waiting.get(job, place))
            if not self._waiting:
                return
            # One core is left for the model, or for a kernel that it needs now.
            for _ in range(min(len(self._waiting), usable_cores() - 1, MOST_IN_BACKGROUND) - self._threads):
                threading.Thread(target=self._work, name="dqgemm-compile", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while job := self._next():
            try:
                compile_kernel(*job)
            except Exception as error:  # a call that needs this kernel will try again, and raise
                logger.debug("could not compile %s ahead of need: %s", job[0].entry, error)

    def _next(self) -> Job | None:
        with self.paused, self._lock:
            if not self._waiting:
                self._threads -= 1
                return None
            job = min(self._waiting, key=self._waiting.__getitem__)
            del self._waiting[job]
            self._started.add(job)
            return job


_background = _Background()
os.register_at_fork(after_in_child=_background.__init__)  # type: ignore[misc]  # a child has none of the threads


def compiles_ahead() -> bool:
    """Whether dqgemm may, without being asked, compile kernels that no call has needed yet."""
    return is_switched_on("DQGEMM_COMPILE_AHEAD")


def compile_ahead(kernels: Iterable[Kernel], arch: str) -> None:
    """Starts to compile these kernels in the background, and returns at once. The likeliest should come first.

    A caller that needs one of them does not wait for its turn: compile_kernel starts it, or joins it if it has begun.
    """
    if compiles_ahead():
        _background.add((kernel, arch) for kernel in kernels)


def compile_all(jobs: Iterable[Job], workers: int | None = None, progress: bool = False) -> list[Compiled]:
    """compile_kernel for each job, in order, `workers` at a time (by default one for each usable core).

    With `progress`, a bar on standard error counts the kernels that have to be compiled, if there are any. A log
    gets one line instead.
    """
    jobs = list(jobs)
    if missing := [job for job in dict.fromkeys(jobs) if not find_kernel(*job)]:
        hidden = None if progress else True  # None keeps the bar out of files and pipes
        bar = tqdm(total=len(missing), desc="Compiling dqgemm's GPU kernels", unit="kernel", disable=hidden)
        if progress and bar.disable:
            print(f"Compiling {len(missing)} of dqgemm's GPU kernels", file=sys.stderr)
        with bar, _background.paused:
            _compile_in_threads(missing, workers or usable_cores(), bar.update)
    return [compile_kernel(*job) for job in jobs]


def _compile_in_threads(jobs: list[Job], workers: int, count_one: Callable[[], object]) -> None:
    """A failure or Ctrl-C ends it at once. An executor would first wait for the running jobs, even at Python's exit."""
    waiting, outcomes = deque(jobs), SimpleQueue[Exception | None]()

    def work() -> None:
        with suppress(IndexError):
            while job := waiting.popleft():
                try:
                    compile_kernel(*job)
                    outcomes.put(None)
                except Exception as error:
                    outcomes.put(error)

    try:
        for _ in range(min(workers, len(jobs))):
            threading.Thread(target=work, name="dqgemm-compile", daemon=True).start()
        for _ in jobs:
            if error := outcomes.get():
                raise error
            count_one()
    finally:
        waiting.clear()


def load_all(kernels: Iterable[Kernel], index: int, progress: bool = True) -> None:
    """Compiles the kernels if need be, and loads them on a GPU, so that no launch of theirs waits for either."""
    kernels, arch = list(kernels), device_facts(index).arch
    compile_all(((kernel, arch) for kernel in kernels), progress=progress)
    for kernel in kernels:
        load(kernel, index)  # type: ignore[arg-type]  # mypy takes a class for unhashable
