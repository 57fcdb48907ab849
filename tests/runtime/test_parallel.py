"""Compiling in the background: its order, its limits, and how it ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from dqgemm.runtime import CompileError, Kernel, compile_ahead, compile_all, compile_kernel, cores, helper, parallel


def fill(index):
    return Kernel("fill.cuh", f"fill<{index}>")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def background(sandbox, monkeypatch):
    monkeypatch.setenv("DQGEMM_COMPILE_AHEAD", "1")
    monkeypatch.setattr(parallel, "usable_cores", lambda: 3)
    monkeypatch.setattr(parallel, "_background", parallel._Background())
    yield parallel._background
    wait_until(lambda: not parallel._background._threads)


def test_each_kernel_is_compiled_once_whoever_asks_first(sandbox, background):
    for _ in range(2):
        compile_ahead(map(fill, range(4)), "sm_80")
    assert compile_kernel(fill(3), "sm_80").symbol == "_Z4fillILi3EEvPi"
    wait_until(lambda: not background._threads)
    assert sandbox.builds == len(sandbox.entries()) == 4


def test_a_core_is_left_free_and_each_lists_likeliest_kernels_go_first(background, monkeypatch):
    order = []
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    monkeypatch.setattr(parallel, "compile_kernel", lambda kernel, arch: order.append(kernel))
    with background.paused:
        compile_ahead(map(fill, (0, 1, 2, 3)), "sm_80")
        compile_ahead(map(fill, (4, 3)), "sm_80")
        assert background._threads == 1
    wait_until(lambda: not background._threads)
    assert order == list(map(fill, (0, 4, 1, 3, 2)))


def test_a_failure_in_the_background_waits_for_a_call_that_needs_the_kernel(sandbox, background, capsys):
    absent = Kernel("fill.cuh", "absent")
    compile_ahead([absent, fill(0)], "sm_80")
    wait_until(lambda: not background._threads)
    assert (len(sandbox.entries()), capsys.readouterr().err) == (1, "")
    with pytest.raises(CompileError, match='"absent" is undefined'):
        compile_kernel(absent, "sm_80")


def test_the_switch(background, monkeypatch):
    monkeypatch.setenv("DQGEMM_COMPILE_AHEAD", "0")
    compile_ahead([fill(0)], "sm_80")
    assert not background._waiting and not background._started
    monkeypatch.setenv("DQGEMM_COMPILE_AHEAD", "off")
    with pytest.raises(ValueError, match="DQGEMM_COMPILE_AHEAD must be '0' or '1', not 'off'"):
        compile_ahead([fill(0)], "sm_80")


def test_compiling_can_be_forbidden(sandbox, monkeypatch):
    cached = compile_kernel(fill(0), "sm_80")
    sandbox.restart()
    monkeypatch.setenv("DQGEMM_COMPILE", "0")
    assert compile_kernel(fill(0), "sm_80") == cached
    with pytest.raises(CompileError, match="fill<1> was not precompiled for sm_80, and DQGEMM_COMPILE=0"):
        compile_kernel(fill(1), "sm_80")


@pytest.mark.parametrize(("is_terminal", "count"), [(True, "2/2"), (False, "Compiling 2 of")])
def test_progress_counts_only_what_is_missing(sandbox, capsys, monkeypatch, is_terminal, count):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    compile_kernel(fill(0), "sm_80")
    jobs = [(fill(index), "sm_80") for index in range(3)]
    compile_all(jobs, progress=True)
    shown = capsys.readouterr().err
    assert count in shown and "fill" not in shown and ("\r" in shown) == is_terminal
    compile_all(jobs, progress=True)
    assert capsys.readouterr().err == ""


def test_a_killed_helper_is_replaced(sandbox):
    compile_kernel(fill(0), "sm_80")
    os.killpg(helper._helper.process.pid, signal.SIGKILL)
    assert compile_kernel(fill(1), "sm_80").cubin


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_the_helper_starts_does_not_hold_it_up(sandbox, monkeypatch):
    """The fork is asked for just after Popen has made the pipe on which it waits."""
    has_pipe, make_pipe = threading.Event(), os.pipe

    def slow_pipe():
        ends = make_pipe()
        has_pipe.set()
        time.sleep(0.2)
        return ends

    monkeypatch.setattr(helper, "_helper", None)
    monkeypatch.setattr(os, "pipe", slow_pipe)
    threading.Thread(target=compile_kernel, args=(fill(0), "sm_80"), name="dqgemm-compile").start()
    has_pipe.wait()
    if (child := os.fork()) == 0:
        time.sleep(120)
        os._exit(0)
    try:
        wait_until(sandbox.entries)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@pytest.mark.parametrize("executable", [None, "", "false"])
def test_a_program_that_embeds_python_compiles_in_its_own_process(sandbox, monkeypatch, executable):
    monkeypatch.setattr(helper, "_helper", None)
    monkeypatch.setattr(sys, "executable", executable)
    assert compile_kernel(fill(0), "sm_80").symbol == "_Z4fillILi0EEvPi"
    assert helper._helper is None


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("", {}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(memberships, files, expected, tmp_path, monkeypatch):
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    assert cores.usable_cores() == expected


# The ENDLESS kernels include a named pipe that nobody writes to, so their compilers run until they are killed.
PROGRAM = """
import os, signal, sys
from pathlib import Path
from dqgemm.runtime import Kernel, compile_ahead, compile_all, compile_kernel, helper, parallel, toolchain

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
toolchain.SOURCES, parallel.usable_cores = Path(sys.argv[1]), lambda: 3
ENDLESS = [Kernel("endless.cuh", f"endless<{index}>") for index in range(9)]
compile_kernel(Kernel("fill.cuh", "fill<0>"), "sm_80")
compile_ahead(ENDLESS, "sm_80")
print(helper._helper.process.pid, flush=True)
ending = input()
if ending == "fork":
    if os.fork() == 0:
        compile_ahead([Kernel("fill.cuh", "fill<1>")], "sm_80")
        compile_all([(Kernel("fill.cuh", f"fill<{index}>"), "sm_80") for index in (1, 2)])
        print(helper._helper.process.pid, flush=True)
        os._exit(0)  # as a worker of multiprocessing ends, without atexit
    assert os.wait()[1] == 0
    compile_kernel(Kernel("fill.cuh", "fill<3>"), "sm_80")
elif ending == "wait":
    print("waiting", flush=True)
    compile_all((kernel, "sm_80") for kernel in ENDLESS)
"""


def live_processes(session):
    count = 0
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, own_session = status.read_text().rpartition(")")[2].split()[:4]
            count += state != "Z" and int(own_session) == session
    return count


@pytest.mark.parametrize(
    ("ending", "sent", "status"),
    [("exit", None, 0), ("fork", None, 0), ("wait", signal.SIGINT, -2), ("wait", signal.SIGKILL, -9)],
    ids=["exit", "fork", "ctrl-c", "kill"],
)
def test_a_program_ends_at_once_and_leaves_no_process_behind(sandbox, tmp_path, ending, sent, status):
    (sandbox.sources / "endless.cuh").write_text('#include "pipe"\n')
    os.mkfifo(sandbox.sources / "pipe")
    (temporary := tmp_path / "temporary").mkdir()
    environment = {**os.environ, "DQGEMM_COMPILE_AHEAD": "1", "TMPDIR": str(temporary)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, sandbox.sources]
    with subprocess.Popen(command, env=environment, text=True, **pipes) as program:
        try:
            helpers = [int(program.stdout.readline())]
            wait_until(lambda: live_processes(helpers[0]) == 3)  # the helper and two compilers
            print(ending, file=program.stdin, flush=True)
            if sent:
                assert program.stdout.readline() == "waiting\n"
                wait_until(lambda: live_processes(helpers[0]) > 3)
                program.send_signal(sent)
            output, errors = program.communicate(timeout=60)
        finally:
            program.kill()
    assert program.returncode == status, errors
    assert errors.endswith("KeyboardInterrupt\n") if sent == signal.SIGINT else errors == ""
    helpers += map(int, output.split())
    assert len(set(helpers)) == (2 if ending == "fork" else 1)
    wait_until(lambda: not any(map(live_processes, helpers)))
    assert not list(temporary.glob("dqgemm*"))
    assert len(sandbox.entries()) == (4 if ending == "fork" else 1)
