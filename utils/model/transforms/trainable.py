"""What trains where the flags leave that open, and at which rate."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from lora import full_shape, lora_parameters
from utils.model.blocks import find_blocks
from utils.model.experts.stack import ExpertAdapters
from utils.model.transforms.choices import Choices
from utils.model.transforms.token_rows import untrained_token_ids
from utils.printable import printable
from utils.settings import Settings

log = logging.getLogger(__name__)


def trains_adapters_only(model: Any, settings: Settings) -> bool:
    """DeepSpeed-Chat's users expect embeddings, biases and norms to train too. PEFT's users do not."""
    if not settings.lora_dim or settings.only_optimize_lora is not None:
        return bool(settings.only_optimize_lora)
    prefix, blocks = find_blocks(model)
    block_names = [f"{prefix}.{index}." for index in range(len(blocks))]
    takes_whole_blocks = any(part in name for part in settings.lora_module_name for name in block_names)
    return model.config.model_type != "opt" and not takes_whole_blocks


def choose(model: Any, tokenizer: Any, train_tokens: np.ndarray, settings: Settings) -> Choices:
    """For a run that starts afresh, on the model as it was loaded."""
    untrained: tuple[int, ...] = ()
    if settings.lora_dim:
        untrained = untrained_token_ids(model, list(tokenizer.added_tokens_decoder), train_tokens)
    if untrained:
        names = ", ".join(printable(token) for token in tokenizer.convert_ids_to_tokens(list(untrained)))
        log.info("The data uses tokens that the model has never learned, so their rows train too: %s", names)
    return Choices(trains_adapters_only(model, settings), untrained)


@dataclass(frozen=True)
class ParameterGroup:
    name: str
    parameters: list[nn.Parameter]
    learning_rate: float
    weight_decay: float

    @property
    def size(self) -> int:
        return sum(full_shape(parameter).numel() for parameter in self.parameters)


def _rate_of_token_rows(model: Any) -> float:
    """A row must travel far in few steps. Each moves its token's logit by about the rate times the width."""
    return min(1e-2, 5 / model.get_input_embeddings().weight.shape[1])


def parameter_groups(
    model: nn.Module, settings: Settings, choices: Choices, token_rows: list[nn.Parameter]
) -> list[ParameterGroup]:
    """Those that are not empty."""
    rate, adapter_rate, decay = settings.learning_rate, settings.lora_learning_rate, settings.weight_decay
    if adapter_rate is None:
        adapter_rate = rate if rate is not None and choices.adapters_only else 5e-4
    if rate is None:
        rate = 1e-3 if settings.lora_dim else 1e-5
    of_experts = (module for module in model.modules() if isinstance(module, ExpertAdapters))
    adapters = lora_parameters(model) + [p for module in of_experts for p in module.adapter_parameters()]
    taken = set(map(id, adapters + token_rows))
    row_rate = max(rate, _rate_of_token_rows(model)) if token_rows and not choices.as_in_0_1 else rate
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in taken]
    # Told apart by shape, since every architecture names its norms differently.
    matrices, vectors = [p for p in others if p.dim() > 1], [p for p in others if p.dim() <= 1]
    groups = [
        ParameterGroup(f"adapters of rank {settings.lora_dim}", adapters, adapter_rate, decay),
        ParameterGroup("embeddings" if settings.lora_dim else "weights", matrices, rate, decay),
        ParameterGroup("biases and norms", vectors, rate, 0.0),
        ParameterGroup("the rows of new tokens", token_rows, row_rate, 0.0),
    ]
    return [group for group in groups if group.parameters]
