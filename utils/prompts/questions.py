"""The prompts to ask: a user's file, or a few model-written ones."""

from collections.abc import Collection
from pathlib import Path

from utils.data.parsing.names import PROMPTS
from utils.data.parsing.shapes import question_layout
from utils.data.reading.files import read_rows
from utils.data.reading.records import Conversation, Row, Unusable
from utils.errors import UserError

Prompt = str | Conversation  # a conversation ends where the model is to answer

BUILT_IN = {
    "English": (
        "Why is the sky blue?",
        "Give me three tips for sleeping better.",
        "Explain to a child what a bank does.",
        "A box holds 12 eggs. How many eggs are in 4 boxes?",
        "Write a short note to thank a neighbour for watering my plants.",
    ),
    "Chinese": (
        "天空为什么是蓝色的？",
        "请给我三条改善睡眠的建议。",
        "请向小朋友解释银行是做什么的。",
        "一盒有12个鸡蛋，4盒一共有多少个？",
        "写一张便条，感谢邻居帮我浇花。",
    ),
    "Japanese": (
        "空はなぜ青いのですか？",
        "よく眠るためのコツを三つ教えてください。",
        "銀行の役割を子どもに説明してください。",
        "1箱に卵が12個入っています。4箱では何個ですか？",
        "植物に水をやってくれた隣人へ、短いお礼を書いてください。",
    ),
}


def as_conversation(prompt: Prompt) -> Conversation:
    return Conversation([{"role": "user", "content": prompt}], []) if isinstance(prompt, str) else prompt


def last_turn(prompt: Prompt) -> str:
    return as_conversation(prompt).messages[-1]["content"]


def read_prompts(path: Path, notes: list[str]) -> list[Prompt]:
    """Rows are read as for training, up to their last reply. What is passed over gets a line in `notes`."""

    def is_header(columns: Collection[str]) -> bool:
        return question_layout(dict.fromkeys(columns)) is not None

    prompts = []
    for place, row in read_rows(path, is_header, notes):
        try:
            prompts.append(_prompt(row))
        except Unusable as reason:
            notes.append(f"{place} is skipped: {reason}")
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
    if not prompts:
        raise UserError(
            f"{path} holds no prompts.",
            f"Give a .txt file with one a line, or a data file with messages or {' or '.join(PROMPTS)}.",
        )
    return prompts


def _prompt(row: Row) -> Prompt:
    layout = question_layout({name: value for name, value in row.items() if value not in (None, "")})
    if not layout:
        raise Unusable("its prompt is missing or empty")
    asked = layout.question(row)
    if any("\ud800" <= character <= "\udfff" for m in asked.messages for character in m["content"]):
        raise UserError("the prompt holds half of a character.", "Remove it or complete it.")
    return last_turn(asked) if len(asked.messages) == 1 and not asked.tools else asked
