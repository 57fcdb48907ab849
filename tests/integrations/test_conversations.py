"""Conversations as calibration: from lists, from JSON Lines files, and written by the model."""

import json

import pytest
import tokenizers
import torch
import transformers

import dqgemm
from bench import answers
from dqgemm.convert.samples import calibration_batches
from dqgemm.integrations.calibration import calibration_tokens
from tests.checkpoints import writers as w
from tests.layers import assert_same_state

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('no ' + m.role) }}{% endif %}"
    "{{ '<' + m.role[0] + m.content + '>' }}{% endfor %}{% if add_generation_prompt %}<a{% endif %}"
)
CHAT = [{"role": "user", "content": "café"}, {"role": "assistant", "content": "no"}]
SPELLED, LINE = "<ucafé><ano>", json.dumps({"messages": CHAT}, ensure_ascii=False)


@pytest.fixture
def tokenizer():
    """One token for each character, with < and > as the special ones. It starts plain text with ^."""
    vocabulary = {character: index for index, character in enumerate("?^><éabcdefghijklmnopqrstuvwxyz")}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="^ $A", special_tokens=[("^", 1)])
    inner.decoder = tokenizers.decoders.Fuse()
    special = {"bos_token": "^", "eos_token": ">", "extra_special_tokens": ["<"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)


def read(source, tokenizer, **options):
    return [tokenizer.decode(sample) for sample in calibration_tokens(source, tokenizer, **options)]


def test_conversations_go_through_the_template_and_text_does_not(tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "café"}], "name": None}, CHAT[1]]
    sharegpt = [{"from": "Human", "value": "café"}, {"from": "gpt", "value": "no"}]
    items = [CHAT, {"messages": parts, "text": None}, {"conversations": sharegpt}, {"text": "abc", "id": 3}, "^de"]
    assert read(iter(items), tokenizer) == [SPELLED] * 3 + ["^abc", "^de"]
    assert read(CHAT, tokenizer, length=7) == ["<ucafé>", "<ano>"]
    assert read({"messages": CHAT}, tokenizer) == [SPELLED]
    assert read([{"text": "ab", "label": torch.tensor(1)}], tokenizer, length=1) == ["^", "a", "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f'{LINE}\n{{"text": ""}}\n{json.dumps(CHAT)}'),
        ("a.JSONL", f"\ufeff{LINE}\r\n\r\n{LINE}\r\n\r\n"),
        ("a.json", f"{LINE}\n{LINE}\n"),
        ("a.json", f"[{LINE}, {LINE}]"),
        ("a.json", json.dumps([{"messages": CHAT}, CHAT], indent=2)),
        ("a.jsonl", f"{LINE}\n{LINE}\nwhat is not needed is not read"),
        ("a.json", f"{json.dumps({'messages': CHAT}, indent=2)}\n" * 2),
        ("a.jsonl", f"\ufeff{LINE}\n" * 2),
    ],
    ids=["mixed", "windows", "lines-as-json", "array", "indented", "long", "from-jq", "joined"],
)
def test_files_as_people_save_them(name, content, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name, tokenizer, samples=2) == [SPELLED] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE}\n\n{LINE[:-2]}\n{LINE}", "line 3: it is not valid JSON"),
        ('[\n  "a",\n  oops\n]', "line 3: it is not valid JSON"),
        ('{"messages": [\n  "a",\n  oops\n]}', "line 3: it is not valid JSON"),
        ('{\n  "text": "a"\n}\n\n{\n  "text": 1\n}', "line 5: a record needs"),
        (f'{LINE}\n{{"prompt": "a"}}', r"""line 2: a record needs "messages".* has \['prompt'\]"""),
        (json.dumps(CHAT[0]), "line 1: .* put a conversation's messages in one list"),
        ('[{"text": "a"}, {"messages": "hello"}]', "record 2: a conversation is a list of messages"),
        ('[{"role": "user", "text": "a"}]', "line 1: a message has no content"),
        ('[{"role": "system", "content": "a"}]', "line 1: the chat template refuses the conversation: no system"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "line 1: a message holds more than text"),
        ('[{"role": "user", "content": [{"type": "text"}]}]', "line 1: a message holds more than text"),
        ("\n", "has no text"),
    ],
)
def test_a_bad_record_is_named(content, message, tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(ValueError, match=f"a.jsonl,? {message}"):
        calibration_tokens(tmp_path / "a.jsonl", tokenizer)


def test_json_with_other_fields_is_plain_text_as_in_the_first_release(tokenizer, tmp_path):
    content = '{"instruction": "a", "output": "b"}\n' * 2
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.warns(UserWarning, match=r"a.jsonl is read as plain text: it has \['instruction', 'output'\]"):
        assert read(tmp_path / "a.jsonl", tokenizer) == read([content], tokenizer)


def test_a_slice_of_a_data_set_is_read_by_rows(tokenizer):
    assert read({"text": ["a", "b"], "id": [1, 2]}, tokenizer) == read(["a", "b"], tokenizer)
    assert read({"messages": [CHAT, CHAT]}, tokenizer) == read([CHAT, CHAT], tokenizer)


def test_without_a_template_conversations_are_refused_and_self_is_plain_text(tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match=r"sample 0: .* no chat template"):
        calibration_tokens([CHAT], tokenizer)
    assert calibration_tokens("self", tokenizer) == "self"
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}>{% endfor %}"
    with pytest.warns(UserWarning, match="plain text .* does not mark each turn"):
        assert calibration_tokens("self", tokenizer) == "self"


def test_a_chat_model_writes_both_sides_in_its_template(tokenizer):
    model = w.tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=48)
    request = calibration_tokens("self", tokenizer)
    first, second = (torch.cat(calibration_batches(model, request, 64, False)) for _ in range(2))
    assert torch.equal(first, second) and first.shape == (64, 48)
    texts = tokenizer.batch_decode(first)
    assert len(set(texts)) == 64 and sum("><a" in text and "><u" in text for text in texts) > 16
    for text in texts:
        *turns, _ = text.split(">")
        assert all(turn.startswith(("<u", "<a")[index % 2]) for index, turn in enumerate(turns))


def test_from_pretrained_and_the_benchmark_use_the_models_tokenizer(tokenizer, tmp_path, capsys):
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 16}
    folder = w.float_checkpoint(tmp_path / "float", **sizes)
    tokenizer.save_pretrained(folder)
    (tmp_path / "a.jsonl").write_text(LINE)
    for source in ("self", tmp_path / "a.jsonl"):
        twin = transformers.AutoModelForCausalLM.from_pretrained(folder)
        dqgemm.quantize_model(twin, calibration=calibration_tokens(source, tokenizer))
        assert_same_state(dqgemm.from_pretrained(folder, calibration=source).state_dict(), twin.state_dict())

    (tmp_path / "questions.txt").write_text("why\n\nwhereto\n")
    answers.main([f"--model={folder}", f"--questions={tmp_path / 'questions.txt'}", "--answer-tokens=4"])
    report = capsys.readouterr().out
    assert report.startswith("2 answers of") and 0 < float(report.split("KL ")[1]) < 0.1


@torch.no_grad()
def test_the_divergence_counts_only_the_answers(tokenizer):
    reference, model = (w.tiny_model(vocab_size=len(tokenizer), eos_token_id=2) for _ in range(2))
    short, long = answers.greedy_answers(reference, tokenizer, ["a", "where"], 3)
    assert tokenizer.decode(short.tokens[: -short.length]) == "<ua><a"
    p, q = (each(long.tokens[None]).logits[0, -long.length - 1 : -1].softmax(-1) for each in (reference, model))
    assert p.argmax(-1).tolist() == long.tokens[-long.length :].tolist()
    expected = (p * (p / q).log()).sum(-1).mean().item()
    assert answers.divergence(reference, model, [long]) == pytest.approx(expected, rel=1e-4)
