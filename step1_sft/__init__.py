"""Supervised fine-tuning of causal language models, with LoRA, on DeepSpeed.

The trainer always runs in a process of its own. This package imports neither torch nor the trainer's
`utils`, so it loads at once and cannot clash with the caller's modules.
"""

from step1_sft.api import train
from step1_sft.command import main
from step1_sft.errors import RunFailed, UserError
from step1_sft.result import Result

__all__ = ["Result", "RunFailed", "UserError", "main", "train"]
