"""Replace the output folder's model, only once a whole result exists."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from utils.errors import UserError
from utils.output.folder import MODEL_FILES, REPLACED, STAGING, checkpoint_steps, flush_to_disk, matching

# An earlier model's, which would be read together with the new one's.
_BESIDE_A_MODEL = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates",
)


def _move_in(staging: Path, folder: Path) -> None:
    """Renames only, undone if one fails. config.json leaves first and comes last, so a mix never loads."""
    new = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
    old = matching(folder, MODEL_FILES + _BESIDE_A_MODEL) | {
        folder / p.name for p in new if (folder / p.name).exists()
    }
    previous = folder / REPLACED
    previous.mkdir(exist_ok=True)
    for path in previous.iterdir():  # left by a run that was killed here
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    moves = [
        (path, previous / path.name) for path in sorted(old, key=lambda path: path.name != "config.json")
    ]
    moves += [(path, folder / path.name) for path in new]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        previous.rmdir()
        raise
    flush_to_disk(folder)
    shutil.rmtree(previous)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to write into, whose contents replace the old model if the block ends well."""
    staging = folder / STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging
        flush_to_disk(*staging.rglob("*"))
        _move_in(staging, folder)
        staging.rmdir()
    except (OSError, SafetensorError) as error:
        cure = f"What was in {folder} is unchanged."
        if (staging / "adapter" / "adapter_config.json").exists():
            with suppress(OSError):  # out of the way of the next attempt
                staging = staging.rename(folder / time.strftime("unfinished-%Y%m%d-%H%M%S"))
            cure += f" The trained adapter is complete, in {staging / 'adapter'}."
        else:
            shutil.rmtree(staging, ignore_errors=True)
        if steps := checkpoint_steps(folder):
            cure += f"\nRun again, without --overwrite_output_dir, to resume after step {steps[-1]}."
        raise UserError(f"Saving failed: {error}", cure) from error
