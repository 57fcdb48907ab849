import threading

import pytest

from dqgemm.runtime import cache, compiler, helper, sources, toolchain


class Sandbox:
    """The compiler with its own sources and cache, counting the kernels that this process has compiled."""

    def __init__(self, root):
        self.sources, self.cache, self.prebuilt = root / "sources", root / "cache" / "kernels", root / "prebuilt"
        self.builds = 0
        self.sources.mkdir()
        (self.sources / "value.cuh").write_text("constexpr int kValue = 1;\n")
        (self.sources / "fill.cuh").write_text(
            '#include "value.cuh"\ntemplate <int kIndex> __global__ void fill(int* out) { out[kIndex] = kValue; }\n'
        )

    def restart(self):
        """Forgets what a new process would not know."""
        compiler._in_memory.clear()
        for module in (cache, sources, toolchain):
            for function in vars(module).values():
                if hasattr(function, "cache_clear"):
                    function.cache_clear()

    def entries(self):
        return sorted(self.cache.glob("*" + cache.SUFFIX))


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    sandbox, run = Sandbox(tmp_path), helper.run

    def counted(*arguments):
        sandbox.builds += 1
        return run(*arguments)

    monkeypatch.setenv("DQGEMM_CACHE_DIR", str(sandbox.cache.parent))
    monkeypatch.setattr(toolchain, "SOURCES", sandbox.sources)
    monkeypatch.setattr(compiler, "PREBUILT", sandbox.prebuilt)
    monkeypatch.setattr(compiler, "_in_memory", {})
    monkeypatch.setattr(helper, "run", counted)
    yield sandbox
    for thread in threading.enumerate():  # a failed compile_all leaves its other jobs to finish
        if thread.name == "dqgemm-compile":
            thread.join()
    sandbox.restart()
