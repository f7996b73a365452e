"""Runs a chat template, and learns from trial conversations how it writes one."""

import json
import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from utils.data.reading.records import Message, Unusable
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


def human_assistant_template(tokenizer: "PreTrainedTokenizerBase", end_token_id: int) -> str:
    tokens = {
        "BEGIN": "".join(tokenizer.convert_ids_to_tokens(begin_tokens(tokenizer))),
        "END": tokenizer.convert_ids_to_tokens(end_token_id),
    }
    return re.sub("BEGIN|END", lambda name: json.dumps(tokens[name[0]], ensure_ascii=False), HUMAN_ASSISTANT)


def _shared_start(*sequences: Any) -> Any:
    alike = takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    return sequences[0][: sum(1 for _ in alike)]


def _trial(role: str, word: str, **fields: Any) -> Message:
    return {"role": role, "content": word, **fields}


_CALLED = {"name": "trial_function", "arguments": {"city": "TrialArgument"}}
_SYSTEM = _trial("system", "TrialSystem")
_ASK, _ASK_AGAIN = _trial("user", "TrialQuestion"), _trial("user", "TrialFollowUp")
_REPLY, _REPLY_AGAIN = _trial("assistant", "TrialReply"), _trial("assistant", "TrialConclusion")
_REASONED = _trial("assistant", "<think>\nTrialThought\n</think>\n\nTrialReply")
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
            source = self._tokenizer.get_chat_template(self._source, tools or None)
            # The only place where a template runs: in transformers' sandbox.
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=_FIXED_DATE + source if "strftime_now" in source else source,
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
            reasoned = self._after(word, [*before, _REASONED], until="TrialThought")
            always = _shared_start(prompt, *others, reasoned or prompt)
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
