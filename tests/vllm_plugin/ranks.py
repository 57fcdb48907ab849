"""Processes that stand for vLLM's tensor-parallel workers. Only they import vLLM, and they serve many tests."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # if it is unset, vLLM disables Triton and then fails to make a config
    "OMP_NUM_THREADS": "1",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def _prepare(environment):
    os.environ.update(environment)


def _call(module, function, *args, **kwargs):
    return getattr(import_module(f"tests.vllm_plugin.{module}"), function)(*args, **kwargs)


class Ranks:
    def __init__(self, count, folder, module, **variables):
        self.count, self._module = count, module
        environment = ENVIRONMENT | {"VLLM_CACHE_ROOT": str(folder / "cache")} | variables
        context = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, context, _prepare, (environment,)) for _ in range(count)]
        store = (folder / f"store-{module}-{count}").as_uri()
        self._gather([pool.submit(_call, module, "join", rank, count, store) for rank, pool in enumerate(self._pools)])

    def call(self, function, *args, **kwargs):
        """Run a function of the ranks' module on every rank, and return their results."""
        return self._gather([pool.submit(_call, self._module, function, *args, **kwargs) for pool in self._pools])

    def close(self):
        for pool in self._pools:
            pool.shutdown()

    @staticmethod
    def _gather(futures):
        return [future.result() for future in futures]
