"""Supervised fine-tuning of causal language models, with LoRA, on DeepSpeed."""

from step1_sft.command import main

__all__ = ["main"]
