"""Tiny random models, a word-level tokenizer and dialogues, all made on the spot."""

import json
import random

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(96)]
VOCABULARY = len(WORDS) + 3  # 99, which no kernel finds aligned
END = 0

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
_SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 320}
_GATED = _SIZE | {"intermediate_size": 96, "num_key_value_heads": 2}
_OPT = _SIZE | {"ffn_dim": 128, "dropout": 0.0}
ARCHITECTURES = {
    "opt": (tf.OPTConfig, _OPT),
    "opt-350m": (tf.OPTConfig, _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "gpt2": (tf.GPT2Config, _SIZE | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "llama": (tf.LlamaConfig, _GATED),
    "qwen2": (tf.Qwen2Config, _GATED | {"tie_word_embeddings": True}),
    "mistral": (tf.MistralConfig, _GATED | {"sliding_window": 5}),
    "gemma2": (
        tf.Gemma2Config,
        _GATED
        | {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 9}
        | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0},
    ),
    "gpt-neox": (tf.GPTNeoXConfig, _SIZE | {"intermediate_size": 128}),
    "gpt-neo": (
        tf.GPTNeoConfig,
        {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "max_position_embeddings": 320}
        | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    ),
    "bloom": (tf.BloomConfig, {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
}
PADDED = {"gpt-neo", "bloom"}

PRECISIONS = [
    pytest.param("cpu", torch.float32, id="cpu-fp32"),
    pytest.param("cpu", torch.bfloat16, id="cpu-bf16"),
    pytest.param("cuda", torch.float32, id="cuda-fp32", marks=pytest.mark.cuda),
    pytest.param("cuda", torch.bfloat16, id="cuda-bf16", marks=pytest.mark.cuda),
    pytest.param("cuda", torch.float16, id="cuda-fp16", marks=pytest.mark.cuda),
]


def error(got, want):
    """Relative to the size of `want`; NaN never passes a comparison."""
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def make_model(architecture, **changes):
    """Weights are large enough for attention to matter, and exact in bf16 and fp16 alike."""
    torch.manual_seed(0)
    kind, options = ARCHITECTURES[architecture]
    model = tf.AutoModelForCausalLM.from_config(
        kind(**_TOKENS | options | changes), attn_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.08 * torch.randn_like(parameter))
            parameter.copy_(parameter.bfloat16().half())
    return model


def make_tokenizer():
    words = {word: index for index, word in enumerate(["</s>", "<unk>", "<pad>", *WORDS])}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


def write_model(folder, architecture="opt", dtype=torch.float32, **changes):
    make_model(architecture, **changes).to(dtype).save_pretrained(folder)
    # transformers gives every Qwen2 model its own class of tokenizer, whatever the files say.
    letters = {token: index for index, token in enumerate(["<|endoftext|>", *"wĠ0123456789"])}
    tokenizer = tf.Qwen2Tokenizer(vocab=letters, merges=[]) if architecture == "qwen2" else make_tokenizer()
    tokenizer.save_pretrained(folder)
    return folder


def dialogues(count, seed):
    """Words that count upwards, which a model can learn."""
    rng = random.Random(seed)
    for _ in range(count):
        start, length = rng.randrange(len(WORDS)), rng.randint(4, 40)
        words = [WORDS[(start + offset) % len(WORDS)] for offset in range(length)]
        yield {"prompt": " ".join(words[:2]), "chosen": " " + " ".join(words[2:])}


def write_data(folder, train=13, test=5):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (name, count) in enumerate({"train": train, "test": test}.items()):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in dialogues(count, seed))
        )
    return folder
