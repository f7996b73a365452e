"""The prompts to ask: a user's file, or a few model-written ones."""

from collections.abc import Collection
from pathlib import Path

from utils.data.parsing.names import PROMPTS
from utils.data.reading.files import read_rows
from utils.data.reading.records import optional_text
from utils.errors import UserError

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


def _column(columns: Collection[str]) -> str:
    return next((name for name in (*PROMPTS, "text") if name in columns), "")


def read_prompts(path: Path, notes: list[str]) -> list[str]:
    """Whatever is passed over gets a line in `notes`."""
    rows = list(read_rows(path, lambda columns: bool(_column(columns)), notes))
    column = _column({name for _, row in rows for name in row})
    prompts = []
    for place, row in rows if column else ():
        if isinstance(row.get(column), dict | list | bytes):
            raise UserError(f"{place}: {column} is not text.", "Give each prompt as one string.")
        prompt = optional_text(row.get(column), column)
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise UserError(f"{place}: {column} holds half of a character.", "Remove it or complete it.")
        if prompt.strip():
            prompts.append(prompt)
        else:
            notes.append(f"{place} is skipped: its {column} is missing or empty")
    if not prompts:
        raise UserError(
            f"{path} holds no prompts.",
            f"Give a .txt file with one a line, or a data file with a column called {' or '.join(PROMPTS)}.",
        )
    return prompts
