"""Writes a conversation with a chat template, and finds the replies in what it wrote.

A reply runs from the opener after the end of one message to the closer after the end of the next.
"""

import json
import re
from bisect import bisect_right
from typing import TYPE_CHECKING

from utils.data.reading.records import Conversation, Message, Unusable
from utils.data.tokenizing.encode import Passage, Span
from utils.data.tokenizing.message_ends import LOST, MessageEnds
from utils.data.tokenizing.template import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_THINK = re.compile("</?think>")


class Chat:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: Template, end_token: str, always_end: bool
    ) -> None:
        """With `always_end`, the end token follows the last reply even if the template closes that."""
        self._template = template
        self._ends = MessageEnds(template)
        self._begin_token = tokenizer.bos_token or ""
        self._end_token = end_token
        self._always_end = always_end
        self.stop_tokens: dict[str, None] = {}
        self.notes: dict[str, None] = {}

    def write(self, conversation: Conversation, scores_all: bool) -> Passage:
        messages, tools = self._adapted(conversation)
        text = self._template.render(messages, tools)
        text, replies = self._find_replies(text, messages, self._ends.find(text, messages, tools))
        if any(part not in text for message in messages for part in _reply_parts(message)):
            self.notes["the chat template leaves out part of some replies, such as their reasoning"] = None
        return Passage(text, None if scores_all else replies, templated=True)

    def _find_replies(
        self, text: str, messages: list[Message], ends: dict[int, int]
    ) -> tuple[str, list[Span]]:
        closers = self._template.closers
        replies, unclosed = [], []
        at, asked = 0, False
        for number, message in enumerate(messages):
            asked = asked or message["role"] == "user"
            if message["role"] != "assistant" or not asked:  # an opening greeting answers nothing
                at = max(at, ends.get(number, 0))
                continue
            limit = ends.get(number + 1, len(text))
            start = self._start(text, messages[number - 1]["role"], at, limit)
            at = max(start, ends.get(number, 0))
            for call in message.get("tool_calls", ()):  # calls come after the content
                at = max(at, text.find(call["function"]["name"], at, limit))
            is_last, is_call = number == len(messages) - 1, "tool_calls" in message
            if not is_call and number not in ends:
                raise Unusable(LOST)
            closer = closers.call if is_call else closers.last if is_last else closers.earlier
            if is_call and is_last and closer not in text[at:]:
                closer = closers.last
            if closer and (found := text.find(closer, at, limit)) >= 0:
                end = found + len(closer)
                if is_last or is_call or not closers.last:
                    self.stop_tokens[closer] = None
                if is_last and self._always_end and closer != self._end_token:
                    unclosed.append(end)
            elif is_last or not closer:
                end = len(text) if is_call else at
                unclosed.append(end)
                self.notes[f"the chat template does not end every reply, so {self._end_token} is added"] = (
                    None
                )
            else:
                raise Unusable(LOST)
            if message.get("weight") != 0:
                replies.append((start, end))
        return self._with_end_tokens(text, replies, unclosed)

    def _start(self, text: str, previous_role: str, at: int, limit: int) -> int:
        always, prompt = self._template.opener(previous_role)
        found = text.find(always, at, limit)
        if found < 0:
            raise Unusable(LOST)
        return found + len(prompt if text.startswith(prompt, found) else always)

    def _with_end_tokens(self, text: str, replies: list[Span], places: list[int]) -> tuple[str, list[Span]]:
        if not places:
            return text, replies
        self.stop_tokens[self._end_token] = None
        pieces = [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]

        def moved(place: int) -> int:
            return place + len(self._end_token) * bisect_right(places, place)

        return self._end_token.join(pieces), [(moved(start), moved(end)) for start, end in replies]

    def _adapted(self, conversation: Conversation) -> tuple[list[Message], list[dict]]:
        """Rewrites as plain text what the template would refuse, or drop without a word."""
        messages, tools = [self._without_own_tokens(m) for m in conversation.messages], conversation.tools
        if any(m["role"] == "tool" or "tool_calls" in m for m in messages) and not self._template.takes_calls:
            self.notes["the chat template has no tool calls, so they and their results are plain turns"] = (
                None
            )
            messages = _merged([_as_plain_turn(message) for message in messages])
        if tools and not self._template.takes_tools:
            self.notes["the chat template has no list of tools, so that joins the system message"] = None
            listed = {"role": "system", "content": "Tools: " + json.dumps(tools, ensure_ascii=False)}
            at = int(messages[0]["role"] == "system")
            messages, tools = [*_merged([*messages[:at], listed]), *messages[at:]], []
        if any(m["role"] == "system" for m in messages) and not self._template.takes_system:
            self.notes["the chat template has no system message, so that joins the user's"] = None
            messages = _merged([m | {"role": "user"} if m["role"] == "system" else m for m in messages])
        return messages, tools

    def _without_own_tokens(self, message: Message) -> Message:
        """Exported data often has the begin and end tokens in it, which the template would double."""
        content = message["content"].removeprefix(self._begin_token)
        for token in filter(None, (self._end_token, self._template.closers.last)):
            if content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        return message | {"content": content}


def _reply_parts(message: Message) -> list[str]:
    if message["role"] != "assistant":
        return []
    reasoning = str(message.get("reasoning_content") or message.get("thinking") or "")
    return [part.strip() for part in [reasoning, *_THINK.split(message["content"])]]


def _as_plain_turn(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": message["content"]}
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    plain = {field: value for field, value in message.items() if field != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _merged(messages: list[Message]) -> list[Message]:
    """Joins neighbours that are not replies and have one role, since many templates insist on turns."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] in ("system", "user"):
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged
