"""From the flags to tokenized train and evaluation examples."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from utils.data.examples import Examples
from utils.data.split import cut
from utils.data.tokenizer import end_token_id
from utils.errors import UserError
from utils.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class PreparedData:
    train: Examples
    eval: Examples
    max_seq_len: int
    largest_token_id: int
    stop_token_ids: tuple[int, ...]
    report: tuple[str, ...]


def prepare_data(
    settings: Settings, tokenizer: "PreTrainedTokenizerBase", position_limit: int | None
) -> PreparedData:
    import datasets

    named = any("Dahoas/" in path for path in settings.data_path)
    limit = settings.max_seq_len or min(512 if named else 4096, position_limit or 4096)
    if position_limit and limit > position_limit:
        raise UserError(f"--max_seq_len {limit} is beyond the model's {position_limit} positions.")
    end = end_token_id(tokenizer, settings)
    rows: dict[str, list[list[int]]] = {"train": [], "test": []}
    for name in settings.data_path:
        if Path(name).is_file():
            whole = datasets.load_dataset("json", data_files=name)["train"]
            splits = whole.train_test_split(0.05, seed=settings.seed)
        elif Path(name, "dataset_dict.json").exists():
            splits = datasets.load_from_disk(name)
        else:
            splits = datasets.load_dataset(name)
        shares = settings.data_split or ((2, 4, 4) if named else (1, 0, 0))
        for split, found in rows.items():
            chosen = splits[split].select(cut(len(splits[split]), shares, settings.seed)[0])
            texts = [row["prompt"] + row["chosen"] for row in chosen]
            found += [[*ids, end][:limit] for ids in tokenizer(texts, verbose=False).input_ids]
    train = Examples.from_lists(rows["train"])
    held_out = Examples.from_lists(rows["test"][: settings.max_eval_examples])
    largest = int(max(train.tokens.max(), held_out.tokens.max(initial=0)))
    report = (f"{len(train):,} train and {len(held_out):,} evaluation examples",)
    return PreparedData(train, held_out, limit, largest, (end,), report)
