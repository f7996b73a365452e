"""Writes a conversation with a chat template, and finds the replies in what it wrote.

A reply runs from the opener after the end of one message to the closer after the end of the next. It is
trained in the context that it has at inference. Many templates rewrite a turn once another follows it, as by
dropping its reasoning; a reply that the whole conversation no longer shows gets an example of its own.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from utils.data.reading.records import Conversation, Message, Unusable
from utils.data.tokenizing.adapt import Adapter, has_reasoning, reasoning_of, without_reasoning
from utils.data.tokenizing.encode import Passage, Span
from utils.data.tokenizing.message_ends import LOST, MessageEnds
from utils.data.tokenizing.template import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EMPTY_BLOCK = r"(<think>\s*)?</think>\s*"
Tools = list[dict[str, Any]]


@dataclass
class _Rendered:
    text: str
    replies: dict[int, Span]  # by the number of the message
    unclosed: list[int]  # the ends of the replies that the template does not close
    last_closer: str = ""  # of the last message, if that is a reply


class Chat:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: Template, end_token: str, always_end: bool
    ) -> None:
        """With `always_end`, the end token follows the last reply even if the template closes that."""
        self._template = template
        self._adapter = Adapter(tokenizer, template, end_token)
        self._ends = MessageEnds(template)
        self._end_token = end_token
        self._always_end = always_end
        self._stops: dict[str, None] = {}
        self._kept_whole: set[Any] = set()  # the kinds of conversation whose turns the template leaves alone
        self.notes = self._adapter.notes

    def stop_tokens(self) -> list[str]:
        """First the one that ends an ordinary last reply."""
        return [self._template.closers.last or self._end_token, *self._stops]

    def write(self, conversation: Conversation, scores_all: bool) -> list[Passage]:
        messages, tools = self._adapter.adapted(conversation)
        scored, kind = _outline(messages, tools)
        reasons = scores_all and any(map(has_reasoning, messages))
        if scored and kind not in self._kept_whole and (reasons or not scores_all):
            examples, is_as_written = self._by_reply(messages, tools, scored)
            if len(examples) > 1 or not is_as_written:
                return [self._passage(rendered, spans, scores_all) for rendered, spans in examples]
            whole = self._render(messages, tools)
            if not _shows(whole, examples[0][0], scored[-1]):
                return [self._passage(*examples[0], scores_all)]
            self._kept_whole.add(kind)
        else:
            whole = self._render(messages, tools)
        return [self._passage(whole, [whole.replies[number] for number in scored], scores_all)]

    def _by_reply(
        self, messages: list[Message], tools: Tools, scored: list[int]
    ) -> tuple[list[tuple[_Rendered, list[Span]]], bool]:
        """The fewest examples that show each reply as at inference, and whether none was mended."""
        examples: list[tuple[_Rendered, list[Span]]] = []
        is_as_written = True
        for number in reversed(scored):
            own = self._render(messages[: number + 1], tools)
            if mended := self._with_reasoning_block(own, messages[: number + 1], tools):
                own, is_as_written = mended, False
            if examples and _shows(examples[-1][0], own, number):
                examples[-1][1].insert(0, examples[-1][0].replies[number])
            else:
                examples.append((own, [own.replies[number]]))
        return examples[::-1], is_as_written

    def _with_reasoning_block(
        self, own: _Rendered, messages: list[Message], tools: Tools
    ) -> _Rendered | None:
        """Some templates drop even the last reply's reasoning, or the block that their own prompt opens."""
        number, reasoning = len(messages) - 1, reasoning_of(messages[-1])[0]
        is_dropped = bool(reasoning.strip()) and self._template.reasoning_style == "dropped"
        if not (is_dropped or self._template.opens_reasoning):
            return None
        prompt = self._template.render(messages[:-1], tools, prompt=True)
        is_open = prompt.rstrip().endswith("<think>")
        if not is_dropped and (not is_open or own.text.startswith(prompt.rstrip())):
            return None
        bare = self._render([*messages[:-1], without_reasoning(messages[-1])], tools)
        start, end = bare.replies[number]
        if not is_open:
            prompt = re.sub(_EMPTY_BLOCK + "$", "", prompt)
        # Without reasoning, a line break would merge with the prompt's into a token that inference lacks.
        closing = "\n" * bool(reasoning) + "</think>\n\n"
        if own_block := re.match(r"\s*" + _EMPTY_BLOCK, bare.text[start:]):
            closing = own_block[0][own_block[0].index("</think>") :]
            start += own_block.end()
        block = ("" if is_open else "<think>\n") + reasoning + closing
        shift = len(prompt) + len(block) - start
        unclosed = [place + shift if place > start else place for place in bare.unclosed]
        replies = bare.replies | {number: (len(prompt), end + shift)}
        return _Rendered(prompt + block + bare.text[start:], replies, unclosed, bare.last_closer)

    def _render(self, messages: list[Message], tools: Tools) -> _Rendered:
        text = self._template.render(messages, tools)
        ends, closers = self._ends.find(text, messages, tools), self._template.closers
        rendered = _Rendered(text, {}, [])
        at, asked, last = 0, False, len(messages) - 1
        for number, message in enumerate(messages):
            asked = asked or message["role"] == "user"
            if message["role"] != "assistant" or not asked:  # an opening greeting answers nothing
                end = ends.get(number, 0)
                if end <= ends.get(number + 1, end):  # Mistral's moves the system message to the last turn
                    at = max(at, end)
                continue
            limit = ends.get(number + 1, len(text))
            start = self._start(text, messages[number - 1]["role"], at, limit)
            at = max(start, ends.get(number, 0))
            is_last, is_call = number == last, "tool_calls" in message
            if is_call:
                at = self._after_calls(message, text, at, limit)
            if not is_call and number not in ends:
                raise Unusable(LOST)
            closer = closers.call if is_call else closers.last if is_last else closers.earlier
            if is_call and is_last and closer not in text[at:]:
                closer = closers.last
            if closer and (found := text.find(closer, at, limit)) >= 0:
                end = found + len(closer)
                if is_last or is_call or not closers.last:
                    self._stops[closer] = None
                if is_last:
                    rendered.last_closer = closer
            elif is_last or not closer:
                end = len(text) if is_call else at
                rendered.unclosed.append(end)
            else:
                raise Unusable(LOST)
            rendered.replies[number] = start, end
        return rendered

    def _after_calls(self, message: Message, text: str, at: int, limit: int) -> int:
        """Calls come after the content."""
        names = [call["function"]["name"] for call in message["tool_calls"]]
        if limit == len(text) and any(part.strip() not in text for part in (*reasoning_of(message), *names)):
            self.notes["the chat template leaves out part of some replies that call tools"] = None
        for name in names:
            at = max(at, text.find(name, at, limit))
        return at

    def _start(self, text: str, previous_role: str, at: int, limit: int) -> int:
        always, prompt = self._template.opener(previous_role)
        found = text.find(always, at, limit)
        if found < 0:
            raise Unusable(LOST)
        return found + len(prompt if text.startswith(prompt, found) else always)

    def _passage(self, rendered: _Rendered, replies: list[Span], scores_all: bool) -> Passage:
        """Adds the end token where it is missing or asked for."""
        text, places = rendered.text, rendered.unclosed
        if places:
            self.notes[f"the chat template does not end every reply, so {self._end_token} is added"] = None
        if self._always_end and rendered.last_closer not in ("", self._end_token):
            places = [*places, rendered.replies[max(rendered.replies)][1]]
        if places:
            self._stops[self._end_token] = None
            pieces = [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]

            def moved(place: int) -> int:
                return place + len(self._end_token) * bisect_right(places, place)

            text, replies = (
                self._end_token.join(pieces),
                [(moved(start), moved(end)) for start, end in replies],
            )
        return Passage(text, None if scores_all else replies, templated=True)


def _shows(longer: _Rendered, own: _Rendered, number: int) -> bool:
    """Whether a reply and all before it stand in the longer text as they do when that reply is the last."""
    start, end = own.replies[number]
    return longer.replies[number][0] == start and longer.text.startswith(own.text[:end])


def _outline(messages: list[Message], tools: Tools) -> tuple[list[int], tuple[frozenset[Any], bool]]:
    """The replies to score, and all about a conversation that a template's treatment of a turn depends on."""
    scored, turns = [], set[tuple[Any, ...]]()
    following, is_before_question, asked = "", False, 0
    for number in range(len(messages) - 1, -1, -1):
        message = messages[number]
        role = message["role"]
        if role == "assistant":
            if is_scored := message.get("weight") != 0:
                scored.append(number)
            reasons, calls = has_reasoning(message), "tool_calls" in message
            turns.add(
                (
                    role,
                    reasons,
                    reasons and message["content"][:8] == "<think>\n",
                    calls,
                    is_scored,
                    following,
                    is_before_question,
                )
            )
        elif role == "user":
            is_before_question, asked = True, len(scored)
        else:
            turns.add((role, False, following, is_before_question))
        following = role
    return scored[:asked][::-1], (frozenset(turns), bool(tools))  # an opening greeting answers nothing
