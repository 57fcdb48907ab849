"""The kernel that chooses tokens, against transformers' processors and torch.multinomial with the same seed."""

import pytest
import torch
from kernel_checks import BF16, F16, F32
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from dqgemm import Decoder
from dqgemm.decoder import generation
from dqgemm.decoder.sampler import Rules, Sampler, rules_of
from tests.decoder.models import padded, quantized
from tests.decoder.test_generate import Recorder, letters

PROCESSORS = {
    "penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
RULES = [
    Rules(False),
    Rules(False, penalty=1.7),
    Rules(True),
    Rules(True, top_k=1),
    Rules(True, temperature=30.0, top_k=200),
    Rules(True, top_k=10**6, top_p=0.9),
    Rules(True, top_p=0.0),
    Rules(True, penalty=0.6, top_p=0.3),
    Rules(True, min_p=0.2),
    Rules(True, 1.3, 0.7, 20, 0.8, 0.05),
]


def processors_of(rules):
    return [
        make(value) for name, make in PROCESSORS.items() if (value := getattr(rules, name)) != getattr(RULES[0], name)
    ]


@pytest.mark.parametrize("rules", RULES, ids=str)
def test_rules_are_read_from_the_processors(rules):
    assert rules_of(processors_of(rules), rules.do_sample) == rules


@pytest.mark.parametrize(
    "processors",
    [
        [TopPLogitsWarper(0.5), TopKLogitsWarper(3)],
        [TemperatureLogitsWarper(2.0), TemperatureLogitsWarper(2.0)],
        [TopPLogitsWarper(0.5, min_tokens_to_keep=2)],
        [TopKLogitsWarper(3, filter_value=-9.0)],
        [RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=3)],
        [TypicalLogitsWarper(0.5)],
        [type("Changed", (TopKLogitsWarper,), {})(3)],
    ],
    ids=["order", "twice", "tokens to keep", "filter", "prompt", "another kind", "subclass"],
)
def test_other_processors_have_no_rules(processors):
    assert rules_of(processors, True) is None


@pytest.mark.gpu
@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize(
    ("requests", "vocabulary", "dtype"),
    [(1, 151936, BF16), (7, 262145, BF16), (20, 50257, F16), (40, 32000, F32), (300, 333, BF16), (3, 1, F32)],
    ids=str,
)
def test_draws_transformers_tokens(rules, requests, vocabulary, dtype):
    """The logits range from flat to peaked, and from mostly tied to all different."""
    ids = torch.randint(vocabulary, (requests, vocabulary // 3 + 1), device="cuda")
    sampler = Sampler(rules, ids, vocabulary)
    for seed, (spread, offset, is_tied) in enumerate([(0.1, 0, 0), (1, -9, 0), (4, 0, 0), (1, 0, 1), (3, 5, 1)] * 2):
        logits = spread * torch.randn(requests, vocabulary, device="cuda") + offset
        logits = (logits.round() if is_tied else logits).to(dtype)
        logits[:, 1::7] = -torch.inf
        scores = logits.float()
        for processor in processors_of(rules):
            scores = processor(ids, scores)
        torch.manual_seed(seed)
        expected = scores.softmax(-1).multinomial(1)[:, 0] if rules.do_sample else scores.argmax(-1)
        torch.manual_seed(seed)
        sampler.tokens.fill_(-5), sampler.host_tokens.fill_(-5)
        assert sampler(logits).tolist() == sampler.on_host().tolist() == expected.tolist()
        ids = torch.cat([ids, expected[:, None]], 1)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_draw_from_broken_logits_is_refused_and_greedy_follows_argmax(bad):
    logits = torch.randn(3, 50_000, device="cuda")
    logits[1, 40_000] = bad
    greedy, drawing = (Sampler(rules, padded([2] * 3, "cuda")[0], 50_000) for rules in (RULES[0], RULES[-1]))
    assert torch.equal(greedy(logits), logits.argmax(-1))
    assert drawing(logits).min() >= 0
    with pytest.raises(RuntimeError, match="request 1: its scores are NaN"):
        drawing.on_host()


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"do_sample": True, "eos_token_id": list(range(20, 60)), "pad_token_id": -1},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1, "num_return_sequences": 2},
        {"do_sample": True, "stop_strings": list("abcdefghijklmnopqrstuvwxyz"), "tokenizer": letters()},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_generate_gives_the_same_with_the_kernel_as_without(settings, fused, monkeypatch):
    model, (prompts, mask) = quantized("llama", "cuda", BF16), padded([12, 3, 7])
    model.model.layers[0].mlp.down_proj.batch_invariant = not fused
    decoder, outputs = Decoder(model, 6, 42), {"return_dict_in_generate": True, "output_logits": True}

    def run():
        torch.manual_seed(1)
        streamer = Recorder()
        result = decoder.generate(prompts, 30, attention_mask=mask, streamer=streamer, **settings, **outputs)
        return result.sequences.device, result.sequences.tolist(), torch.stack(result.logits).tolist(), vars(streamer)

    with monkeypatch.context() as patch:
        patch.setattr(generation.Answers, "extending", None)
        with_the_kernel = run()
    monkeypatch.setattr(generation, "rules_of", lambda *_: None)
    assert with_the_kernel == run()
