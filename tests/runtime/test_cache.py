import errno
import multiprocessing
import os
import signal
import stat
from pathlib import Path

import pytest
from filelock import FileLock

from dqgemm.runtime import Compiled, Kernel, cache, compile_kernel, helper

FILL = Kernel("fill.cuh", "fill<0>")
SAMPLE = Compiled(b"\x7fELF\0\0\n\xff", "symbol", "two\nlines", "13.0")
FORK = multiprocessing.get_context("fork")
FORKS = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def never():
    raise AssertionError("should have been cached")


def test_default_folder(monkeypatch):
    monkeypatch.delenv("DQGEMM_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/someone")
    assert cache.folder() == Path("/home/someone/.cache/dqgemm/kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert cache.folder() == Path("/scratch/dqgemm/kernels")


def test_round_trip_in_a_private_folder(sandbox):
    cache.get_or_build("key", lambda: SAMPLE)
    assert cache.get_or_build("key", never) == SAMPLE
    assert stat.S_IMODE(sandbox.cache.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"x", lambda data: bytes(len(data))],
    ids=["empty", "truncated", "changed", "zeroed"],
)
def test_damaged_entry_is_rebuilt(sandbox, caplog, damage):
    cache.get_or_build("key", lambda: SAMPLE)
    (entry,) = sandbox.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get_or_build("key", lambda: SAMPLE) == SAMPLE
    assert cache.get_or_build("key", never) == SAMPLE
    assert caplog.text.count("ignoring the damaged") == 1


def test_entry_under_another_name_is_refused(sandbox):
    cache.get_or_build("key", lambda: SAMPLE)
    sandbox.entries()[0].rename(sandbox.cache / f"other{cache.SUFFIX}")
    assert cache.read(sandbox.cache, "other") is None


def test_folder_that_others_can_write_is_not_used(sandbox, caplog):
    cache.get_or_build("key", lambda: SAMPLE._replace(symbol="on disk"))
    sandbox.cache.chmod(0o777)
    assert cache.get_or_build("key", lambda: SAMPLE) == SAMPLE
    assert "other users can write" in caplog.text


def test_folder_that_cannot_be_created(sandbox, caplog):
    sandbox.cache.parent.write_text("a file is in the way")
    for entry in ("fill<0>", "fill<1>", "fill<0>"):
        compile_kernel(FILL._replace(entry=entry), "sm_80")
    assert sandbox.builds == 2
    assert caplog.text.count("in memory only") == 1


def test_read_only_folder_is_read_and_new_kernels_stay_in_memory(sandbox, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    compile_kernel(FILL, "sm_80")
    sandbox.restart()
    monkeypatch.setattr(Path, "write_bytes", refuse)  # permissions would not stop root
    monkeypatch.setattr(FileLock, "acquire", refuse)
    for arch in ("sm_80", "sm_86", "sm_86"):
        compile_kernel(FILL, arch)
    assert (sandbox.builds, len(sandbox.entries())) == (2, 1)
    assert "Read-only file system" in caplog.text


@FORKS
def test_of_sixteen_processes_on_a_cold_cache_one_compiles(sandbox):
    ready, results = FORK.Barrier(16), FORK.Queue()

    def work():
        ready.wait()
        results.put((compile_kernel(FILL, "sm_80"), sandbox.builds))

    processes = [FORK.Process(target=work, daemon=True) for _ in range(ready.parties)]
    for process in processes:
        process.start()
    compiled, builds = zip(*(results.get(timeout=120) for _ in processes), strict=True)
    for process in processes:
        process.join()
    assert sum(builds) == 1
    assert set(compiled) == {compile_kernel(FILL, "sm_80")}
    assert (sandbox.builds, len(sandbox.entries())) == (0, 1)
    assert not list(sandbox.cache.glob("*.draft"))


@FORKS
@pytest.mark.parametrize("step", [(helper, "run"), (Path, "replace")], ids=["compiling", "publishing"])
def test_a_killed_builder_leaves_no_entry_and_blocks_nobody(sandbox, monkeypatch, step):
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_SECONDS", -1)  # wait for ever
    reached = FORK.Event()

    def stall(*arguments):
        reached.set()
        signal.pause()

    def work():
        setattr(*step, stall)
        compile_kernel(FILL, "sm_80")

    process = FORK.Process(target=work, daemon=True)
    process.start()
    assert reached.wait(120)
    process.kill()
    process.join()
    assert (process.exitcode, sandbox.entries()) == (-signal.SIGKILL, [])
    assert compile_kernel(FILL, "sm_80").cubin.startswith(b"\x7fELF")
    assert (sandbox.builds, len(sandbox.entries())) == (1, 1)


def test_a_lock_that_is_never_released_is_passed_by(sandbox, monkeypatch):
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_SECONDS", 0.05)
    with FileLock(cache.prepare() / "key.lock"):
        assert cache.get_or_build("key", lambda: SAMPLE) == SAMPLE
    assert cache.get_or_build("key", never) == SAMPLE
