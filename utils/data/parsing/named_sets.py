"""The data sets that DeepSpeed-Chat knows by name, and the text that it makes of each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from utils.data.parsing.shapes import Shape
from utils.data.reading.records import Row, Text, Unusable, required_text

LOCAL_JSON = "local/jsonfile"
_CITATION = re.compile(r"\s*\[\d+(?:\s*[,-]\s*\d+)*\]")


@dataclass(frozen=True)
class NamedSet:
    shape: Shape
    eval_split: str | None = None  # without one, a tenth of the train split
    repository: str | None = None  # on the Hub, where it differs from the name
    config: str | None = None


def _field(row: Row, path: str) -> str:
    """The text at a path such as `answers.ja.0.text`."""
    value: Any = row
    for step in path.split("."):
        try:
            value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            value = None
    return required_text(value, path)


def _number(row: Row, column: str) -> float:
    try:
        return float(_field(row, column))
    except ValueError:
        raise Unusable(f"{column} is not a number") from None


def _dialogue(prompt: str, reply: str) -> Text:
    return Text(f" Human: {prompt} Assistant:", f" {reply}")


def _shape(columns: str, read: Callable[[Row], Text]) -> Shape:
    return Shape(tuple(columns.split()), read, scores_all=True)


def _asks(prompt: str, reply: str) -> Shape:
    columns = " ".join(path.split(".")[0] for path in (prompt, reply))
    return _shape(columns, lambda row: _dialogue(_field(row, prompt), _field(row, reply)))


def _webgpt(row: Row) -> Text:
    best = "answer_0" if _number(row, "score_0") >= _number(row, "score_1") else "answer_1"
    answer = required_text(_CITATION.sub("", _field(row, best)), best)
    return _dialogue(_field(row, "question.full_text"), answer)


def _shp(row: Row) -> Text:
    best = "human_ref_a" if _number(row, "labels") == 1 else "human_ref_b"
    return _dialogue(_field(row, "history"), _field(row, best))


def _vicuna(row: Row) -> Text:
    prompt = _field(row, "prompt").replace("USER", "Human").replace("ASSISTANT", "Assistant")
    return Text(prompt, " " + _field(row, "label"))


def _local_json(row: Row) -> Text:
    return Text(" " + _field(row, "prompt"), " " + _field(row, "chosen"))


def _mkqa(language: str) -> NamedSet:
    shape = _asks(f"queries.{language}", f"answers.{language}.0.text")
    return NamedSet(shape, repository="apple/mkqa")


_CHOSEN = NamedSet(
    _shape("prompt chosen", lambda row: Text(_field(row, "prompt"), _field(row, "chosen"))), "test"
)
_MIRACL = NamedSet(_asks("query", "positive_passages.0.text"), "dev")

NAMED_SETS = {
    "Dahoas/rm-static": _CHOSEN,
    "Dahoas/full-hh-rlhf": _CHOSEN,
    "yitingxie/rlhf-reward-datasets": _CHOSEN,
    "Dahoas/synthetic-instruct-gptj-pairwise": NamedSet(_asks("prompt", "chosen")),
    "openai/webgpt_comparisons": NamedSet(_shape("question answer_0 answer_1 score_0 score_1", _webgpt)),
    "stanfordnlp/SHP": NamedSet(_shape("history human_ref_a human_ref_b labels", _shp), "validation"),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": NamedSet(_shape("prompt label", _vicuna), "test"),
    "wangrui6/Zhihu-KOL": NamedSet(_asks("instruction", "response")),
    "Cohere/miracl-zh-queries-22-12": _MIRACL,
    "Cohere/miracl-ja-queries-22-12": _MIRACL,
    "Hello-SimpleAI/HC3-Chinese": NamedSet(_asks("question", "human_answers.0"), config="all"),
    "mkqa-Chinese": _mkqa("zh_cn"),
    "mkqa-Japanese": _mkqa("ja"),
    "lmqg/qg_jaquad": NamedSet(_asks("question", "sentence"), "validation"),
    "lmqg/qag_jaquad": NamedSet(_asks("questions.0", "paragraph"), "validation"),
    LOCAL_JSON: NamedSet(_shape("prompt chosen", _local_json), "eval"),
}


def find_named_set(path: str) -> NamedSet | None:
    """A name matches anywhere in the path, so that a local copy counts."""
    return next((named for name, named in NAMED_SETS.items() if name in path), None)
