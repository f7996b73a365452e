"""Recognises what kind of data a set of columns is, and which of them to read as what."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from utils.data.parsing import names
from utils.data.parsing.layout import Field, Layout
from utils.data.parsing.messages import awaits_reply, holds_messages, is_message_as_json
from utils.data.parsing.names import first_of
from utils.data.parsing.options import find_options
from utils.data.parsing.pretokenized import LOSS_MASKS, read_tokens
from utils.data.parsing.row_template import RowTemplate, row_template
from utils.data.reading.records import Record, Row, column_name, find_column
from utils.settings import Settings

Columns = Mapping[str, Any]  # each with one of its values, or None where none is known
_ALL_OF_A_PROMPT = tuple(dict.fromkeys((*names.CONTEXTS, *names.PROMPTS)))


@dataclass(frozen=True)
class Shape:
    columns: tuple[str, ...]  # those that make the prompt and the reply
    read: Callable[[Row], Record]
    scores_all: bool = False  # of a record that is text, unless --train_on says otherwise
    also_read: tuple[str, ...] = ()
    layout: Layout | None = None
    settled: bool = True  # whether the other columns are known to be of no use


def recognise(columns: Columns, settings: Settings) -> Shape | None:
    layout = _usual_layout(columns)
    if not has_given_columns(columns, settings):
        masks = tuple(name for name in ("labels", *LOSS_MASKS) if name in columns)
        if "input_ids" in columns and (masks or not layout):
            padding = ("attention_mask",) * ("attention_mask" in columns)
            return Shape(("input_ids", *masks), read_tokens, also_read=padding)
        return _shape(layout, columns, settings, settled=False) if layout else None
    prompt, reply = (find_column(f, columns) if isinstance(f, str) else f for f in _given_fields(settings))
    # Naming the column that would be read anyway confirms that reading.
    if layout and not prompt and reply == (layout.reply or layout.turns):
        return _shape(layout, columns, settings, settled=True)
    taken = {column_name(name) for field in (prompt, reply) for name in _columns_of(field, columns)}
    free = [name for name in columns if name not in taken]
    settled = bool(prompt) or reply == "text"
    if not settled:
        prompt = first_of((*names.PROMPTS, "text"), free)
        settled = not prompt and isinstance(reply, RowTemplate)
    reply = reply or _usual_reply(free)
    if not reply:
        return None
    return _shape(Layout(reply, prompt), columns, settings, settled)


def question_layout(columns: Columns) -> Layout | None:
    """For rows that may have no reply."""
    usual = _usual_layout(columns)
    if usual and (usual.turns or usual.prompt):
        layout = usual
    elif turns := _column_of_messages(columns):
        layout = Layout(turns=turns)
    elif prompt := first_of((*names.PROMPTS, "text"), columns):
        layout = Layout(prompt=prompt)
    else:
        return None
    return _with_companions(layout, columns, _ALL_OF_A_PROMPT)


def given_names(settings: Settings) -> list[str]:
    """The fields that the flags name."""
    fields = filter(None, _given_fields(settings))
    return [name for f in fields for name in ((f,) if isinstance(f, str) else f.names)]


def has_given_columns(columns: Collection[str], settings: Settings) -> bool:
    given = given_names(settings)
    return bool(given) and all(find_column(name, columns) for name in given)


def _given_fields(settings: Settings) -> tuple[Field | None, Field | None]:
    prompt, reply = settings.prompt_template, settings.response_template
    return (
        row_template(prompt, "--prompt_template") if prompt else settings.prompt_column,
        row_template(reply, "--response_template") if reply else settings.response_column,
    )


def _columns_of(field: Field | None, columns: Collection[str]) -> tuple[str, ...]:
    return field.columns_in(columns) if isinstance(field, RowTemplate) else (field,) if field else ()


def _usual_reply(columns: Collection[str]) -> str | None:
    return first_of(names.REPLIES + (names.CHOICES if find_options(columns) else ()), columns)


def _column_of_messages(columns: Columns) -> str | None:
    for name, value in columns.items():
        is_chat = holds_messages(value) if isinstance(value, list) else is_message_as_json(value)
        precedes_prompt = name == "history" and first_of(names.PROMPTS, columns)
        if value and is_chat and not precedes_prompt and not names.is_metadata(name):
            return name
    return None


def _usual_layout(columns: Columns) -> Layout | None:
    if turns := first_of(names.CONVERSATIONS, columns):
        return _conversation_layout(turns, columns)
    # A `prompt` beside Alpaca's columns is often the whole formatted example.
    usual = (first_of(names.PROMPTS, columns), _usual_reply(columns))
    for prompt, reply in (names.ALPACA, usual, *names.PAIRS):
        if prompt in columns and reply in columns:
            return Layout(reply, prompt)
    if text := first_of(names.TEXTS, columns):
        return Layout(text)
    turns = _column_of_messages(columns)
    return _conversation_layout(turns, columns) if turns else None


def _conversation_layout(turns: str, columns: Columns) -> Layout:
    """A reply in a column of its own completes the messages. Only a chosen one replaces their last."""
    reply = first_of(names.REPLIES, set(columns) - {turns})
    return Layout(reply if reply == "chosen" or awaits_reply(columns[turns]) else None, turns=turns)


def _with_companions(layout: Layout, columns: Columns, more_prompt: tuple[str, ...]) -> Layout:
    """Adds the columns that belong with the prompt, the reply or the conversation."""
    taken = {name for f in (layout.prompt, layout.reply, layout.turns) for name in _columns_of(f, columns)}
    free = {name: value for name, value in columns.items() if name not in taken}
    is_text = not (layout.prompt or layout.turns or holds_messages(columns.get(str(layout.reply))))
    if is_text and layout.reply != "chosen":
        return layout
    verdict = first_of(names.VERDICTS, free)
    layout = replace(
        layout,
        systems=tuple(name for name in names.SYSTEMS if name in free),
        tools=tuple(name for name in names.TOOLS if name in free),
        verdict=verdict,
    )
    if not isinstance(layout.reply, RowTemplate):
        held = [name for name, value in free.items() if isinstance(value, str | list)]
        # Of several, deepseek_thinking goes with deepseek_answer.
        words = set(names.name_words(layout.reply or ""))
        found = filter(names.is_reasoning, held)
        reasoning = min(found, key=lambda name: words.isdisjoint(names.name_words(name)), default=None)
        layout = replace(layout, reasoning=reasoning)
    if not layout.prompt:
        return layout
    # A template that letters the options itself still needs an answer's position turned into its letter.
    is_lettered = isinstance(layout.prompt, str) or "lettered" in layout.prompt.source
    candidates = free if isinstance(layout.prompt, str) else columns
    return replace(
        layout,
        more_prompt=tuple(name for name in more_prompt if name in free),
        options=find_options(candidates) if is_lettered else None,
        history=first_of(("history",), free),
    )


def _shape(layout: Layout, columns: Columns, settings: Settings, settled: bool) -> Shape:
    more = _ALL_OF_A_PROMPT
    if isinstance(layout.prompt, RowTemplate):
        more = ()
    elif settings.prompt_column and has_given_columns(columns, settings):
        # The flag chooses among prompts, and the one that it chooses still needs its context.
        layout, more = replace(layout, prompt_is_named=True), names.CONTEXTS
    layout = _with_companions(layout, columns, more)
    pair = (layout.prompt, layout.reply)
    has_input = not layout.prompt_is_named and first_of(names.INPUTS, layout.more_prompt)
    has_more = layout.systems or layout.history or has_input
    joined = pair in names.JOINED and not (has_more or settings.chat_template or settings.system_prompt)
    return shape_of(replace(layout, joined=joined), columns, settled)


def shape_of(layout: Layout, columns: Columns, settled: bool) -> Shape:
    main = [name for f in (layout.turns, layout.prompt, layout.reply) for name in _columns_of(f, columns)]
    is_verdict = str(columns.get(layout.verdict or "")).casefold() in ("true", "false")
    others = [
        *layout.systems,
        layout.history,
        *layout.more_prompt,
        *(layout.options.columns if layout.options else ()),
        layout.reasoning,
        *layout.tools,
        layout.verdict if is_verdict else None,
    ]
    scores_all = (layout.prompt, layout.reply) == names.JOINED[0]
    also_read = tuple(name for name in others if name and name not in main)
    return Shape(tuple(dict.fromkeys(main)), layout.read, scores_all, also_read, layout, settled)
