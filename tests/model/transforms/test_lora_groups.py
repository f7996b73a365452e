"""Adapters that run as one prepared operation, against the same adapters one layer at a time."""

import copy

import pytest
import torch
import transformers
from torch import nn

from lora import convert_linear_layer_to_lora, lora_parameters
from tests.tiny import error
from utils.model.transforms.base import Placement
from utils.model.transforms.lora_groups import GroupLoraLayers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_may_clamp_its_queries_in_place(dtype):
    torch.manual_seed(0)
    size = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.OlmoConfig(vocab_size=50, clip_qkv=0.1, **size)
    plain = convert_linear_layer_to_lora(transformers.OlmoForCausalLM(config).to(dtype), "layers.", 4)
    for parameter in lora_parameters(plain):
        nn.init.normal_(parameter, std=0.05)
    model, groups, ids = copy.deepcopy(plain), GroupLoraLayers(), torch.arange(24)[None]
    groups.apply(model)
    groups.place(Placement(dtype, torch.device("cpu")))
    groups.before_forward()
    assert any(group.fused for group in groups.groups) == (dtype == torch.bfloat16)
    got, want = (
        torch.cat([g.flatten() for g in torch.autograd.grad(m(ids, labels=ids).loss, lora_parameters(m))])
        for m in (model, plain)
    )
    assert error(got, want) < (1e-5 if dtype == torch.float32 else 3e-2)
