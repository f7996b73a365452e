"""The sizes of the generated models and examples."""

import math
from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int = 50272


@dataclass(frozen=True)
class Lengths:
    """Log-normal lengths in tokens, cut at `limit`."""

    median: int
    spread: float
    limit: int = 512

    def quantile(self, share: float) -> int:
        return min(self.limit, round(self.median * math.exp(self.spread * NormalDist().inv_cdf(share))))


SHAPES = {"tiny": Shape(2, 64, 4, vocabulary=1024), "125m": Shape(12, 768, 12), "1.3b": Shape(24, 2048, 32)}

LENGTHS = {
    "chat": Lengths(180, 0.55),  # a mean of 205, as estimated for rm-static
    "short": Lengths(20, 0.2),
    "long": Lengths(1950, 0.05, limit=2048),
    "fixed": Lengths(512, 0),  # nothing to gain by packing
}
