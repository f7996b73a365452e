"""Finds the fields that a reading leaves out, and tells content from metadata among them."""

import re
from collections.abc import Iterator
from typing import Any

from utils.data.parsing import names
from utils.data.parsing.layout import Layout
from utils.data.parsing.messages import unread_fields
from utils.data.parsing.shapes import Shape
from utils.data.reading.records import Conversation, Record, Row, Text, column_name

_MORE_CONTENT = "history explanation hint code schema table sentence premise hypothesis claim content body"
_CONTENT_NAMES = {
    *(*names.CONVERSATIONS, *names.PROMPTS, *names.REPLIES, *names.INPUTS, *names.PASSAGES),
    *(*names.OPTIONS, *names.SYSTEMS, *_MORE_CONTENT.split()),
}
# Usually metadata, but in some sets the very text to translate, judge or answer.
_CONTENT_IF_PROSE = ("source", "src", "original", "comment", "comments", "note", "notes", "title")
_ANSWERS_IF_ALONE = ("score", "level")  # as the only field beside a text
_TAGS = ("category", "topic", "type", "tags", "name")  # beside a prompt and its reply
_WORDS_OF_PROSE = 4
# Scripts that put no spaces between words: Thai, and those of Chinese and Japanese.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]")
_ADDRESS_OR_DATE = re.compile(r"\w+://|\d{4}-\d\d-\d\d|-?\d+\.\d+$")


def left_out(row: Row, shape: Shape) -> dict[str, Any]:
    """With the fields of its messages, as `messages.field`."""
    fields = {name: value for name, value in row.items() if name not in shape.columns + shape.also_read}
    for column in shape.columns if shape.layout and shape.layout.turns else ():
        for message in row[column] if isinstance(row.get(column), list) else ():
            if isinstance(message, dict):
                fields |= {
                    f"{column}.{name}": value for name, value in unread_fields(message).items() if value
                }
    return fields


def is_lost_content(name: str, fields: dict[str, Any], record: Record, layout: Layout) -> bool:
    """Whether one of the fields that are left out looks like something that was meant for training."""
    plain, value = column_name(name.rpartition(".")[2]), fields[name]
    if plain in names.MEDIA:
        return bool(value)
    texts = [text.strip() for text in texts_in(value) if text.strip()]
    is_text = isinstance(record, Text) and not record.prompt
    if plain in _CONTENT_IF_PROSE:
        is_metadata = not any(map(is_prose, texts)) or (is_text and plain == "title")
    elif is_text:
        is_metadata = names.is_metadata(plain) and not (plain in _ANSWERS_IF_ALONE and len(fields) == 1)
    else:
        is_metadata = names.is_metadata(plain) or plain.rpartition("_")[2] in _TAGS
    if is_metadata or not texts:
        return False
    if isinstance(record, Text) and is_text:
        return _belongs_with_text(plain, value, record.reply, layout)
    said = _said(record)
    is_copy = any(_is_formatted_copy(text, said) for text in texts)
    is_twin = name != column_name(name)  # two fields that differ only in their spelling
    if (is_copy and not is_twin) or all(any(text in part for part in said) for text in texts):
        return False
    # Beside a conversation, a chosen reply or one that a flag picked, other replies are alternatives to it.
    is_picked = (
        (layout.turns and isinstance(record, Conversation) and record.messages[-1]["role"] == "assistant")
        or layout.reply == "chosen"
        or layout.reply != names.first_of(names.REPLIES, (str(layout.reply), plain))
    )
    if plain in names.REPLIES and is_picked and not is_twin:
        return False
    stands_for_input = plain == "text" and not layout.more_prompt
    return stands_for_input or plain in _CONTENT_NAMES or any(map(is_prose, texts))


def _is_formatted_copy(text: str, said: list[str]) -> bool:
    """Of the last exchange or its question. A short question alone can stand in any text by chance."""

    def holds(part: str) -> bool:  # headings may stand between an instruction and its input
        return all(paragraph.strip() in text for paragraph in part.split("\n\n"))

    return all(map(holds, said[-2:])) or (len(said) > 1 and is_prose(said[-2]) and holds(said[-2]))


def _belongs_with_text(name: str, value: Any, text: str, layout: Layout) -> bool:
    """Beside a text, even one word or a number can be what the model should answer."""
    texts = [found.strip() for found in texts_in(value)]
    if layout.reply not in names.TEXTS:  # named by a flag, and so doubtful only if it is the lesser part
        return sum(map(len, texts)) > len(text) and any(map(is_prose, texts))
    if name in _CONTENT_NAMES or any(map(is_prose, texts)):
        return not all(found in text for found in texts)
    return not isinstance(value, dict) and not all(map(_ADDRESS_OR_DATE.match, texts))


def is_prose(text: str) -> bool:
    start = text[:400]
    return len(start.split()) >= _WORDS_OF_PROSE or len(_UNSPACED.findall(start)) >= 2 * _WORDS_OF_PROSE


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in ("role", "from") and not names.is_metadata(str(name)):
                yield from texts_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from texts_in(inner)
    elif value is not None and not isinstance(value, bytes):
        yield str(value)


def _said(record: Record) -> list[str]:
    if isinstance(record, Conversation):
        parts = [m.get(field, "") for m in record.messages for field in ("reasoning_content", "content")]
    else:
        parts = (
            [record.system, record.before, record.prompt, record.reply] if isinstance(record, Text) else []
        )
    return [part.strip() for part in parts if part.strip()] or [""]
