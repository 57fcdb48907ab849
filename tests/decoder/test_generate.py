import gc
import re

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import BPE
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedTokenizerFast,
    StoppingCriteria,
    StoppingCriteriaList,
)

from dqgemm import Decoder
from tests.decoder.models import VOCABULARY, padded, quantized
from tests.layers import BF16


class Recorder:
    def __init__(self):
        self.pieces, self.ended = [], 0

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.ended += 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5},
        {"eos_token_id": list(range(20, 60))},
        {"eos_token_id": list(range(20, 60)), "pad_token_id": 0},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 10},
        {"do_sample": True, "top_k": 0, "top_p": 0.6},
        {"do_sample": True, "min_p": 0.3, "repetition_penalty": 1.2},
        {"do_sample": True, "typical_p": 0.5, "num_return_sequences": 2},
        {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(100)), "use_cache": False},
        {"eos_token_id": list(range(15, VOCABULARY)), "min_new_tokens": 5, "no_repeat_ngram_size": 1},
    ],
    ids=lambda settings: ",".join(settings),
)
@pytest.mark.parametrize("stored", [False, True])
def test_generates_and_streams_what_transformers_does(settings, stored):
    model, (prompts, mask) = quantized(), padded([12, 3, 7])
    prompts = prompts.where(mask > 0, prompts[:, -1:])  # some releases of transformers penalize padding too
    arguments = {"attention_mask": mask, "max_new_tokens": 30, "do_sample": False} | settings
    if stored:
        model.generation_config.update(**settings)
        arguments = {name: value for name, value in arguments.items() if name not in settings or name == "do_sample"}
    results = []
    for generator in (model, Decoder(model, 6, 42)):
        torch.manual_seed(1)
        streamer = Recorder()
        results.append((generator.generate(prompts, streamer=streamer, **arguments).tolist(), vars(streamer)))
    assert results[0] == results[1]
    assert (len(results[1][0][0]) < 42) == ("eos_token_id" in settings)


class Doubling(LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, input_ids[:, -3:-2], 2 * scores.gather(1, input_ids[:, -3:-2]))


class EndsInAMultipleOfFive(StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] % 5 == 0


def letters():
    words = Tokenizer(BPE({chr(ord("a") + token): token for token in range(VOCABULARY)}, []))
    words.decoder = Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=words)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"max_length": 20},
        lambda: {"generation_config": GenerationConfig(do_sample=True, top_k=5, max_new_tokens=7)},
        lambda: {"generation_config": GenerationConfig(repetition_penalty=3.0, max_length=30), "max_length": 25},
        lambda: {"max_new_tokens": 9, "logits_processor": LogitsProcessorList([Doubling()])},
        lambda: {"max_new_tokens": 30, "stopping_criteria": StoppingCriteriaList([EndsInAMultipleOfFive()])},
        lambda: {"max_new_tokens": 9, "prefix_allowed_tokens_fn": lambda row, ids: [row + 1, len(ids)]},
        lambda: {"max_new_tokens": 30, "stop_strings": list("abcdefghijklmnopqrstuvwxyz"), "tokenizer": letters()},
    ],
    ids=["max_length", "config", "config and length", "processor", "criterion", "allowed tokens", "stop strings"],
)
def test_takes_transformers_arguments_and_returns_its_scores(arguments):
    model, (prompts, mask) = quantized(), padded([12, 3, 7])
    prompts, results = prompts.where(mask > 0, prompts[:, -1:]), []
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    for generator in (model, Decoder(model, 3, 42)):
        torch.manual_seed(1)
        results.append(generator.generate(prompts, attention_mask=mask, **arguments(), **outputs))
    expected, got = results
    assert torch.equal(got.sequences, expected.sequences) and got.sequences.shape[1] < 42
    torch.testing.assert_close((got.scores, got.logits), (expected.scores, expected.logits), rtol=0, atol=2e-4)


def test_settings_may_be_integers_tensors_or_empty():
    decoder, (prompt, _) = Decoder(quantized(), 1, 32), padded([3])
    results = []
    for two, stops, pad in [(2.0, None, 0), (2, [], torch.tensor(0)), (torch.tensor(2), torch.tensor([-1]), 0)]:
        torch.manual_seed(1)
        settings = {"temperature": two, "repetition_penalty": two, "eos_token_id": stops, "pad_token_id": pad}
        results.append(decoder.generate(prompt, 8, True, **settings).tolist())
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("name", ["bad_words_ids", "sequence_bias", "stop_strings", "forced_eos_token_id"])
def test_an_empty_list_asks_for_nothing(name):
    decoder, (prompt, _) = Decoder(quantized(), 1, 8), padded([3])
    expected = decoder.generate(prompt, 4)
    assert torch.equal(decoder.generate(prompt, 4, **{name: []}), expected)
    setattr(decoder.model.generation_config, name, [])
    assert torch.equal(decoder.generate(prompt, 4), expected)


def test_a_models_wish_for_hidden_states_matters_only_where_they_would_be_returned():
    decoder, (prompt, _) = Decoder(quantized(), 1, 8), padded([3])
    expected = decoder.generate(prompt, 4)
    decoder.model.generation_config.output_hidden_states = True
    assert torch.equal(decoder.generate(prompt, 4), expected)
    with pytest.raises(NotImplementedError, match="pass output_hidden_states=None"):
        decoder.generate(prompt, 4, return_dict_in_generate=True)


def test_the_length_and_the_mode_do_not_come_from_the_model():
    decoder, (prompt, _) = Decoder(quantized(), 1, 80), padded([3])
    greedy = decoder.generate(prompt)
    decoder.model.generation_config.update(do_sample=True, max_new_tokens=5, max_length=4)
    assert greedy.shape == (1, 67) and torch.equal(decoder.generate(prompt), greedy)


def test_stop_tokens_and_sampling_on_any_device(device):
    decoder, (prompts, mask) = Decoder(quantized("llama", device, BF16), 2, 64), padded([6, 2])
    greedy = decoder.generate(prompts, 20, attention_mask=mask)
    assert torch.equal(decoder.generate(prompts, 20, True, attention_mask=mask, top_p=1e-6)[:, :7], greedy[:, :7])
    assert not torch.equal(decoder.generate(prompts, 20, True, attention_mask=mask), greedy)
    stops, streamer = greedy[:, 9].tolist(), Recorder()
    stopped = decoder.generate(prompts, 20, attention_mask=mask, eos_token_id=stops, pad_token_id=0, streamer=streamer)
    assert 6 < stopped.shape[1] <= 10 and ((stopped == greedy[:, : stopped.shape[1]]) | (stopped == 0)).all()
    assert streamer.pieces[1:] == stopped[:, 6:].T.tolist()


def test_padding_is_not_penalized_as_a_repetition():
    decoder, (prompt, _) = Decoder(quantized(), 1, 32), padded([5])
    alone = decoder.generate(prompt, 8, repetition_penalty=9.0)
    padded_with_the_answer, mask = alone.roll(8, 1), (torch.arange(13) >= 8)[None]
    together = decoder.generate(padded_with_the_answer, 8, attention_mask=mask, repetition_penalty=9.0)
    assert torch.equal(together[:, 8:], alone)


def test_the_pad_token_need_not_be_in_the_vocabulary():
    decoder, (prompts, _) = Decoder(quantized(), 2, 32), padded([4, 4])
    first = int(decoder.generate(prompts, 1, repetition_penalty=2.0)[0, -1])
    result = decoder.generate(prompts, 3, repetition_penalty=2.0, eos_token_id=first, pad_token_id=-1)
    assert result[0, 4:].tolist() == [first, -1, -1]


def test_the_pad_token_marks_padding_where_no_mask_is_given():
    decoder, (prompts, mask) = Decoder(quantized(), 2, 32), padded([9, 2])
    masked = decoder.generate(prompts, 8, attention_mask=mask)
    assert torch.equal(decoder.generate(prompts, 8, pad_token_id=0), masked)
    assert not torch.equal(decoder.generate(prompts, 8), masked)


def test_ten_thousand_steps_grow_no_memory(device):
    decoder = Decoder(quantized("llama", device, BF16, num_hidden_layers=1), 2, 128)

    def memory_after(calls):
        for call in range(calls):
            decoder.generate(padded([1 + call % 27] * (1 + call % 2))[0], 101, do_sample=call % 3 == 0)
        gc.collect()
        tensors = sum(type(found) is torch.Tensor for found in gc.get_objects())
        return tensors, *((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if device == "cuda" else ())

    assert memory_after(4) == memory_after(100)


IDS = torch.ones(2, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda d: Decoder(d.model, 0, 8), ValueError, "max_batch"),
        (lambda d: Decoder(d.model, 1, 8.0), TypeError, "max_length"),
        (lambda d: Decoder(d.model, 1, 8, kv_bits=3), ValueError, "kv_bits"),
        (lambda d: d.generate(IDS, 5), ValueError, "4 tokens and 5 new ones exceed max_length=8"),
        (lambda d: d.generate(IDS, 0), ValueError, "max_new_tokens"),
        (lambda d: d.generate(IDS.repeat(2, 1), 1), ValueError, "max_batch=2"),
        (lambda d: d.generate(IDS[0], 1), ValueError, "input_ids must have shape"),
        (lambda d: d.generate(IDS.tolist(), 1), TypeError, "input_ids must be a tensor"),
        (lambda d: d.generate(IDS.float(), 1), TypeError, "input_ids must be int32 or int64"),
        (lambda d: d.generate(IDS * VOCABULARY, 1), ValueError, "input_ids holds 300"),
        (lambda d: d.generate(IDS[:, :0], 1), ValueError, "request 0 is empty"),
        (lambda d: d.generate(IDS, 1, attention_mask=IDS[:, 1:]), ValueError, "attention_mask"),
        (lambda d: d.generate(IDS, 1, num_beams=2), NotImplementedError, "num_beams=2"),
        (lambda d: d.generate(IDS, 1, pixel_values=IDS), NotImplementedError, "pixel_values"),
        (lambda d: d.generate(IDS, 1, output_attentions=True), NotImplementedError, "output_attentions=True"),
        (lambda d: d.generate(IDS, 1, stop_strings="a"), ValueError, "pass tokenizer="),
        (lambda d: d.generate(IDS, max_length=4), ValueError, "max_length"),
        (lambda d: d.generate(IDS, 1, True, num_return_sequences=2), ValueError, "max_batch=2"),
        (lambda d: d.generate(IDS, 1, temprature=2), NotImplementedError, "temprature"),
        (lambda d: d.generate(IDS, 1, True, temperature=0), ValueError, "temperature"),
        (lambda d: d.generate(IDS, 1, True, top_p=2), ValueError, "top_p"),
        (lambda d: d.step(IDS[0]), ValueError, "tokens must have shape [2]"),
        (lambda d: d.step(-IDS[:, 0]), ValueError, "tokens holds -1"),
    ],
)
def test_bad_input_is_named_and_the_batch_goes_on(call, error, named):
    decoder = Decoder(quantized(), 2, 8)
    decoder.prefill(IDS)
    with pytest.raises(error, match=re.escape(named)):
        call(decoder)
    torch.testing.assert_close(decoder.step(IDS[:, 0]), decoder.prefill(torch.ones(2, 5, dtype=torch.int32)))


def test_steps_need_a_batch_and_room():
    decoder = Decoder(quantized(), 2, 5)
    with pytest.raises(RuntimeError, match="call prefill first"):
        decoder.step(IDS[:, 0])
    decoder.prefill(IDS)
    decoder.step(IDS[:, 0])
    with pytest.raises(ValueError, match="max_length=5"):
        decoder.step(IDS[:, 0])


def test_a_stored_setting_that_is_not_implemented_can_be_turned_off():
    decoder = Decoder(quantized(), 2, 8)
    decoder.model.generation_config.num_beams = 2
    with pytest.raises(NotImplementedError, match="pass num_beams=None"):
        decoder.generate(IDS, 1)
    assert decoder.generate(IDS, 1, num_beams=None).shape == (2, 5)


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        ("config", "max_length", 5),
        ("config", "repetition_penalty", 9.0),
        ("generation_config", "dola_layers", "high"),
        ("generation_config", "token_healing", True),
        ("generation_config", "force_words_ids", [[3]]),
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_stored_settings_that_release_0_1_ignored_only_warn(holder, name, value, fused):
    model = quantized()
    model.model.layers[0].mlp.down_proj.batch_invariant = not fused
    expected = Decoder(model, 2, 8).generate(IDS, 4)
    setattr(getattr(model, holder), name, value)
    decoder = Decoder(model, 2, 8)
    with pytest.warns(UserWarning, match=f"ignores {name}") as caught:
        assert torch.equal(decoder.generate(IDS, 4), expected)
    assert caught[0].filename == __file__
    assert decoder.is_fused == fused and getattr(getattr(model, holder), name) == value


def test_a_call_that_asks_for_such_a_setting_is_refused():
    with pytest.raises(NotImplementedError, match="dola_layers=high"):
        Decoder(quantized(), 2, 8).generate(IDS, 1, dola_layers="high")
