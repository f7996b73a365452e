"""Finds where each message ends in the text that a chat template wrote.

Few templates mark their replies, and many write a turn differently once another follows it, so neither
marks nor the lengths of prefixes will do. The conversation is written a second time, with a tag at the end
of each message. That shows what the template puts between messages, and a later conversation which proves
to have the same between its own needs no second writing.
"""

import re
from itertools import accumulate

from utils.data.reading.records import Message, Unusable
from utils.data.tokenizing.template import Template

LOST = "its replies cannot be found in what the chat template writes"
_TAG = "q7zj{}jz7q"  # letters and digits, which no escaping changes
_TAGS = re.compile(_TAG.format(r"(\d+)"))


class MessageEnds:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._frames: dict[int, list[str]] = {}  # for a count of messages, the text before each and after all

    def find(self, text: str, messages: list[Message], tools: list[dict]) -> dict[int, int]:
        """By the number of the message. One that is empty, or that the template drops, may be missing."""
        contents = [message["content"].strip() for message in messages]
        if (frame := self._frames.get(len(messages))) and all(contents):
            framed = [before + content for before, content in zip(frame, contents, strict=False)]
            if "".join(framed) + frame[-1] == text:
                return dict(enumerate(accumulate(map(len, framed))))
        tagged = self._template.render([_with_tag(m, number) for number, m in enumerate(messages)], tools)
        pieces = _TAGS.split(tagged)
        texts, numbers = pieces[::2], list(map(int, pieces[1::2]))
        if "".join(texts) != text:
            raise Unusable(LOST)
        if numbers == list(range(len(messages))) and all(map(str.endswith, texts, contents)):
            self._frames[len(messages)] = [*map(str.removesuffix, texts, contents), texts[-1]]
        return dict(zip(numbers, accumulate(map(len, texts)), strict=False))


def _with_tag(message: Message, number: int) -> Message:
    """The tag goes before any trailing white space, so that a template which trims still does."""
    content = message["content"]
    kept = content.rstrip()
    if not kept and message["role"] == "assistant":
        return message
    return message | {"content": kept + _TAG.format(number) + content[len(kept) :]}
