"""What the names of columns and fields usually mean. In each list, the first that is present wins."""

import re
from collections.abc import Collection
from functools import lru_cache

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
REPLIES = ("chosen", "response", "completion", "output", "solution", "answer", "preferred_output")
# These mean a prompt and its reply only side by side: `user` alone is more often a name.
PAIRS = (
    ("user", "assistant"),
    ("human", "assistant"),
    ("input", "target"),
    ("inputs", "targets"),
    ("input_text", "output_text"),
    ("text_input", "output"),
)
ALPACA = ("instruction", "output")
# Pairs that are by convention two halves of one text, not a question and its answer.
JOINED = (("prompt", "chosen"), ("prompt", "completion"))
INPUTS = ("input", "context")
PASSAGES = ("contexts", "passage", "passages", "paragraph", "article", "document", "documents")
CONTEXTS = (*INPUTS, *PASSAGES)
OPTIONS = ("options", "choices", "answer_choices", "answer_options", "endings")
# The reply, where a row has options.
CHOICES = (
    "answerkey",
    "answer_key",
    "correct_answer",
    "correct_option",
    "correct",
    "answer_idx",
    "cop",
    "label",
)
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TOOLS = ("tools", "functions", "toolconfig", "tool_config")
VERDICTS = ("kto_tag", "label")
TEXTS = ("text", "chosen")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")

_REASONING = {"reasoning", "thinking", "think", "thought", "thoughts", "cot", "rationale", "scratchpad"}
_METADATA = """
    id ids uid uuid guid idx index unnamed key hash sha md5 signature url uri link path file filename
    date time timestamp year created updated added version schemaversion license licence copyright
    source sources src origin original dataset subset split dump domain repo author model generator
    lang language locale meta metadata info stats count length len size tokens num score scores
    title note notes comment comments effort level mode rejected header country
"""
_METADATA_WORDS = frozenset(_METADATA.split())  # as the last word of a name
_ABOUT_ANOTHER = ("rejected", "non", "original", "has", "num", "meta", "metadata")  # as the first


def first_of(names: tuple[str, ...], columns: Collection[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def name_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


@lru_cache(maxsize=4096)
def is_metadata(name: str) -> bool:
    """Whether a field says something about its row. `source_url` does, and `source_text` does not."""
    words = [word for word in name_words(name) if not word.isdigit()]
    return not name or not _METADATA_WORDS.isdisjoint(words[-1:]) or (words or [""])[0] in _ABOUT_ANOTHER


@lru_cache(maxsize=4096)
def is_reasoning(name: str) -> bool:
    words = name_words(name.replace("reasoningcontent", "reasoning"))
    return not (_REASONING.isdisjoint(words) or is_metadata(name) or words[-1] in ("type", "category"))
