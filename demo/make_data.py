"""Writes the demo's data: café orders in words, each answered by a ticket in JSON.

The phrases are model-written, and the rows are drawn from their combinations.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path

COUNTS = ("one", "two", "three", "four", "five", "six")
SIZES = ("small", "medium", "large")
ITEMS = ("coffee", "tea", "latte", "lemonade", "smoothie", "soup", "salad", "pizza", "juice", "burger")
PHRASES = (
    "Could I get {}, please?",
    "I'd like {}.",
    "We'll have {}, thanks.",
    "Hello! Just {} for us.",
    "Can you bring {}?",
    "Let's make it {} today.",
)
TRAIN_ORDERS, TEST_ORDERS, ASKED = 150, 30, 4
WORDINGS = 2  # of each training order


def make_row(count: str, size: str, item: str, phrase: str) -> dict[str, str]:
    number = COUNTS.index(count) + 1
    return {
        "prompt": phrase.format(f"{count} {size} {item}{'s' * (number > 1)}"),
        "response": json.dumps({"item": item, "size": size, "count": number}),
    }


def write_data(folder: Path) -> None:
    """No order of the test split, from which the prompts come, is in the train split in any wording."""
    rng = random.Random(0)
    orders = rng.sample(list(product(COUNTS, SIZES, ITEMS)), TRAIN_ORDERS + TEST_ORDERS)
    train = [make_row(*o, phrase) for o in orders[:TRAIN_ORDERS] for phrase in rng.sample(PHRASES, WORDINGS)]
    test = [make_row(*order, rng.choice(PHRASES)) for order in orders[TRAIN_ORDERS:]]
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for name, rows in {"train": train, "test": test}.items():
        (folder / "data" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "prompts.txt").write_text("".join(row["prompt"] + "\n" for row in test[:ASKED]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets data/train.jsonl, data/test.jsonl and prompts.txt")
    write_data(parser.parse_args().folder)
