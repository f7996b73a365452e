"""Writes JSON and safetensors files as a user expects to find them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor


def write_json(content: Any, path: Path) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def editing_json(path: Path) -> Iterator[dict[str, Any]]:
    """The file's object, or an empty one. Unless the block changes that, the file stays byte for byte."""
    text = path.read_bytes() if path.exists() else b"{}"
    content = json.loads(text)
    yield content
    if content != json.loads(text):
        write_json(content, path)


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """With the mode of any new file, where safetensors would let only its owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"} | (metadata or {}))
    if path.stat().st_mode != mode:
        path.chmod(mode)
