"""Load a model and have it answer."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import GenerationConfig

from utils.data.tokenizing.prompt_form import recall_form
from utils.data.tokenizing.tokenizer import end_token_id
from utils.errors import UserError
from utils.model.configuration import position_limit
from utils.model.loading import DTYPES, check_token_ids, load_model
from utils.model.transforms.base import Placement
from utils.prompts.flags import PromptEvalFlags
from utils.prompts.generator import TextGenerator

_BATCH_TOKENS = 4096  # about 2 GiB of keys and values for a 7b model


@dataclass(frozen=True)
class Answer:
    text: str
    ended: bool  # by a stop token, and not by the limit


def _load(generator: TextGenerator, dtype_name: str, device: torch.device) -> Any:
    loaded = load_model(generator.config, generator.settings)
    model = loaded.model
    slow = model.dtype == torch.float16 and device.type == "cpu"
    dtype = DTYPES.get(dtype_name, torch.float32 if slow else model.dtype)
    if getattr(generator.config, "quantization_config", None) and not generator.settings.init_adapter:
        return model.eval()  # transformers has placed it, and its tensors take no other dtype
    generator.place(generator.transform(loaded), Placement(dtype, device))
    return model.eval()


def _stop_tokens(model: Any, generator: TextGenerator) -> list[int]:
    tokenizer, own = generator.tokenizer, model.generation_config.eos_token_id
    stops = [*recall_form(tokenizer)[1], end_token_id(tokenizer, generator.settings), tokenizer.eos_token_id]
    stops += own if isinstance(own, list) else [own]
    return [token for token in dict.fromkeys(stops) if token is not None]


def _batches(
    prompts: list[list[int]], options: PromptEvalFlags, limit: int, may_pad: bool
) -> Iterator[list[int]]:
    """Indices of prompts of like length. A token costs a pass over the weights, however many share it."""
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        width = len(prompts[index]) + options.max_new_tokens
        tokens = width * options.num_beams * (len(batch) + 1)
        # A sample must not depend on which other prompts are asked.
        if batch and not (may_pad and options.top_k is None and width <= limit and tokens <= _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _answers(model: Any, tokenizer: Any, prompts: list[list[int]], most_tokens: int) -> list[Answer]:
    stops, width = model.generation_config.eos_token_id, max(map(len, prompts))
    ids = torch.tensor([[min(stops)] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    rows, answers = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=most_tokens), []
    for row in rows[:, width:].tolist():
        end = next((at for at, token in enumerate(row) if token in stops), len(row))
        text = tokenizer.decode(row[:end], clean_up_tokenization_spaces=False)
        answers.append(Answer(text.strip(), ended=end < len(row)))
    return answers


def answer_all(
    generator: TextGenerator, prompts: list[list[int]], options: PromptEvalFlags
) -> list[list[Answer]]:
    """The model is freed on return, so that only one is ever in memory."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    limit, each = position_limit(generator.config) or sys.maxsize, options.num_return_sequences
    try:
        model = _load(generator, options.dtype, device)
        check_token_ids(model, max(map(max, prompts)))
        stops = _stop_tokens(model, generator)
        # In place of the model's own, whose sampling or penalties would make the two models hard to compare.
        model.generation_config = GenerationConfig(
            eos_token_id=stops,
            pad_token_id=min(stops),
            num_beams=options.num_beams,
            num_return_sequences=options.num_return_sequences,
            do_sample=options.top_k is not None,
            top_k=options.top_k,
        )
        answers: list[list[Answer]] = [[] for _ in prompts]
        # Some models with an attention of their own take no notice of a padding mask.
        batches = list(_batches(prompts, options, limit, may_pad=model.is_backend_compatible()))
        for batch in tqdm(batches, "Answering", leave=False, unit=" batches", disable=None):
            torch.manual_seed(options.seed)
            asked = [prompts[index] for index in batch]
            room = min(limit - max(map(len, asked)), options.max_new_tokens)
            for number, answer in enumerate(_answers(model, generator.tokenizer, asked, room)):
                answers[batch[number // each]].append(answer)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{generator.name} does not fit in the GPU's memory.",
            "Give --dtype bf16 or fewer beams, or set CUDA_VISIBLE_DEVICES= to use the CPU.",
        ) from error
    return answers
