"""Writes the adapters, and whatever else was trained, in PEFT's format."""

from dataclasses import replace
from pathlib import Path

from utils.model.initial_adapter import PEFT_PREFIX, WEIGHTS_NAME
from utils.model.tensor_names import PeftRenaming, PublishedClass
from utils.model.transforms.base import PeftAdapter
from utils.model.transforms.pipeline import TransformedModel
from utils.settings.adapter_config import CONFIG_NAME
from utils.settings.hub_names import hub_snapshot
from utils.writing import write_json, write_tensors


def _for_class(adapter: PeftAdapter, published: PublishedClass) -> PeftAdapter:
    """Servers load the class that config.json names, and pass over keys that do not fit it."""
    rename, config = published.their_name, dict(adapter.config)
    for key in ("target_modules", "modules_to_save"):
        config[key] = config[key] and [rename(name) for name in config[key]]
    if rows := config.get("trainable_token_indices"):
        config["trainable_token_indices"] = {rename(name): ids for name, ids in rows.items()}
    # With a task type, PEFT's auto classes would load the language model alone.
    config["task_type"] = None
    config["auto_mapping"] = {"base_model_class": published.name, "parent_library": "transformers"}
    return replace(adapter, config=config, tensors={rename(name): t for name, t in adapter.tensors.items()})


def gather_adapter(transformed: TransformedModel, keeps_tensors: bool) -> PeftAdapter:
    """Every rank calls this, for ZeRO-3's sake."""
    adapter, published = transformed.peft_adapter(keeps_tensors), transformed.loaded.published
    if published:
        return _for_class(adapter, published)
    renaming = PeftRenaming(transformed.model)

    def stored(name: str) -> str:
        return renaming.stored(PEFT_PREFIX + name).removeprefix(PEFT_PREFIX) if ".lora_" in name else name

    return replace(adapter, tensors={stored(name): tensor for name, tensor in adapter.tensors.items()})


def _base_model(name: str) -> dict[str, str]:
    if not Path(name).is_dir():
        return {"base_model_name_or_path": name}
    if (snapshot := hub_snapshot(name)) and snapshot.is_whole:
        return {"base_model_name_or_path": snapshot.name, "revision": snapshot.revision}
    return {"base_model_name_or_path": str(Path(name).resolve())}


def save_adapter(adapter: PeftAdapter, base_name: str, folder: Path) -> None:
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | _base_model(base_name)
    folder.mkdir()
    tensors = {PEFT_PREFIX + name: tensor for name, tensor in adapter.tensors.items()}
    write_tensors(tensors, folder / WEIGHTS_NAME, adapter.metadata)
    # Last, so that its presence shows the weights to be complete.
    write_json(config | adapter.config | {"inference_mode": True}, folder / CONFIG_NAME)
