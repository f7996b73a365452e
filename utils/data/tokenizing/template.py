"""Runs a chat template, and learns from trial conversations how it writes one."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from utils.data.reading.records import Message, Unusable, with_reasoning
from utils.data.tokenizing.encode import begin_tokens
from utils.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For templates that write the date. With the real one, a run could not resume after midnight.
_DATE_CODES = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBdeFHIjmMpSyY"))
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format FILTERS }}{% endmacro %}".replace(
    "FILTERS", "".join(f"| replace('{code}', '{date(2025, 1, 1):{code}}')" for code in _DATE_CODES)
)

# rm-static's form. BEGIN and END stand for the tokenizer's own tokens.
HUMAN_ASSISTANT = r"""{{- BEGIN }}
{%- if tools %}{{ '\n\nTools: ' + tools | tojson }}{% endif %}
{%- set speakers = {'system': 'System', 'user': 'Human', 'assistant': 'Assistant', 'tool': 'Tool'} %}
{%- for message in messages %}
    {{- '\n\n' + speakers[message.role] + ':' }}
    {%- if message.content %}{{ ' ' + message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}{{ ' ' + call.function | tojson }}{% endfor %}
    {%- if message.role == 'assistant' %}{{ END }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"""
CHATML = r"""{{- BEGIN }}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def built_in_template(source: str, tokenizer: "PreTrainedTokenizerBase", end_token_id: int) -> str:
    tokens = {
        "BEGIN": "".join(tokenizer.convert_ids_to_tokens(begin_tokens(tokenizer))),
        "END": tokenizer.convert_ids_to_tokens(end_token_id),
    }
    return re.sub("BEGIN|END", lambda name: json.dumps(tokens[name[0]], ensure_ascii=False), source)


def _shared_start(*sequences: Any) -> Any:
    alike = takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    return sequences[0][: sum(1 for _ in alike)]


def _are_plain(messages: list[Message]) -> bool:
    """Calls and their ids can hold any object that a file can, which transformers keeps from a template."""
    return not any("tool_calls" in message or "tool_call_id" in message for message in messages)


def _trial(role: str, word: str, **fields: Any) -> Message:
    return {"role": role, "content": word, **fields}


_CALLED = {"name": "trial_function", "arguments": {"city": "TrialArgument"}}
_SYSTEM = _trial("system", "TrialSystem")
_ASK, _ASK_AGAIN = _trial("user", "TrialQuestion"), _trial("user", "TrialFollowUp")
_REPLY, _REPLY_AGAIN = _trial("assistant", "TrialReply"), _trial("assistant", "TrialConclusion")
_REASONED = _trial("assistant", with_reasoning("TrialThought", "TrialReply"))
# Templates differ in the name under which they look for it.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_REASONED_IN_FIELD = _REPLY | dict.fromkeys(REASONING_FIELDS, "TrialThought")
_CALL = _trial("assistant", "", tool_calls=[{"id": "c00000000", "type": "function", "function": _CALLED}])
_RESULT = _trial("tool", "TrialResult", tool_call_id="c00000000", name="trial_function")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "trial_function", "description": "TrialTool", "parameters": _PARAMETERS},
}
# A conversation that ends in each role.
_BEFORE_A_REPLY = {
    "user": [_ASK],
    "assistant": [_ASK, _REPLY_AGAIN],
    "system": [_ASK, _SYSTEM],
    "tool": [_ASK, _CALL, _RESULT],
}


@dataclass(frozen=True)
class Closers:
    """The tokens with which the template ends a reply; empty where it writes none."""

    last: str  # at the end of the conversation
    earlier: str
    call: str


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str | None) -> None:
        """Without a source, the tokenizer's own is used."""
        self._tokenizer = tokenizer
        self._source = source
        self._openers: dict[str, tuple[str, str]] = {}

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        from jinja2 import TemplateError

        try:
            # The only place where a template runs: in transformers' sandbox.
            if not tools and self._compiled and _are_plain(messages):
                return self._compiled(messages=messages, add_generation_prompt=prompt)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._source_for(tools),
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            if type(error) is TemplateError:  # its own raise_exception(), such as for roles out of turn
                raise Unusable(f"the chat template says {str(error)!r:.200}") from error
            raise UserError(
                f"the chat template fails with {type(error).__name__}: {error}",
                "Correct it, or give another with --chat_template.",
            ) from error

    def _source_for(self, tools: list[Any] | None) -> str:
        source = self._tokenizer.get_chat_template(self._source, tools or None)
        return _FIXED_DATE + source if "strftime_now" in source else source

    @cached_property
    def _compiled(self) -> Callable[..., str] | None:
        """What apply_chat_template runs, without the copying of messages that takes most of its time."""
        from transformers import PreTrainedTokenizerBase
        from transformers.utils import chat_template_utils

        compile_template = getattr(chat_template_utils, "_compile_jinja_template", None)
        is_usual = type(self._tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
        if not (compile_template and is_usual):
            return None
        # A `with` block has the same scope as a `generation` block, and needs no call.
        template = compile_template(_GENERATION_TAG.sub(r"\1with\2", self._source_for(None)))
        return partial(template.render, tools=None, documents=None, **self._tokenizer.special_tokens_map)

    def trials(self) -> Iterator[tuple[str, str]]:
        """What the template writes for each kind of conversation that it takes."""
        turns = [_ASK, _REPLY, _ASK_AGAIN, _REPLY_AGAIN]
        for kind, messages, options in (
            ("plain", [_SYSTEM, *turns], {}),
            ("plain", turns, {}),
            ("plain", [_ASK], {"prompt": True}),
            ("reasoning", [_ASK, _REASONED_IN_FIELD], {}),
            ("calls", [_ASK, _CALL, _RESULT, _REPLY], {}),
            ("tools", [_ASK, _REPLY], {"tools": [_TOOL]}),
        ):
            with suppress(Unusable, UserError):
                if kind != "calls" or self._after("TrialArgument", messages) is not None:
                    yield kind, self.render(messages, **options)

    def _after(self, word: str, messages: list[Message], until: str = "", **options: Any) -> str | None:
        """What the template writes after a word of a trial; None if it refuses that or drops the word."""
        try:
            _, found, rest = self.render(messages, **options).partition(word)
        except (Unusable, UserError):
            return None
        if not found or until not in rest:
            return None
        return rest.partition(until)[0] if until else rest

    @cached_property
    def takes_system(self) -> bool:
        return self._after("TrialSystem", [_SYSTEM, _ASK, _REPLY]) is not None

    @cached_property
    def takes_tools(self) -> bool:
        return self._after("TrialTool", [_ASK, _REPLY], tools=[_TOOL]) is not None

    @cached_property
    def takes_calls(self) -> bool:
        return bool(self.closers.call)

    @cached_property
    def reasoning_style(self) -> str:
        """Where it finds a last reply's reasoning: `field`, `inline`, `either`, or it is `dropped`."""
        in_field, inline = (
            self._after("TrialQuestion", [_ASK, m]) or "" for m in (_REASONED_IN_FIELD, _REASONED)
        )
        if "TrialThought" in in_field:
            return "either" if inline == in_field else "field"
        return "inline" if "TrialThought" in inline else "dropped"

    @cached_property
    def takes_reasoning_with_calls(self) -> bool:
        """Gemma 4's writes the field only there."""
        call = _CALL | dict.fromkeys(REASONING_FIELDS, "TrialThought")
        return self.takes_calls and self._after("TrialThought", [_ASK, call]) is not None

    @cached_property
    def opens_reasoning(self) -> bool:
        return (self._after("TrialQuestion", [_ASK], prompt=True) or "").rstrip().endswith("<think>")

    @cached_property
    def closers(self) -> Closers:
        if "TrialReply" not in self.render([_ASK, _REPLY]):
            raise UserError(
                "the chat template leaves out the assistant's replies.", "Give another with --chat_template."
            )
        last = self._tokens_in(self._after("TrialReply", [_ASK, _REPLY]))
        two_turns = [_ASK, _REPLY, _ASK_AGAIN, _REPLY_AGAIN]
        earlier = self._tokens_in(self._after("TrialReply", two_turns, until="TrialFollowUp"))
        ends = [tokens[0] if tokens else "" for tokens in (last, earlier)]
        # Some write another token first, but only the model's end token stops it everywhere.
        if self._tokenizer.eos_token in _shared_start(last, earlier):
            ends = [self._tokenizer.eos_token] * 2

        answered = self._after("TrialArgument", [_ASK, _CALL, _RESULT, _REPLY], until="TrialResult")
        after_call = self._tokens_in(answered)
        final = self._tokens_in(self._after("TrialArgument", [_ASK, _CALL])) if answered else []
        special = [token for token in after_call if self._added[token]]
        call = [t for t in after_call if t == ends[0]] or [t for t in special if t in final][-1:] or special
        return Closers(ends[0], ends[1], call[0] if call else "")

    def opener(self, role: str) -> tuple[str, str]:
        """What stands between a message of this role and a reply: always, and when generating.

        They differ where the generation prompt opens a reasoning block that earlier turns lack.
        """
        if role not in self._openers:
            before = _BEFORE_A_REPLY[role]
            word = before[-1]["content"]
            written = [
                self._after(word, before, prompt=True),
                self._after(word, [*before, _REPLY], until="TrialReply"),
                self._after(word, [*before, _REPLY, _ASK_AGAIN, _REPLY_AGAIN], until="TrialReply"),
            ]
            prompt, *others = (text or "" for text in written)
            # A template that ignores add_generation_prompt writes its whole header only with the reply.
            if prompt == self._after(word, before):
                prompt = _shared_start(*others).rstrip(" ")
            reasoning = _REASONED_IN_FIELD if self.reasoning_style == "field" else _REASONED
            reasoned = self._after(word, [*before, reasoning], until="TrialThought")
            always = _shared_start(prompt, *others, reasoned or prompt)
            if always != prompt:  # <think> and </think> share no more than a bracket
                always = re.sub(r"<[^<>\s]*$", "", always)
            # Before its first token there can be more of the message, such as the id of a call.
            skip = next((always.find(token) for token in self._tokens_in(always)), 0)
            self._openers[role] = always[skip:], prompt[skip:]
        return self._openers[role]

    @cached_property
    def _added(self) -> dict[str, bool]:
        """The tokens that are never cut into pieces, and whether each is special."""
        added = self._tokenizer.added_tokens_decoder.values()
        return {token.content: token.special for token in added if token.content.strip()}

    def _tokens_in(self, text: str | None) -> list[str]:
        if not text:
            return []
        pieces = (piece.strip() for piece in self._tokenizer.tokenize(text))
        return [piece for piece in pieces if piece in self._added and piece in text]
