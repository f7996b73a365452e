"""What it means when the libraries fail to fetch or read a model."""

import errno
import importlib.util
import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError

from utils.errors import UserError, error_chain
from utils.hub import explain_hub_error, hub_failure, without_credentials
from utils.model import model_folder

_DAMAGED_WEIGHTS = re.compile(r"PytorchStreamReader|unexpected EOF|Unable to load weights from")


def needs_remote_code(name: str) -> UserError:
    return UserError(
        f"{name!r} comes with its own Python code, which would run on this machine with your rights.",
        "Read that code, and if you trust it add --trust_remote_code.",
    )


def _explain(name: str, error: Exception) -> UserError | None:
    if explained := explain_hub_error(name, error):
        return explained
    text = without_credentials(" ".join(str(error).split()))
    chain = error_chain(error)
    codes = {link.errno for link in chain if isinstance(link, OSError)}
    if "does not appear to have" in text and not Path(name).is_dir():
        # transformers says this of weights that are gated or out of reach too, and drops the reason.
        failure = hub_failure(name, "model.safetensors")
        if failure and (explained := explain_hub_error(name, failure)):
            return explained
    if "trust_remote_code=True" in text:
        return needs_remote_code(name)
    if unknown := re.search(r"has model type `(.*?)` but", text):
        return UserError(
            f"{name!r} is a {unknown[1]!r} model, which this version of transformers does not know.",
            "Upgrade transformers, or choose another model.",
        )
    if "`tiktoken` is required" in text and not importlib.util.find_spec("sentencepiece"):
        # transformers tries a tokenizer.model as a tiktoken file only after SentencePiece has failed.
        return UserError(
            f"The tokenizer of {name!r} has no tokenizer.json, and nothing installed reads its file.",
            "Run `pip install sentencepiece`, or `pip install tiktoken` if it is a tiktoken file.",
        )
    if "ignore_mismatched_sizes" in text:
        return UserError(
            f"The weights of {name!r} do not have the shapes that its config.json gives.",
            "Restore the config.json that was saved with these weights.",
        )
    if codes & {errno.ENOSPC, errno.EDQUOT}:
        return UserError(f"The disk filled up while fetching {name!r}.", "Set HF_HOME to a larger disk.")
    if "not in the zipfile format" in text:
        return UserError(
            f"The weights of {name!r} are in the .bin format of before torch 1.6, which torch cannot load "
            "safely, or else are truncated or damaged.",
            "Fetch the model as safetensors, or load it with torch 2.13 and save it with `save_pretrained`.",
        )
    if isinstance(error, pickle.UnpicklingError):
        # torch's own message suggests turning its safety check off.
        return UserError(
            f"The weights of {name!r} are damaged, or hold Python objects that are not safe to load.",
            "Fetch the model again, as safetensors if there is a choice.",
        )
    damage = SafetensorError | EOFError | json.JSONDecodeError | UnicodeDecodeError
    # EINVAL: torch seeks to before the start of a zip whose end is missing.
    if (
        any(isinstance(link, damage) for link in chain)
        or errno.EINVAL in codes
        or _DAMAGED_WEIGHTS.search(text)
    ):
        return UserError(
            f"A file of {name!r} is truncated or damaged: {text[:300]}", model_folder.DOWNLOAD_AGAIN
        )
    if isinstance(error, OSError | ValueError | ImportError | hub_errors.StrictDataclassError):
        return UserError(f"{name!r} cannot be loaded: {text[:500]}")
    return None


@contextmanager
def explain_loading(name: str) -> Iterator[None]:
    """Turn the libraries' failures to fetch or read the model `name` into UserErrors."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        model_folder.refuse_small_pointers(Path(name))
        if explained := _explain(name, error):
            raise explained from error
        raise
