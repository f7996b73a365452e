"""--preview_data: the counts, the lengths, and examples as the model sees them."""

from itertools import groupby, pairwise
from typing import TYPE_CHECKING

import numpy as np

from utils.data.examples import Examples
from utils.data.prepare import PreparedData
from utils.printable import CLOSE, OPEN, printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BARS = 10
BAR_WIDTH = 40


def render_preview(data: PreparedData, tokenizer: "PreTrainedTokenizerBase", count: int) -> str:
    lines = [*data.report, "", "Tokens in a train example:", *_histogram(data.train.lengths)]
    shown = min(count, len(data.train))
    if shown:
        lines += ["", f"Trained tokens stand between {OPEN} and {CLOSE}."]
    for index in range(shown):
        tokens, loss_mask = data.train[index]
        title = f"--- Example {index + 1:,}: {len(tokens):,} tokens, {loss_mask.sum():,} trained ---"
        lines += ["", title, _marked(data.train, index, tokenizer)]
    return "\n".join(lines)


def _histogram(lengths: np.ndarray) -> list[str]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // BARS + 1
    counts = np.bincount((lengths - low) // width)
    edges = pairwise(range(low, high + width + 1, width))
    return [
        f"{start:>7,} to {min(end - 1, high):<7,} {count:>9,} {'#' * -(-BAR_WIDTH * count // counts.max())}"
        for (start, end), count in zip(edges, counts, strict=True)
    ]


def _marked(examples: Examples, index: int, tokenizer: "PreTrainedTokenizerBase") -> str:
    tokens, loss_mask = examples[index]
    pieces, end, shown = [], 0, 0
    for is_scored, run in groupby(loss_mask):
        end += len(list(run))
        # Decoded from the start: alone, a run can lose its first space or begin inside a character.
        text = tokenizer.decode(tokens[:end].tolist(), clean_up_tokenization_spaces=False)
        if end < len(tokens):
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        piece, shown = printable(text[shown:]), len(text)
        pieces.append(f"{OPEN}{piece}{CLOSE}" if is_scored else piece)
    return "".join(pieces)
