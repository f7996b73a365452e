"""One checkpoint on disk: safetensors and JSON, complete or absent, and the same under every layout."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from utils.atomic import PARTIAL, atomic_folder, checksum
from utils.errors import UserError
from utils.settings.adapter_config import CHECKPOINT_TEMPLATE
from utils.writing import write_tensors

VERSION = 1
SHARD_BYTES = 2**28  # the most that saving holds in host memory, besides one tensor
_MANIFEST, _STATE = "manifest.json", "state.json"
WEIGHT, BEST = "weight/", "best/"  # how tensors' names begin: for the checkpoint's step, and for --keep_best


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size + tensor.nbytes > SHARD_BYTES and shard:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
    yield shard


def write_checkpoint(
    path: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], template: str | None = None
) -> None:
    with atomic_folder(path, path.with_suffix(PARTIAL)) as partial:
        if template:
            (partial / CHECKPOINT_TEMPLATE).write_bytes(template.encode())
        for number, shard in enumerate(_shards(tensors), start=1):
            write_tensors(shard, partial / f"tensors-{number:05}.safetensors")
        (partial / _STATE).write_text(json.dumps(state))
        files = {file.name: checksum(file) for file in sorted(partial.iterdir())}
        (partial / _MANIFEST).write_text(json.dumps({"version": VERSION, "crc32": files}, indent=2))


def find_damage(path: Path) -> str | None:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["version"] != VERSION:
            raise UserError(
                f"{path} has format version {manifest['version']}, and this program reads version {VERSION}.",
                "Resume with the release that wrote it, or add --overwrite_output_dir to start afresh.",
            )
        for name in sorted({_STATE, *manifest["crc32"], *(file.name for file in _tensor_files(path))}):
            if checksum(path / name) != manifest["crc32"][name]:
                return f"{name} does not match its checksum"
    except OSError as error:
        return f"{Path(error.filename or path).name} cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError):
        return f"{_MANIFEST} is garbled"
    return None


def fingerprint(path: Path) -> str:
    return hashlib.sha256((path / _MANIFEST).read_bytes()).hexdigest()[:16]


def _tensor_files(path: Path) -> list[Path]:
    return sorted(path.glob("tensors-*.safetensors"))


def read_state(path: Path) -> dict[str, Any]:
    return json.loads((path / _STATE).read_bytes())


@contextmanager
def open_tensors(path: Path) -> Iterator[dict[str, Any]]:
    """For each tensor's name, the open file that holds it."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt")) for file in _tensor_files(path)]
        yield {name: file for file in files for name in file.keys()}  # noqa: SIM118
