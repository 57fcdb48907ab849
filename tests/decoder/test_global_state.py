"""A Decoder shares its process: with a default device, with other threads, and with the garbage collector."""

import gc
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch

from dqgemm import Decoder
from dqgemm.decoder import graphs
from tests.decoder.models import padded, quantized
from tests.layers import BF16
from tests.runtime.green import green_context


def model_on(device, name="llama"):
    return quantized(name, device, BF16 if device == "cuda" else torch.float32)


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_the_default_device_plays_no_part(name, device, default):
    model, (ids, mask) = model_on(device, name), padded([5, 3], device)

    def generate():
        torch.manual_seed(1)
        return Decoder(model, 2, 64).generate(ids, 4, do_sample=True, attention_mask=mask, eos_token_id=[7, 8])

    with torch.device(default):
        got = generate()
    assert torch.equal(got, generate())


def test_sizes_may_be_tensors():
    model, ids = model_on("cpu"), padded([5, 5])[0]
    got = Decoder(model, torch.tensor(2), torch.tensor(64), kv_bits=torch.tensor(8)).generate(ids, torch.tensor(3))
    assert torch.equal(got, Decoder(model, 2, 64, kv_bits=8).generate(ids, 3))


def test_new_decoders_in_threads(device):
    """Each thread builds, captures, samples and drops Decoders while the others do."""
    model, ids = model_on(device), padded([5, 5], device)[0]
    expected = [Decoder(model, 2, 64).generate(ids[:rows], 5) for rows in (1, 2)]

    def work(_):
        decoder = Decoder(model, 2, 64)
        answers = [decoder.generate(ids[:rows], 5) for rows in (1, 2)]
        return all(map(torch.equal, answers, expected)) and decoder.generate(ids, 5, do_sample=True).shape == (2, 10)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(12 if device == "cuda" else 3)))


@pytest.mark.gpu
def test_an_old_decoder_may_be_collected_during_a_capture():
    model, ids = model_on("cuda"), padded([5, 5], "cuda")[0]
    old, new = [Decoder(model, 2, 64)], Decoder(model, 2, 64)
    expected, run_step = old[0].generate(ids, 5), new._runner._run_step

    def collecting_step(requests):
        if torch.cuda.is_current_stream_capturing():
            old.clear()
            gc.collect()
        run_step(requests)

    new._runner._run_step = collecting_step
    assert torch.equal(new.generate(ids, 5), expected) and not old


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["context", "stream"])
def test_in_a_green_context_steps_run_without_a_graph(through):
    model, ids = model_on("cuda"), padded([5, 5], "cuda")[0]
    expected, decoder = Decoder(model, 2, 64).generate(ids, 5), Decoder(model, 2, 64)
    with green_context(through, sms=32):
        tokens = decoder.generate(ids, 5)
    assert torch.equal(tokens, expected) and not decoder._runner.graphs.captured


def test_graphs_outlive_a_capture_and_their_streams_are_then_reused(monkeypatch):
    cuda, device = MagicMock(), torch.device("cuda", 0)
    cuda.CUDAGraph, cuda.stream = MagicMock, nullcontext
    cuda.mem_get_info.return_value, cuda.is_current_stream_capturing.return_value = (1 << 40, 1 << 40), False
    monkeypatch.setattr(graphs, "torch", MagicMock(cuda=cuda))
    monkeypatch.setattr(graphs, "in_green_context", lambda index: False)
    monkeypatch.setattr(graphs, "_spare_streams", defaultdict(list))
    monkeypatch.setattr(graphs, "_private_stream", lambda device: MagicMock(device=device))
    old, new, last = [graphs.StepGraphs(device)], graphs.StepGraphs(device), graphs.StepGraphs(device)
    old[0].run(lambda requests: None, 1)
    old_graphs, old_stream, gone, seen = old[0].captured, old[0]._stream, weakref.ref(old[0]), []

    def step(requests):
        if graphs.capture_lock.locked():
            old.clear()
            seen.append((gone(), len(old_graphs), gc.isenabled()))

    new.run(step, 1)
    assert seen == [(None, 1, False)] and not old_graphs and gc.isenabled()
    last.run(lambda requests: None, 1)
    assert last._stream is old_stream is not new._stream
