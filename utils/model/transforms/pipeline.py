"""The transforms in their order, and the model that has been through them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from utils.cpu.heap import drop_file_pages
from utils.model.base_model import LoadedModel
from utils.model.tiles import Tiles
from utils.model.transforms.adapters import Adapters
from utils.model.transforms.base import PeftAdapter, Placement, Transform, Update
from utils.model.transforms.block_runner import BlockRunner
from utils.model.transforms.choices import Choices
from utils.model.transforms.cuda_graphs import GraphedBlocks
from utils.model.transforms.eight_bit import EightBit
from utils.model.transforms.experts import GroupedExperts
from utils.model.transforms.fast_layers import FastLayers
from utils.model.transforms.host_embeddings import HostEmbeddings
from utils.model.transforms.last_block import ScoredLastBlock
from utils.model.transforms.llama_block import FusedLlamaBlocks
from utils.model.transforms.lora_groups import GroupLoraLayers
from utils.model.transforms.opt_block import FusedOptBlocks
from utils.model.transforms.prepack import Prepack
from utils.model.transforms.quantize import Quantize
from utils.model.transforms.query_scales import PackedQueryScales
from utils.model.transforms.tiled_mlps import TiledMlps
from utils.model.transforms.token_rows import GrowEmbeddings, TokenRows
from utils.model.transforms.trainable import parameter_groups
from utils.settings import Settings


class TransformedModel:
    """Changes the model in place. On the meta device, that shows what a run would train and hold."""

    def __init__(
        self, loaded: LoadedModel, settings: Settings, choices: Choices, new_token_ids: Sequence[int] = ()
    ) -> None:
        model = self.model = loaded.model
        self.loaded, self.choices = loaded, choices
        self.tiles = Tiles()
        self.experts = GroupedExperts(self.tiles)
        self.adapters = Adapters(settings, choices, loaded, self.experts)
        self.token_rows = TokenRows([*new_token_ids, *choices.untrained_token_ids], self.adapters)
        self.quantize = Quantize(
            settings.load_in_4bit, loaded, self.adapters, None if choices.as_in_0_1 else self.experts
        )
        self.eight_bit = EightBit(settings.load_in_8bit, loaded, self.adapters)
        lora_groups = self.lora_groups = GroupLoraLayers()
        self.prepack = Prepack(self.quantize, self.eight_bit, lora_groups, self.experts)
        self.fused_blocks = FusedOptBlocks(self.tiles), FusedLlamaBlocks(lora_groups, self.tiles)
        self.host_embeddings = HostEmbeddings()
        self.blocks = BlockRunner()
        self.graphs = GraphedBlocks(lora_groups)
        self.transforms: list[Transform] = [
            GrowEmbeddings(new_token_ids, settings.init_adapter, loaded),
            self.experts,
            self.adapters,
            self.token_rows,  # of the embeddings that the adapters left frozen
            self.host_embeddings,
            FastLayers(),
            PackedQueryScales(),
            self.quantize,  # these four decide how the weights of the layers above are stored
            self.eight_bit,
            lora_groups,
            self.prepack,
            TiledMlps(self.tiles),
            *self.fused_blocks,
            ScoredLastBlock(),
            self.blocks,  # these two wrap whichever forward pass a block has by then
            self.graphs,
        ]
        for transform in self.transforms:
            transform.apply(model)
        self.groups = parameter_groups(model, settings, choices, self.token_rows.parameters)

    def place(self, placement: Placement) -> list[tuple[nn.Parameter, Tensor]]:
        """One weight at a time. Returns the stored values of the trainable ones that it has rounded."""
        placed = {id(weight) for transform in self.transforms for weight in transform.place(placement)}
        device, rounded = placement.device, []
        for parameter in (p for p in self.model.parameters() if id(p) not in placed):
            stored = parameter.data
            frozen_dtype = placement.dtype if stored.is_floating_point() else stored.dtype
            dtype = placement.trainable_dtype if parameter.requires_grad else frozen_dtype
            if parameter.requires_grad and dtype not in (torch.float32, stored.dtype):
                rounded.append((parameter, stored))
            # Moved first, because a GPU converts far faster than the host.
            parameter.data = stored.to(device).to(dtype, copy=device.type == "cpu").contiguous()
            drop_file_pages(stored)
            if placement.partition:
                placement.partition(parameter)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device, copy=True))
        self.before_forward()
        return rounded

    def before_forward(self) -> None:
        for transform in self.transforms:
            transform.before_forward()

    def release(self) -> None:
        for transform in self.transforms:
            transform.release()

    def updates(self) -> dict[str, list[Update]]:
        """For each base tensor that training changed, the steps from its old value to its new one."""
        updates = defaultdict(list)
        found = [update for transform in self.transforms for update in transform.updates()]
        for update in sorted(found, key=lambda update: not update.first):
            updates[update.name].append(update)
        return dict(updates)

    @torch.no_grad()
    def peft_adapter(self, keeps_tensors: bool = True) -> PeftAdapter:
        adapter = PeftAdapter(keeps_tensors=keeps_tensors)
        for transform in self.transforms:
            transform.add_to_adapter(adapter)
        return adapter
