"""Small tokenizers, data files, and ways to read examples back."""

import json
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

WORDS = [
    "the",
    "cat",
    "cats",
    "sat",
    "sunflower",
    "sun",
    "flower",
    "is",
    "42",
    "user",
    "assistant",
    "née",
    "猫",
]
SPECIAL = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>", "<|end|>"]


def make_tokenizer(frame="$A", kind="bytes"):
    """`frame` is what it makes of a text: `</s> $A` is OPT's way. Its pad token is its end token."""
    backend = Tokenizer(models.BPE())
    text = [" ".join(WORDS), *WORDS, "\n\nHuman: Assistant: \n\n"] * 4
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n", "🙂"]
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(text, trainer)
    framing = processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("</s>", 2)])
    trimming = [processors.ByteLevel(trim_offsets=True)] if kind == "bytes" else []
    backend.post_processor = processors.Sequence([*trimming, framing])
    begin = "</s>" if frame.startswith("</s>") else "<s>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=begin, eos_token="</s>", pad_token="</s>"
    )


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(count, word="row"):
    return [{"prompt": f"{word} {n}", "chosen": " is", "rejected": " no"} for n in range(count)]


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def texts(examples, tokenizer):
    return [tokenizer.decode(examples[n][0].tolist()) for n in range(len(examples))]


def row_numbers(examples, tokenizer):
    return [int(next(word for word in text.split() if word.isdigit())) for text in texts(examples, tokenizer)]


def scored(examples, tokenizer, index=0):
    """The runs of scored tokens, as text."""
    runs = groupby(zip(*examples[index], strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([int(token) for token, _ in run]) for is_scored, run in runs if is_scored]


def reported(data):
    return "\n".join(data.report)
