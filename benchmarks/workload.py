"""Writes a model with random weights, and data for it, with no network."""

import argparse
import hashlib
import string
import tempfile
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import torch
import transformers

from benchmarks.options import SEED
from benchmarks.shapes import LENGTHS, SHAPES, Lengths, Shape
from utils.data.batching.steps import count_steps, training_steps

SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")  # OPT's, at its ids
RM_STATIC_ROWS = (15_252, 1_021)  # step 1's share of it


def write_once(folder: Path, write: Callable[[Path], None]) -> Path:
    """Keeps a folder that exists. One that was cut short never gets the name."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            write(Path(draft, folder.name))
            Path(draft, folder.name).rename(folder)
    return folder


def word_tokenizer(vocabulary: int) -> transformers.PreTrainedTokenizerFast:
    """One token a word. Like OPT's, it puts the end token first."""
    words = map("".join, product(string.ascii_lowercase, repeat=4))
    tokens = [*SPECIAL_TOKENS, *islice(words, vocabulary - len(SPECIAL_TOKENS))]
    ids = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="</s> $A", special_tokens=[("</s>", ids["</s>"])]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="</s>", eos_token="</s>", pad_token="<pad>", unk_token="<unk>"
    )


def config_of(shape: Shape) -> transformers.PreTrainedConfig:
    sizes: dict[str, Any] = {"word_embed_proj_dim": shape.width, "ffn_dim": 4 * shape.width}
    if shape.family != "opt":
        sizes = {
            "num_key_value_heads": shape.key_heads,
            "head_dim": shape.head_size,
            "intermediate_size": shape.inner,
            "max_position_embeddings": 2**18,
        }
    if shape.experts:
        sizes |= {
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.active_experts,
            "moe_intermediate_size": shape.inner,
        }
    return transformers.AutoConfig.for_model(
        shape.family,
        vocab_size=shape.vocabulary,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        **{"tie_word_embeddings": True} | sizes | shape.others,
    )


@torch.no_grad()
def write_model(folder: Path, shape: Shape) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(shape)).half()
    model.to_empty(device="cpu")
    model.tie_weights()
    # Drawing 1.3 billion numbers is slow, so every matrix is a window on one pool of them.
    generator = torch.Generator().manual_seed(0)
    slack = 2**20
    size = slack + max(parameter.numel() for parameter in model.parameters())
    pool = torch.empty(size).normal_(std=0.02, generator=generator).half()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(0 if name.endswith("bias") else 1)
        else:
            start = int(torch.randint(slack, (), generator=generator))
            parameter.copy_(pool[start : start + parameter.numel()].view_as(parameter))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    word_tokenizer(shape.vocabulary).save_pretrained(folder)


def single_token_words(tokenizer: transformers.PreTrainedTokenizerBase) -> np.ndarray:
    """Words that cost one token after a space, so that a text's length is known for any tokenizer."""
    stems = {token.lstrip("Ġ▁") for token in tokenizer.get_vocab()}
    words = sorted(stem for stem in stems if stem.isascii() and stem.isalpha())
    once = tokenizer([f" {word}" for word in words]).input_ids
    twice = tokenizer([f" {word} {word}" for word in words]).input_ids
    return np.array([word for word, a, b in zip(words, once, twice, strict=True) if len(b) == len(a) + 1])


def row_lengths(lengths: Lengths, rows: int, examples_per_step: int, rng: np.random.Generator) -> np.ndarray:
    """Each step spans the whole distribution, so that a run of two steps is as typical as an epoch."""
    found = np.zeros(rows, dtype=int)
    for step in training_steps(rows, examples_per_step, count_steps(rows, examples_per_step, 1, None), SEED):
        size = len(step.examples)
        shares = (rng.permutation(size) + rng.uniform(0.01, 0.99, size)) / size
        found[step.examples] = [lengths.quantile(share) for share in shares]
    return found


def write_data(
    folder: Path, model: str, lengths: Lengths, rows: tuple[int, int], examples_per_step: int
) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rng = np.random.default_rng(0)
    words = rng.permutation(single_token_words(tokenizer))
    added_tokens = len(tokenizer(f" {words[0]}").input_ids)  # those before a text, and one end token
    # Zipf's law gives a model something to learn within a few steps, so that final losses can be compared.
    weights = 1 / np.arange(1, len(words) + 1)
    prefixes = [
        " " + " ".join(rng.choice(words, lengths.prefix_tokens)) for _ in range(lengths.prefixes)
    ] or [""]
    (folder / "data").mkdir(parents=True)
    for split, count in zip(("train", "test"), rows, strict=True):
        sizes = np.maximum(row_lengths(lengths, count, examples_per_step, rng) - added_tokens, 2)
        drawn = rng.choice(words, sizes.sum(), p=weights / weights.sum())
        texts = [text.tolist() for text in np.split(drawn, sizes.cumsum()[:-1])]
        cuts = [max(1, int(len(text) * (1 - (lengths.scored or 0.5)))) for text in texts]
        prompts = [
            f"{prefixes[n % len(prefixes)]} {' '.join(text[: cuts[n]])}" for n, text in enumerate(texts)
        ]
        replies = [" " + " ".join(text[cuts[n] :]) for n, text in enumerate(texts)]
        columns = {"prompt": prompts, "chosen" if lengths.scored is None else "completion": replies}
        pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"data/{split}-00000-of-00001.parquet")


def model_folder(work: Path, shape: str) -> Path:
    return write_once(work / f"model-{shape}", lambda folder: write_model(folder, SHAPES[shape]))


def data_folder(work: Path, model: str, lengths: str, rows: tuple[int, int], examples_per_step: int) -> Path:
    key = hashlib.sha256(repr((model, LENGTHS[lengths], rows, examples_per_step)).encode()).hexdigest()[:8]
    return write_once(
        work / f"{lengths}-{key}",
        lambda folder: write_data(folder, model, LENGTHS[lengths], rows, examples_per_step),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workload", description=__doc__)
    parser.add_argument("work", type=Path, help="gets model-SHAPE/ and epoch-SHAPE/, unless they are there")
    parser.add_argument("--shape", choices=SHAPES, default="1.3b")
    parser.add_argument("--rows", type=int, nargs=2, default=RM_STATIC_ROWS, metavar=("TRAIN", "EVAL"))
    given = parser.parse_args()
    model = model_folder(given.work, given.shape)
    data = write_once(
        given.work / f"epoch-{given.shape}",
        lambda folder: write_data(folder, str(model), LENGTHS["chat"], given.rows, examples_per_step=128),
    )
    print(f"MODEL={model} DATA={data}")


if __name__ == "__main__":
    main()
