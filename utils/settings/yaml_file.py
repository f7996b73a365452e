"""Reads the YAML file of --config."""

import argparse
import os
from dataclasses import Field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from utils.errors import UserError
from utils.settings.flags import Settings

_FLAGS = {flag.name: flag for flag in fields(Settings)}
_NULL = "tag:yaml.org,2002:null"


def _scalar(flag: Field[Any], node: yaml.Node) -> Any:
    """Read as on the command line, since YAML's own types make text of 1e-3 and a number of 007."""
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("it takes plain values, not a list or nested settings")
    text, options = node.value, flag.metadata
    if "action" in options:
        if (switch := yaml.SafeLoader.bool_values.get(text.lower())) is None:
            raise ValueError(f"{text!r} is neither true nor false")
        return switch
    if options.get("type") is Path or flag.name == "model_name_or_path":
        text = os.path.expanduser(text)  # noqa: PTH111 (Path would tidy a Hub name, or raise)
    value = options.get("type", str)(text)
    if value not in options.get("choices", [value]):
        raise ValueError(f"{text!r} is not one of {', '.join(map(str, options['choices']))}")
    return value


def _value(flag: Field[Any], node: yaml.Node) -> Any:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if "nargs" in flag.metadata:
        return tuple(_scalar(flag, item) for item in items)
    if flag.name == "data_split" and all(isinstance(item, yaml.ScalarNode) for item in items):
        return flag.metadata["type"](",".join(item.value for item in items))
    return _scalar(flag, node)


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with path.open("rb") as file:
            # Composing builds no Python object, so the file can run no code.
            root = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"--config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"--config {path} is not valid YAML: {' '.join(str(error).split())}",
            "Write one `name: value` a line, with no tabs, and save it as UTF-8.",
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {path} holds no settings.", "Write one a line, as in `lora_dim: 16`.")
    return root.value


def read_settings(path: Path) -> dict[str, Any]:
    """The values that the file gives. An empty or null one leaves the default."""
    values, seen = {}, set()
    for key, node in _entries(path):
        name, place = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name not in _FLAGS:
            close = get_close_matches(name.lower(), _FLAGS, n=1)
            cure = f"Did you mean {close[0]}?" if close else "--help lists the flags."
            raise UserError(f"{place}: {name!r:.80} is not a setting.", cure)
        if name in seen:
            raise UserError(f"{place}: {name} is given twice.", "Remove one of them.")
        seen.add(name)
        try:
            if node.tag != _NULL:
                values[name] = _value(_FLAGS[name], node)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{place}: {name}: {error}.") from error
    return values
