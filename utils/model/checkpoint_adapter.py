"""Reads a checkpoint's weights, for every use but resuming."""

from pathlib import Path

import torch
from torch import Tensor, nn

from lora import full_shape, gathered
from utils.checkpoint_format import WEIGHT, find_damage, open_tensors, read_state
from utils.data.tokenizing.tokenizer import end_token_id, load_tokenizer, new_token_ids
from utils.errors import UserError
from utils.settings import Settings


def require_intact(folder: Path) -> None:
    try:
        damage = find_damage(folder)
    except UserError as error:  # its advice is for a run that resumes
        raise UserError(
            f"The checkpoint {folder} is in a format that this release cannot read.",
            "Use the release that wrote it.",
        ) from error
    if damage:
        raise UserError(f"The checkpoint {folder} is damaged: {damage}.", "Give another checkpoint.")


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Each trainable parameter by its name, once the checksums are verified."""
    require_intact(folder)
    with open_tensors(folder) as files:
        names = (name for name in files if name.startswith(WEIGHT))
        return {name.removeprefix(WEIGHT): files[name].get_tensor(name).clone() for name in names}


@torch.no_grad()
def copy_weights(folder: Path, model: nn.Module, prefix: str = WEIGHT) -> None:
    """Into a placed model that is built as the checkpoint's was, one tensor at a time."""
    parameters = dict(model.named_parameters())
    with open_tensors(folder) as files:
        stored = {key.removeprefix(prefix) for key in files if key.startswith(prefix)}
        for name in sorted(stored | {name for name in parameters if parameters[name].requires_grad}):
            value = files[prefix + name].get_tensor(prefix + name) if name in stored else None
            if value is None or name not in parameters or value.shape != full_shape(parameters[name]):
                raise UserError(
                    f"The checkpoint {folder} and its base model do not agree on {name}.",
                    "Use the base model and the version of transformers that its run had.",
                )
            with gathered([parameters[name]], modify=True):
                parameters[name].copy_(value)


def trained_token_ids(folder: Path, settings: Settings) -> set[int]:
    """Of the rows that the checkpoint's run chose to train, provided that its flags are given again."""
    choices, tokenizer = read_state(folder).get("choices"), load_tokenizer(settings)
    if choices is None:  # release 0.1.0 trained only the row of --add_eot_token
        return {end_token_id(tokenizer, settings)}
    return {*new_token_ids(tokenizer, settings), *choices["untrained_token_ids"]}
