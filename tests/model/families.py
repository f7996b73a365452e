"""Tiny random models of today's families, with thresholds of length that short examples cross."""

import torch
import transformers as tf
from peft import PeftModel
from torch.nn import functional as F

from tests.tiny import VOCABULARY, make_tokenizer

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_DENSE = _TOKENS | {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
_DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 320}
_HEADS = _DENSE | {"head_dim": 16}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 20}
_LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [1.0, 2, 4, 8, 16, 24, 32, 40]}
FAMILIES = {
    "qwen3_moe": _HEADS | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": _DENSE | _EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "gpt_oss": _HEADS | _EXPERTS | {"sliding_window": 8},
    "llama4_text": _HEADS
    | {"intermediate_size_mlp": 96, "num_local_experts": 4, "no_rope_layer_interval": 2, "floor_scale": 8},
    "phi3": _DENSE | {"original_max_position_embeddings": 20, "rope_parameters": _LONGROPE},
    "mamba2": _TOKENS
    | {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8, "num_heads": 8, "head_dim": 16}
    | {"n_groups": 1, "chunk_size": 16},
    "jamba": _DENSE
    | {
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
        "pad_token_id": 2,
    },
    "longcat_flash": _TOKENS  # two attentions in each block
    | {"hidden_size": 64, "num_layers": 1, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"ffn_hidden_size": 32, "expert_ffn_hidden_size": 16, "n_routed_experts": 4, "zero_expert_num": 2}
    | {"moe_topk": 2, "max_position_embeddings": 320},
    "mistral3": {
        "text_config": _HEADS | {"model_type": "ministral3"},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 4},
    },
}
PADDED = {"mamba2", "jamba"}


def _auto_class(config):
    return tf.AutoModelForImageTextToText if config.model_type == "mistral3" else tf.AutoModelForCausalLM


def make_family(family, **changes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = _auto_class(config).from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.08 * torch.randn_like(parameter)).bfloat16())
    return model


def write_family(folder, family, **changes):
    make_family(family, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load(folder, adapter=None):
    model = _auto_class(tf.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def own_losses(model, examples, chosen=None):
    """transformers' own loss, its language part and its router's part: each example alone, by its labels."""
    total, labels = torch.zeros(3), 0
    for index in range(len(examples)) if chosen is None else chosen:
        tokens, scored = (torch.from_numpy(array.copy()) for array in examples[index])
        tokens, count = tokens.long(), int(scored.sum())
        outputs = model(input_ids=tokens[None], labels=tokens.where(scored, -100)[None], use_cache=False)
        language = F.cross_entropy(outputs.logits[0, :-1][scored[1:]], tokens[scored])
        router = getattr(outputs, "aux_loss", None)
        total = total + count * torch.stack(
            [outputs.loss, language, 0 * language if router is None else router]
        )
        labels += count
    return total / labels
