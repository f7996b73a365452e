"""Puts one package, step1_sft, on the module path: nothing called main, lora or utils may land there."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_APP = ("main.py", "lora.py", "prompt_eval.py", "utils")


class Layout(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":
            # This folder goes on the module path in place of the checkout: see dev-mode-dirs.
            link = root / ".editable" / "step1_sft"
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to("../step1_sft")
        else:
            build_data["force_include"] |= {str(root / name): f"step1_sft/app/{name}" for name in _APP}
