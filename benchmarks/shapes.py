"""The sizes of the generated models and examples."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int = 50272
    family: str = "opt"
    # Of the Llama family:
    key_heads: int = 0
    head_size: int = 0
    inner: int = 0  # in a mixture of experts, of each one
    experts: int = 0
    active_experts: int = 0
    others: dict[str, Any] = field(default_factory=dict)  # in its configuration


@dataclass(frozen=True)
class Lengths:
    """Log-normal lengths in tokens, cut at `limit`. One of `prefixes` texts may come before each example."""

    median: int
    spread: float
    limit: int = 512
    scored: float | None = (
        None  # the share of an example that is its reply; None scores all, as rm-static does
    )
    prefixes: int = 0
    prefix_tokens: int = 0

    def quantile(self, share: float) -> int:
        return min(self.limit, round(self.median * math.exp(self.spread * NormalDist().inv_cdf(share))))


_LINEAR_ATTENTION = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
SHAPES = {
    "tiny": Shape(2, 64, 4, vocabulary=1024),
    "125m": Shape(12, 768, 12),
    "1.3b": Shape(24, 2048, 32),
    "qwen3-1.7b": Shape(28, 2048, 16, 151936, "qwen3", key_heads=8, head_size=128, inner=6144),
    "llama-8b": Shape(32, 4096, 32, 128256, "llama", 8, 128, 14336, others={"tie_word_embeddings": False}),
    # OLMoE-1B-7B's layers: fewer of them, and for a CPU at half their width.
    "moe": Shape(2, 1024, 8, 4096, "qwen3_moe", 8, 128, inner=512, experts=64, active_experts=8),
    "moe-3.5b": Shape(8, 2048, 16, 50304, "qwen3_moe", 16, 128, inner=1024, experts=64, active_experts=8),
    # So little arithmetic that a step shows the host's time.
    "narrow-opt": Shape(24, 32, 2, vocabulary=256),
    "narrow-llama": Shape(24, 32, 2, 256, "llama", key_heads=1, head_size=16, inner=64),
    # One for each kind of block, of a size at which activations are much of a CPU run's memory.
    "dense": Shape(8, 256, 4, 8192, "llama", 2, 64, inner=2048),
    "windowed": Shape(8, 256, 4, 8192, "mistral", 2, 64, inner=1024, others={"sliding_window": 512}),
    "hybrid": Shape(4, 256, 4, 8192, "qwen3_5_text", 2, 64, inner=1024, others=_LINEAR_ATTENTION),
    "experts": Shape(4, 256, 4, 8192, "qwen3_moe", 2, 64, inner=512, experts=16, active_experts=4),
}

LENGTHS = {
    "chat": Lengths(180, 0.55),  # a mean of 205, as estimated for rm-static
    "short": Lengths(20, 0.2),
    "long": Lengths(1950, 0.05, limit=2048),
    "very_long": Lengths(6000, 0.05, limit=8192),
    "book": Lengths(80000, 0, limit=80000),
    "fixed": Lengths(512, 0),  # nothing to gain by packing
    "replies": Lengths(180, 0.55, scored=0.5),  # nothing is shared
    "system_prompt": Lengths(
        28, 0.4, 1024, scored=0.25, prefixes=1, prefix_tokens=580
    ),  # as in classification
    "documents": Lengths(
        50, 0.4, 1280, scored=0.5, prefixes=3, prefix_tokens=1000
    ),  # and questions about them
}
