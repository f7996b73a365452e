"""An export without a run before it, and bases as they are published."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tests.tiny import VOCABULARY, make_tokenizer
from tests.transformed import transform
from utils.data.tokenizing.tokenizer import end_token_id, load_tokenizer, new_token_ids
from utils.model.configuration import load_config
from utils.model.loading import open_model
from utils.output.export import ExportJob, export, files_to_save
from utils.settings import Settings

TOKENS = torch.arange(3, 20)[None]
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 2, "head_dim": 16}
_TEXT |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = _TEXT | {"num_local_experts": 11, "num_experts_per_tok": 2}  # 10 sorts before 2 as text
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 16},
    "gpt_oss": _EXPERTS,
    "qwen3_5": {
        "text_config": _TEXT | {"head_dim": 256, "layer_types": ["full_attention"] * 2},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4},
    },
    "gemma3": {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": _TEXT | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4},
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    },
}


def write_family(folder, family):
    torch.manual_seed(0)
    options = FAMILIES[family]
    auto = tf.AutoModelForImageTextToText if "text_config" in options else tf.AutoModelForCausalLM
    auto.from_config(tf.AutoConfig.for_model(family, **options)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def write_vocab_and_merges(folder, **config):
    """A byte-level tokenizer of 99 tokens as GPT-2 and OPT have it, in place of the folder's own."""
    for path in folder.glob("tokenizer*"):
        path.unlink()
    letters = [letter for letter in sorted(pre_tokenizers.ByteLevel.alphabet()) if letter.isascii()]
    vocabulary = ["<|endoftext|>", *letters, "Ġ", "Ċ", "w1", "Ġw"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(vocabulary)}))
    (folder / "merges.txt").write_text("#version: 0.2\nw 1\nĠ w\n")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))


def read_json(path):
    return json.loads(path.read_bytes())


def edit_json(path, *removed, **changes):
    path.write_text(json.dumps({k: v for k, v in read_json(path).items() if k not in removed} | changes))


def read_tensors(folder):
    return {k: v for file in sorted(folder.glob("model*.safetensors")) for k, v in load_file(file).items()}


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def load_published(folder):
    kind = getattr(tf, read_json(folder / "config.json")["architectures"][0])
    return kind.from_pretrained(folder, dtype=torch.float32)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def make_result(base, **flags):
    """Every trainable parameter has moved a little, as if by training."""
    settings = Settings(model_name_or_path=str(base), **flags)
    config, tokenizer = load_config(settings), load_tokenizer(settings)
    transformed = transform(open_model(config, settings), settings, new_token_ids(tokenizer, settings))
    torch.manual_seed(0)
    for parameter in transformed.model.parameters():
        parameter.data = parameter.data.float() + 0.02 * parameter.requires_grad * torch.randn(
            parameter.shape
        )
    return ExportJob(transformed, tokenizer, [end_token_id(tokenizer, settings)], settings)


def save(base, out, **flags):
    """Returns the model that was saved."""
    result = make_result(base, **flags)
    out.mkdir()
    export(result, out)
    assert {path.name for path in out.iterdir() if not path.match("model-*")} <= files_to_save(
        result.settings
    )
    return result.transformed.model
