"""Load a model and have it answer."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import GenerationConfig

from utils.cpu import heap
from utils.cpu.prepack import prepacking_serves
from utils.data.tokenizing.prompt_form import recall_form
from utils.data.tokenizing.tokenizer import end_token_id
from utils.errors import UserError
from utils.machine.memory import free_host_bytes, resident_bytes
from utils.model.configuration import length_limits, position_limit
from utils.model.loading import DTYPES, check_token_ids, load_model
from utils.model.objective import Objective
from utils.model.transforms.base import Placement
from utils.prompts.flags import PromptEvalFlags
from utils.prompts.generator import TextGenerator
from utils.prompts.packed_decoding import PackedDecoder

_BATCH_TOKENS = 4096  # about 2 GiB of keys and values for a 7b model
_WORKING_BYTES = 2**31  # beyond it, freed heap goes back to the system
_LEAST_PACKED_TOKENS = 1024  # fewer do not repay the start-up comparison


@dataclass(frozen=True)
class Answer:
    text: str
    ended: bool  # by a stop token, and not by the limit


def _load(generator: TextGenerator, dtype_name: str, device: torch.device) -> tuple[Any, Objective | None]:
    """Without an objective, the model is as transformers made it."""
    loaded = load_model(generator.config, generator.settings)
    model = loaded.model
    slow = model.dtype == torch.float16 and device.type == "cpu"
    dtype = DTYPES.get(dtype_name, torch.float32 if slow else model.dtype)
    if getattr(generator.config, "quantization_config", None) and not generator.settings.init_adapter:
        return model.eval(), None  # transformers has placed it, and its tensors take no other dtype
    transformed = generator.transform(loaded)
    # A prepacked weight keeps its stored dtype, and `generate` runs without autocast.
    prepack = device.type == "cpu" and model.dtype == dtype and prepacking_serves(dtype)
    generator.place(transformed, Placement(dtype, device, prepack=prepack))
    return model.eval(), Objective(transformed, dtype)


def stop_tokens(model: Any, generator: TextGenerator) -> list[int]:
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


def _progress(batches: Iterable[Any]) -> Iterable[Any]:
    return tqdm(list(batches), "Answering", leave=False, unit=" batches", disable=None)


def _generate(
    model: Any, prompts: list[list[int]], options: PromptEvalFlags, limit: int, stops: list[int]
) -> Iterator[tuple[int, list[int]]]:
    """Each answer's prompt and tokens, by transformers' own decoding."""
    # In place of the model's own, whose sampling or penalties would make the two models hard to compare.
    model.generation_config = GenerationConfig(
        eos_token_id=stops,
        pad_token_id=min(stops),
        num_beams=options.num_beams,
        num_return_sequences=options.num_return_sequences,
        do_sample=options.top_k is not None,
        top_k=options.top_k,
    )
    longest = max(map(len, prompts)) + options.max_new_tokens
    # Some models with an attention of their own ignore a padding mask, and LongRoPE goes by the longest row.
    may_pad = model.is_backend_compatible() and all(longest <= at for at in length_limits(model.config))
    for batch in _progress(_batches(prompts, options, limit, may_pad)):
        torch.manual_seed(options.seed)
        asked = [prompts[index] for index in batch]
        width = max(map(len, asked))
        ids = torch.tensor([[min(stops)] * (width - len(p)) + p for p in asked], device=model.device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in asked], device=model.device)
        room = min(limit - width, options.max_new_tokens)
        rows = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=room)
        for number, row in enumerate(rows[:, width:].tolist()):
            yield batch[number // options.num_return_sequences], row


def _packed_decoder(
    objective: Objective, prompts: list[list[int]], options: PromptEvalFlags, limit: int
) -> PackedDecoder | None:
    if options.num_beams > 1 or options.top_k is not None:
        return None
    # It sets aside room for each whole answer, which pays only if a batch holds several.
    tokens = sum(len(prompt) + options.max_new_tokens for prompt in prompts)
    if tokens < _LEAST_PACKED_TOKENS or 2 * options.max_new_tokens > _BATCH_TOKENS:
        return None
    decoder = PackedDecoder(
        objective, prompts, [min(limit - len(p), options.max_new_tokens) for p in prompts]
    )
    return decoder if decoder.serves() else None


def _decode_packed(decoder: PackedDecoder, stops: list[int]) -> Iterator[tuple[int, list[int]]]:
    for group in _progress(decoder.batches(_BATCH_TOKENS)):
        yield from zip(group.chosen.tolist(), decoder.decode(group, stops), strict=True)


def as_answer(row: list[int], tokenizer: Any, stops: list[int]) -> Answer:
    end = next((at for at, token in enumerate(row) if token in stops), len(row))
    return Answer(tokenizer.decode(row[:end], clean_up_tokenization_spaces=False).strip(), end < len(row))


def answer_all(
    generator: TextGenerator, prompts: list[list[int]], options: PromptEvalFlags
) -> list[list[Answer]]:
    """The model is freed on return, so that only one is ever in memory."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    limit = position_limit(generator.config) or sys.maxsize
    answers: list[list[Answer]] = [[] for _ in prompts]
    try:
        model, objective = _load(generator, options.dtype, device)
        check_token_ids(model, max(map(max, prompts)))
        stops = stop_tokens(model, generator)
        decoder = objective and _packed_decoder(objective, prompts, options, limit)
        rows = _decode_packed(decoder, stops) if decoder else _generate(model, prompts, options, limit, stops)
        if objective and device.type == "cpu":
            used = resident_bytes()
            objective.blocks.between = heap.keep_within(used + _WORKING_BYTES, used + free_host_bytes())
        for index, row in rows:
            answers[index].append(as_answer(row, generator.tokenizer, stops))
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{generator.name} does not fit in the GPU's memory.",
            "Give --dtype bf16 or fewer beams, or set CUDA_VISIBLE_DEVICES= to use the CPU.",
        ) from error
    finally:
        heap.return_freed_host_memory()
    return answers
