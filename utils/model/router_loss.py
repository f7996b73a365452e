"""The load-balancing loss of a mixture of experts, pooled over each example by itself.

It is then what transformers gives for that example alone, whichever others share its micro-batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from utils.data.batching.packing import MicroBatch, to_device


def _first_of(model: Any, *names: str) -> Any:
    holders = (model, model.config.get_text_config())
    return next((getattr(h, name) for h in holders for name in names if hasattr(h, name)), None)


def outputs_router_logits(model: Any) -> bool:
    return bool(_first_of(model, "output_router_logits"))


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    top_k: int | None  # None leaves the formula to the model, which then gets one example at a time

    @classmethod
    def of(cls, model: Any) -> "RouterLoss | None":
        """If the model's configuration turns it on."""
        coefficient = _first_of(model, "router_aux_loss_coef", "aux_loss_coef")
        if not (coefficient and outputs_router_logits(model)):
            return None
        return cls(coefficient, _first_of(model, "num_experts_per_tok", "top_k_experts"))

    def summed(self, outputs: Any, batch: MicroBatch) -> Tensor:
        """Each example's loss counts once for each of its labels, as its language loss does."""
        if self.top_k is None:
            return outputs.aux_loss * len(batch.label_order)
        return _pooled(outputs.router_logits, self.top_k, batch)


def _pooled(layers: Sequence[Tensor], top_k: int, batch: MicroBatch) -> Tensor:
    experts, device = layers[0].shape[-1], layers[0].device
    probabilities = layers[0].new_zeros(batch.input_ids.numel(), experts, dtype=torch.float32)
    choices = torch.zeros_like(probabilities)
    for logits in layers:
        of_layer = logits.reshape(probabilities.shape).float().softmax(-1)
        probabilities = probabilities + of_layer
        chosen = of_layer.topk(top_k).indices
        choices.scatter_add_(1, chosen, choices.new_ones(chosen.shape))
    # An empty micro-batch has the same graph, since ZeRO needs gradients in the same order on every rank.
    examples = batch.examples or [(np.zeros(1, dtype=np.int64), 0)]
    paths, labels = zip(*examples, strict=True)
    starts = np.cumsum([0, *map(len, paths[:-1])])
    rows, offsets, weights = (
        to_device(torch.from_numpy(array), device)
        for array in (np.concatenate(paths), starts, np.array(labels))
    )
    means = F.embedding_bag(rows, torch.cat([probabilities, choices], dim=1), offsets, mode="mean") / len(
        layers
    )
    return ((means[:, :experts] * means[:, experts:]).sum(1) * weights).sum() * experts
