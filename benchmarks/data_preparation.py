"""Times data preparation beside TRL's, from the cache, and at ten times the size.

    python benchmarks/data_preparation.py

Needs `trl` and no network: the dialogues and the tokenizer are generated. Each figure comes from a fresh
process and runs from the JSON Lines file to tokens ready for training, without imports.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

MAX_SEQ_LEN = 512
WORDS = 30_000
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Result:
    seconds: float
    tokens: int
    peak_bytes: int


def dialogues(count: int) -> Iterator[list[str]]:
    """One to four exchanges of made-up words with Zipf's frequencies; about 200 tokens, as in rm-static."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfw"))
    words = np.array(["".join(random.choice(letters, random.integers(2, 9))) for _ in range(WORDS)], object)
    odds = np.cumsum(1 / np.arange(1, WORDS + 1))
    for _ in range(count):
        lengths = random.integers(8, 55, 2 * random.integers(1, 5))
        picked = words[np.searchsorted(odds, random.random(lengths.sum()) * odds[-1])].tolist()
        ends = lengths.cumsum().tolist()
        yield [" ".join(picked[start:end]) + "." for start, end in zip([0, *ends], ends, strict=False)]


def as_row(turns: list[str], shape: str) -> dict[str, Any]:
    if shape == "messages":
        roles = ("user", "assistant")
        return {"messages": [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)]}
    speakers = ("\n\nHuman: ", "\n\nAssistant: ")
    prompt = "".join(speakers[n % 2] + turn for n, turn in enumerate(turns[:-1])) + "\n\nAssistant:"
    # One text is the form in which TRL scores every token, and tokenizes only once.
    return {"text": f"{prompt} {turns[-1]}"}


def write_rows(path: Path, count: int, shape: str) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(as_row(turns, shape)) + "\n" for turns in dialogues(count))
    return path


def write_tokenizer(folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    texts = (as_row(turns, "text")["text"] for turns in dialogues(5_000))
    bpe.train_from_iterator(texts, 32_000, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token="<|im_end|>", chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)


def measured(prepare: Callable[[], Any], count_tokens: Callable[[Any], int]) -> Result:
    start = time.perf_counter()
    prepared = prepare()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Result(seconds, count_tokens(prepared), peak)


def ours(folder: Path, rows: Path) -> Result:
    from utils.data.prepare import prepare_data
    from utils.data.tokenizing.tokenizer import load_tokenizer
    from utils.settings import Settings

    settings = Settings(
        model_name_or_path=str(folder),
        data_path=(str(rows),),
        data_output_path=folder,
        max_seq_len=MAX_SEQ_LEN,
    )
    tokenizer = load_tokenizer(settings)
    return measured(
        lambda: prepare_data(settings, tokenizer, None),
        lambda data: len(data.train.tokens) + len(data.eval.tokens),
    )


def trl(folder: Path, rows: Path, shape: str, processes: int | None) -> Result:
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    size = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": len(tokenizer)}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size))

    def prepare(path: Path, processes: int | None) -> Any:
        config = SFTConfig(
            str(folder / "trl"),
            max_length=MAX_SEQ_LEN,
            assistant_only_loss=shape == "messages",
            dataset_num_proc=processes,
            use_cpu=True,
            bf16=False,
            report_to=[],
        )
        loaded = datasets.Dataset.from_json(str(path), cache_dir=tempfile.mkdtemp(dir=folder))
        return SFTTrainer(model, config, train_dataset=loaded, processing_class=tokenizer).train_dataset

    prepare(write_rows(folder / "warm-up.jsonl", 8, shape), None)  # its late imports are not timed
    return measured(
        lambda: prepare(rows, processes),
        lambda data: sum(min(len(ids), MAX_SEQ_LEN) for ids in data["input_ids"]),
    )


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(shape: str, method: str, rows: int, result: Result, remark: str = "") -> None:
    figures = f"{rows:>9,} {result.tokens:>12,} {result.seconds:>8.2f} {result.peak_bytes / 2**30:>9.2f}"
    print(f"{shape:<9} {method:<18} {figures}  {remark}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=76_000)
    parser.add_argument("--scale", type=int, default=10, help="the size of the large run; 1 leaves it out")
    parser.add_argument("--shapes", nargs="+", default=["text", "messages"], choices=["text", "messages"])
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["DS_ACCELERATOR"] = "cpu"  # TRL imports DeepSpeed, which otherwise prints into the table
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores")
    print(f"{'shape':<9} {'method':<18} {'rows':>9} {'tokens':>12} {'seconds':>8} {'peak GiB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_fresh_process(write_tokenizer, folder)
        for shape in options.shapes:
            rows = write_rows(folder / f"{shape}.jsonl", options.rows, shape)
            first = in_fresh_process(ours, folder, rows)
            show(shape, "step1-sft", options.rows, first)
            show(shape, "step1-sft, cached", options.rows, in_fresh_process(ours, folder, rows))
            for method, processes in (("TRL", None), (f"TRL, {cores} processes", cores)):
                result = in_fresh_process(trl, folder, rows, shape, processes)
                show(shape, method, options.rows, result, f"{result.seconds / first.seconds:.1f}x our time")
            if options.scale > 1:
                count = options.rows * options.scale
                large = in_fresh_process(ours, folder, write_rows(rows, count, shape))
                show(shape, "step1-sft", count, large, f"{large.seconds / first.seconds:.1f}x the time")


if __name__ == "__main__":
    main()
