"""The memory plan of a run on hardware that need not be here, for a model that is only a configuration."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from utils.data.examples import Examples
from utils.machine.memory_prediction import Peak
from utils.machine.memory_search import PlanSearch
from utils.machine.report import GIB
from utils.model.activations import ActivationMeter
from utils.model.base_model import LoadedModel
from utils.model.loading import build_meta_model
from utils.model.size import measure
from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.trainable import Choices, trains_adapters_only
from utils.settings import Settings
from utils.training.workload import workloads


def random_examples(lengths: Sequence[int]) -> Examples:
    """Every token but the first is scored."""
    tokens = np.random.default_rng(0).integers(3, 96, sum(lengths), dtype=np.int32)
    offsets, loss_mask = np.cumsum([0, *lengths], dtype=np.int64), np.ones(len(tokens), dtype=bool)
    loss_mask[offsets[:-1]] = False
    return Examples(tokens, loss_mask, offsets)


def transform(loaded: LoadedModel, settings: Settings, new_token_ids: Sequence[int] = ()) -> TransformedModel:
    return TransformedModel(
        loaded, settings, Choices(trains_adapters_only(loaded.model, settings)), new_token_ids
    )


class PaperRun:
    def __init__(
        self, config: Any, settings: Settings, device: str = "cuda", dtype: torch.dtype = torch.bfloat16
    ) -> None:
        meta = transform(build_meta_model(config, settings), settings)
        self.settings, self.size, self._device, self._dtype = settings, measure(meta), device, dtype
        self._meter = ActivationMeter(meta, dtype, device)

    def search(
        self, lengths: Sequence[int], gib: float, host_gib: float = 2**30, ranks: int = 1
    ) -> PlanSearch:
        """For examples of these lengths, and that much free memory."""
        examples = random_examples(lengths)
        work = workloads(self.settings, (examples, examples), self._meter, self._dtype, self._device, ranks)[
            0
        ]
        return PlanSearch(self.size, work, self.settings, Peak(int(gib * GIB), int(host_gib * GIB)))
