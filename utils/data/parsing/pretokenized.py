"""Rows that are tokens already, as transformers and TRL store them."""

from typing import Any

from utils.data.reading.json_rows import decoded
from utils.data.reading.records import Row, Tokens, Unusable
from utils.errors import UserError

IGNORED = -100
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")


def read_tokens(row: Row) -> Tokens:
    import numpy as np  # only here, so that prompt_eval.py --help is instant

    ids = np.array(_numbers(row.get("input_ids"), "input_ids"))
    if not len(ids):
        raise Unusable("input_ids is missing or empty")
    given = {
        name: np.array(_numbers(row[name], name))
        for name in ("labels", "attention_mask", *LOSS_MASKS)
        if row.get(name) is not None
    }
    for name, values in given.items():
        if len(values) != len(ids):
            raise UserError(
                f"{name} has {len(values):,} values and input_ids {len(ids):,}.",
                "Give one for each token: input_ids holds the prompt and the reply.",
            )
    kept, loss_mask = given.pop("attention_mask", np.ones_like(ids)) != 0, np.ones(len(ids), dtype=bool)
    for name, values in given.items():
        loss_mask &= values != (IGNORED if name == "labels" else 0)
    if (given.get("labels", ids) != ids)[loss_mask & kept].any():
        raise UserError(
            "labels differs from input_ids.",
            f"Each label is the token at the same position, or {IGNORED}. Do not shift the labels.",
        )
    if not kept.any():
        raise Unusable("input_ids is missing or empty")
    return Tokens(ids[kept], loss_mask[kept])


def _numbers(value: Any, name: str) -> list[int]:
    value = decoded(value, name)
    value = [] if value is None else value
    if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
        raise UserError(f"{name} holds {value!r:.40} where a list of whole numbers is expected.")
    return value
