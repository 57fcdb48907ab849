"""Measures how far a quantized chat model is from the float one, as the KL divergence on the float one's answers."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import dqgemm
from bench.report import count
from dqgemm.cli.options import add_model_options
from dqgemm.integrations.calibration import read_text

QUESTIONS = Path(__file__).with_name("questions.txt")  # model-written, and never used to calibrate


class Answer(NamedTuple):
    tokens: Tensor  # the whole conversation
    length: int  # of the answer, at its end


@torch.no_grad()
def greedy_answers(model: Any, tokenizer: Any, questions: list[str], most_tokens: int) -> list[Answer]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**prompts.to(model.device), max_new_tokens=most_tokens, do_sample=False)
    ends, answers = output.new_tensor(model.generation_config.eos_token_id), []
    for prompt, mask, row in zip(prompts["input_ids"], prompts["attention_mask"], output, strict=True):
        answer = row[len(prompt) :]
        is_end = torch.isin(answer, ends)
        answer = answer[is_end.cumsum(0) - is_end.long() == 0]  # up to its first end token, and with it
        answers.append(Answer(torch.cat([prompt[mask.bool()], answer]), len(answer)))
    return answers


@torch.no_grad()
def divergence(reference: Any, model: Any, answers: list[Answer]) -> float:
    """The mean of KL(reference || model) over the answers' tokens, in nats."""
    total = 0.0
    for tokens, length in answers:
        exact, near = (m(tokens[None, :-1]).logits[0, -length:].float().log_softmax(-1) for m in (reference, model))
        total += F.kl_div(near, exact, reduction="sum", log_target=True).item()
    return total / sum(answer.length for answer in answers)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.answers", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--questions", type=Path, default=QUESTIONS, help="a UTF-8 file with one on each line")
    parser.add_argument("--answer-tokens", type=count, default=128, help="the longest answer")
    parser.add_argument("--device", default="cpu", help="a GPU computes in bfloat16")
    add_model_options(parser.add_argument)
    args = parser.parse_args(argv)

    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    hub = {"revision": args.revision, "trust_remote_code": args.trust_remote_code}
    own = "model", "questions", "answer_tokens"
    options = {name: value for name, value in vars(args).items() if name not in own}
    options["layer_bits"] = args.layer_bits and dict(args.layer_bits)
    try:
        questions = [line for line in read_text(args.questions).splitlines() if line.strip()]
        tokenizer = AutoTokenizer.from_pretrained(args.model, **hub)
        reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **hub).to(args.device)
        answers = greedy_answers(reference, tokenizer, questions, args.answer_tokens)
        model = dqgemm.from_pretrained(args.model, dtype=dtype, **options)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from error
    tokens = sum(answer.length for answer in answers)
    print(f"{len(answers)} answers of {tokens} tokens: KL {divergence(reference, model, answers):.3f}")


if __name__ == "__main__":
    main()
