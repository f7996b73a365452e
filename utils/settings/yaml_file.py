"""Reads the YAML file of --config."""

import io
from pathlib import Path
from typing import Any

import yaml

from utils.errors import UserError
from utils.settings import version_0_1
from utils.settings.flags import FLAGS, checked_setting
from utils.settings.hints import hint
from utils.settings.values import is_switch

_NULL = "tag:yaml.org,2002:null"


def _as_written(name: str, node: yaml.Node, label: str) -> Any:
    """Text as on the command line, since YAML's own types make text of 1e-3 and a number of 007."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise UserError(f"{label}: it takes plain values, not nested settings.")
    if isinstance(node, yaml.SequenceNode):
        return [item.value for item in items]
    switches = yaml.SafeLoader.bool_values if is_switch(FLAGS[name]) else {}
    return switches.get(node.value.lower(), node.value)


def _read(path: Path) -> tuple[bytes, list[tuple[yaml.Node, yaml.Node]]]:
    try:
        content = path.read_bytes()
        # Composing builds no Python object, so the file can run no code.
        root = yaml.compose(io.BytesIO(content), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"--config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"--config {path} is not valid YAML: {' '.join(str(error).split())}",
            "Write one `name: value` a line, with no tabs, and save it as UTF-8.",
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {path} holds no settings.", "Write one a line, as in `lora_dim: 16`.")
    return content, root.value


def read_settings(path: Path) -> dict[str, Any]:
    """The values that the file gives. An empty or null one leaves the default."""
    content, entries = _read(path)
    values, seen = {}, set()
    for key, node in entries:
        name, place = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name not in FLAGS:
            cure = hint(name, FLAGS, "yaml") or "--help lists the flags."
            raise UserError(f"{place}: {name!r:.80} is not a setting.", cure)
        if name in seen:
            raise UserError(f"{place}: {name} is given twice.", "Remove one of them.")
        seen.add(name)
        if node.tag != _NULL:
            label = f"{place}: {name}"
            values[name] = checked_setting(name, _as_written(name, node, label), label)
    is_old = version_0_1.wrote(content.decode("utf-8-sig", errors="replace"), seen)
    return version_0_1.migrated(values) if is_old else values
