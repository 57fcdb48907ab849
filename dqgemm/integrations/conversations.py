"""Conversations as people store them, and as a tokenizer's chat template spells them."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from dqgemm.convert.own_text import ChatFormat

MESSAGE_KEYS = ("messages", "conversations", "conversation")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_conversation(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and all(map(is_message, item))


def is_message(item: object) -> bool:
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def conversation_tokens(messages: Any, tokenizer: Any, tools: Any = None) -> list[int]:
    if not is_conversation(messages):
        raise ValueError(f"a conversation is a list of messages with a role and content, not {messages!r:.80}")
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("it is a conversation, but the model's tokenizer has no chat template: give plain text")
    return _tokens(_rendered([_standard(message) for message in messages], tokenizer, tools=tools), tokenizer)


def chat_format(tokenizer: Any) -> ChatFormat | None:
    """None if the tokenizer has no chat template that a model could be led through."""
    try:
        return _template_parts(tokenizer) if getattr(tokenizer, "chat_template", None) else None
    except ValueError as reason:
        warnings.warn(f"The model writes plain text and no conversations, because {reason}", stacklevel=4)
        return None


def _template_parts(tokenizer: Any) -> ChatFormat:
    """Found by rendering messages that are easy to spot, and cutting them out again."""
    contents = "dqgemm-question", "dqgemm-answer", "dqgemm-next"
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), contents, strict=True)]
    first_turn = _rendered(chat[:1], tokenizer, add_generation_prompt=True).split(contents[0])
    between = re.search(f"{contents[1]}(.+){contents[2]}", _rendered(chat, tokenizer), re.DOTALL)
    if len(first_turn) != 2 or not all(first_turn) or not between:
        raise ValueError("the chat template does not mark each turn")
    opening, before_answer, after_answer = (_tokens(text, tokenizer) for text in (*first_turn, between[1]))
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    # An answer may hold special tokens of its own, such as those around reasoning.
    answer_ends = special & {tokenizer.eos_token_id, after_answer[0]}
    return ChatFormat(opening, before_answer, after_answer, frozenset(special), frozenset(answer_ends))


def _standard(message: Mapping[str, Any]) -> dict[str, Any]:
    """With a string as content, which every template takes. Data sets fill the keys that a message lacks with null."""
    if "role" not in message:
        message = {"role": message["from"], "content": message["value"]}
    if "content" not in message and "tool_calls" not in message:
        raise ValueError(f"a message has no content: {message!r:.80}")
    content = message.get("content") or ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message holds more than text, {content!r:.80}: pass batches from the model's processor")
    role = str(message["role"]).strip().lower()
    others = {key: value for key, value in message.items() if value is not None}
    return others | {"role": SHAREGPT_ROLES.get(role, role), "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _rendered(messages: list[dict[str, Any]], tokenizer: Any, **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template refuses the conversation: {error}") from error


def _tokens(text: str, tokenizer: Any) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]  # the template has written them
