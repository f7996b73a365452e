"""--init_adapter: reads the weights in a LoRA run's checkpoint."""

from pathlib import Path

from torch import Tensor

from utils.checkpoint_format import find_damage, open_tensors, read_state
from utils.data.tokenizing.tokenizer import end_token_id, load_tokenizer, new_token_ids
from utils.errors import UserError
from utils.settings import Settings

_WEIGHT = "weight/"


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Each trainable parameter by its name, once the checksums are verified."""
    try:
        damage = find_damage(folder)
    except UserError as error:  # its advice is for a run that resumes
        raise UserError(
            f"The checkpoint {folder} is in a format that this release cannot read.",
            "Use the release that wrote it.",
        ) from error
    if damage:
        raise UserError(f"The checkpoint {folder} is damaged: {damage}.", "Give another checkpoint.")
    with open_tensors(folder) as files:
        names = (name for name in files if name.startswith(_WEIGHT))
        return {name.removeprefix(_WEIGHT): files[name].get_tensor(name).clone() for name in names}


def trained_token_ids(folder: Path, settings: Settings) -> set[int]:
    """Of the rows that the checkpoint's run chose to train, provided that its flags are given again."""
    choices, tokenizer = read_state(folder).get("choices"), load_tokenizer(settings)
    if choices is None:  # release 0.1.0 trained only the row of --add_eot_token
        return {end_token_id(tokenizer, settings)}
    return {*new_token_ids(tokenizer, settings), *choices["untrained_token_ids"]}
