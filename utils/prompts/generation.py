"""Load a model and have it answer."""

from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import GenerationConfig

from utils.data.prompt_form import recall_form
from utils.data.tokenizer import end_token_id
from utils.errors import UserError
from utils.model.configuration import position_limit
from utils.model.loading import DTYPES, check_token_ids, make_room_for_token, open_model, place
from utils.model.trainable import choose_trainable
from utils.prompts.options import Options
from utils.prompts.respondent import Respondent


@dataclass(frozen=True)
class Answer:
    text: str
    ended: bool  # by a stop token, and not by the limit


def _load(respondent: Respondent, dtype_name: str, device: torch.device) -> Any:
    model = open_model(respondent.config, respondent.settings)
    slow = model.dtype == torch.float16 and device.type == "cpu"
    dtype = DTYPES.get(dtype_name, torch.float32 if slow else model.dtype)
    if respondent.settings.init_adapter:
        make_room_for_token(model, max(recall_form(respondent.tokenizer)[1], default=0))
        choose_trainable(model, respondent.settings, eot_token_id=None)
    elif getattr(respondent.config, "quantization_config", None):
        return model.eval()  # transformers has placed it, and its tensors take no other dtype
    else:
        model.requires_grad_(False)
    place(model, dtype, device, partition=None)
    return model.eval()


def _stop_tokens(model: Any, respondent: Respondent) -> list[int]:
    tokenizer, own = respondent.tokenizer, model.generation_config.eos_token_id
    stops = [*recall_form(tokenizer)[1], end_token_id(tokenizer, respondent.settings), tokenizer.eos_token_id]
    stops += own if isinstance(own, list) else [own]
    return [token for token in dict.fromkeys(stops) if token is not None]


def _answers(model: Any, tokenizer: Any, prompt: list[int], most_tokens: int) -> list[Answer]:
    ids = torch.tensor([prompt], device=model.device)
    rows = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most_tokens)
    stops, answers = model.generation_config.eos_token_id, []
    for row in rows[:, len(prompt) :].tolist():
        end = next((at for at, token in enumerate(row) if token in stops), len(row))
        text = tokenizer.decode(row[:end], clean_up_tokenization_spaces=False)
        answers.append(Answer(text.strip(), ended=end < len(row)))
    return answers


def answer_all(respondent: Respondent, prompts: list[list[int]], options: Options) -> list[list[Answer]]:
    """The model is freed on return, so that only one is ever in memory."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    limit = position_limit(respondent.config)
    try:
        model = _load(respondent, options.dtype, device)
        check_token_ids(model, max(map(max, prompts)))
        stops = _stop_tokens(model, respondent)
        # In place of the model's own, whose sampling or penalties would make the two models hard to compare.
        model.generation_config = GenerationConfig(
            eos_token_id=stops,
            pad_token_id=min(stops),
            num_beams=options.num_beams,
            num_return_sequences=options.num_return_sequences,
            do_sample=options.top_k is not None,
            top_k=options.top_k,
        )
        answers = []
        for prompt in tqdm(prompts, "Answering", leave=False, unit=" prompts", disable=None):
            torch.manual_seed(options.seed)
            room = limit - len(prompt) if limit else options.max_new_tokens
            answers.append(_answers(model, respondent.tokenizer, prompt, min(room, options.max_new_tokens)))
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{respondent.name} does not fit in the GPU's memory.",
            "Give --dtype bf16 or fewer beams, or set CUDA_VISIBLE_DEVICES= to use the CPU.",
        ) from error
    return answers
