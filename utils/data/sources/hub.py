"""A Hub data set as local files, which `datasets` downloads."""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from utils.data.sources.folders import Splits
from utils.errors import UserError

# The Hub converts data sets to Parquet on this branch, a folder for each configuration.
PARQUET_BRANCH = "refs/convert/parquet"
ANSWER_SECONDS = 10


def hub_splits(repository: str, config: str | None, cache_folder: Path) -> Splits:
    """Remembers the files of each commit, since importing `datasets` and asking it takes seconds."""
    name = hashlib.sha256(f"{repository}:{config}".encode()).hexdigest()[:32]
    note = cache_folder / f"hub-{name}.json"
    commit, has_script = _look_up(repository)
    with FileLock(note.with_suffix(".lock")):
        if splits := _remembered(note, commit):
            return splits
        files = {
            str(split): [shard["filename"] for shard in rows.cache_files]
            for split, rows in _download(repository, config, has_script).items()
        }
        note.write_text(json.dumps({"commit": commit, "files": files}))
    return _as_paths(files)


def _as_paths(files: dict[str, list[str]]) -> Splits:
    return {split: [Path(name) for name in names] for split, names in files.items()}


def _remembered(note: Path, commit: str | None) -> Splits:
    try:
        known = json.loads(note.read_bytes())
    except (OSError, ValueError):
        return {}
    splits = _as_paths(known["files"])
    present = all(file.is_file() for files in splits.values() for file in files)
    return splits if present and commit in (None, known["commit"]) else {}


def _look_up(repository: str) -> tuple[str | None, bool]:
    """Its latest commit, and whether it has a loader script."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().dataset_info(repository, timeout=ANSWER_SECONDS)
    except Exception:  # Offline, the last download serves. Without one, downloading says what is wrong.
        return None, False
    script = f"{repository.rpartition('/')[2]}.py"
    return info.sha, any(file.rfilename == script for file in info.siblings or ())


def _download(repository: str, config: str | None, has_script: bool) -> Any:
    import datasets

    from utils.hub import without_credentials

    try:
        # Asked for a script set, `datasets` refuses only until it has cached any part of it. From then on it
        # looks for the configuration in that cache, so its refusal cannot be the sign of a script.
        if not has_script:
            return datasets.load_dataset(repository, config, keep_in_memory=False)
        folder = _converted_config(repository, config)
        return datasets.load_dataset(
            repository, data_dir=folder, revision=PARQUET_BRANCH, keep_in_memory=False
        )
    except UserError:
        raise
    except Exception as error:  # The Hub client, its HTTP library and each file format raise their own kinds.
        raise UserError(
            f"{repository} is not a file or folder here, and the Hub did not supply it: "
            f"{without_credentials(str(error.__cause__ or error))}",
            "Check the name and the connection; give a configuration as NAME:CONFIG; for a private or "
            "gated set, run `hf auth login`. A downloaded copy works too.",
        ) from error


def _converted_config(repository: str, config: str | None) -> str:
    from huggingface_hub import HfApi

    files = HfApi().list_repo_files(repository, revision=PARQUET_BRANCH, repo_type="dataset")
    configs = sorted({name.split("/")[0] for name in files if name.endswith(".parquet")})
    if config in configs or (config is None and len(configs) == 1):
        return config or configs[0]
    raise UserError(
        f"{repository} needs a loader script, which `datasets` no longer runs. "
        f"The Hub's Parquet copy has these configurations: {', '.join(configs) or 'none'}.",
        f"Name one as {repository}:CONFIG, or download the data and give its files.",
    )
