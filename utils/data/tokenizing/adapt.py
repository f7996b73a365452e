"""Rewrites as plain text what a chat template would refuse, or drop without a word."""

import json
from typing import TYPE_CHECKING, Any

from utils.data.reading.records import Conversation, Message, split_reasoning, with_reasoning
from utils.data.tokenizing.template import REASONING_FIELDS, Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Adapter:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: Template, end_token: str) -> None:
        self._template = template
        self._begin_token = tokenizer.bos_token or ""
        self._end_token = end_token
        self.notes: dict[str, None] = {}

    def adapted(self, conversation: Conversation) -> tuple[list[Message], list[dict[str, Any]]]:
        template, tools = self._template, conversation.tools
        ends = tuple(filter(None, (self._end_token, template.closers.last)))
        begin = self._begin_token or ends
        messages, has_calls, has_system = [], False, False
        for message in conversation.messages:
            role, content = message["role"], message["content"]
            if content.startswith(begin) or content.rstrip().endswith(ends):
                message = self._without_own_tokens(message, ends)
            if role == "assistant" and has_reasoning(message):
                message = self._with_reasoning_placed(message)
            has_calls |= role == "tool" or "tool_calls" in message
            has_system |= role == "system"
            messages.append(message)
        if has_calls and not template.takes_calls:
            self.notes["the chat template has no tool calls, so they and their results are plain turns"] = (
                None
            )
            messages = _merged([_as_plain_turn(message) for message in messages])
        if tools and not template.takes_tools:
            self.notes["the chat template has no list of tools, so that joins the system message"] = None
            listed = {"role": "system", "content": "Tools: " + json.dumps(tools, ensure_ascii=False)}
            at = int(messages[0]["role"] == "system")
            messages, tools, has_system = [*_merged([*messages[:at], listed]), *messages[at:]], [], True
        if has_system and not template.takes_system:
            self.notes["the chat template has no system message, so that joins the user's"] = None
            messages = _merged([m | {"role": "user"} if m["role"] == "system" else m for m in messages])
        return messages, tools

    def _without_own_tokens(self, message: Message, ends: tuple[str, ...]) -> Message:
        """Exported data often has the begin and end tokens in it, which the template would double."""
        content = message["content"].removeprefix(self._begin_token)
        for token in ends:
            if content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        return message | {"content": content}

    def _with_reasoning_placed(self, message: Message) -> Message:
        """In a field or between <think> tags, whichever the template writes."""
        style, (reasoning, answer) = self._template.reasoning_style, reasoning_of(message)
        is_inline = "reasoning_content" not in message
        if style == "inline" and not ("tool_calls" in message and self._template.takes_reasoning_with_calls):
            return (
                message
                if is_inline
                else without_reasoning(message) | {"content": with_reasoning(reasoning, answer)}
            )
        if is_inline and (style == "dropped" or (style == "either" and answer.strip())):
            return message
        return message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": answer}


def has_reasoning(message: Message) -> bool:
    return "reasoning_content" in message or (
        "</think>" in message["content"] and bool(split_reasoning(message["content"])[0])
    )


def reasoning_of(message: Message) -> tuple[str, str]:
    """A reply's reasoning, and its answer."""
    inline, answer = split_reasoning(message["content"])
    return message.get("reasoning_content") or inline, answer


def without_reasoning(message: Message) -> Message:
    rest = {field: value for field, value in message.items() if field not in REASONING_FIELDS}
    return rest | {"content": reasoning_of(message)[1]}


def _as_plain_turn(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": message["content"]}
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    content = message["content"]
    if calls and content.endswith("</think>\n\n"):
        content = content.removesuffix("\n")
    plain = {field: value for field, value in message.items() if field != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [content, *calls]))}


def _merged(messages: list[Message]) -> list[Message]:
    """Joins neighbours that are not replies and have one role, since many templates insist on turns."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] in ("system", "user"):
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged
