"""Write the adapters, and whatever else was trained, in PEFT's format."""

import json
from pathlib import Path

from safetensors.torch import save_file

from utils.model.initial_adapter import PEFT_PREFIX, WEIGHTS_NAME
from utils.model.transforms.pipeline import TransformedModel
from utils.settings.adapter_config import CONFIG_NAME


def save_adapter(transformed: TransformedModel, base_name: str, folder: Path | None) -> None:
    """Every rank calls this, for ZeRO-3's sake; all but one give no folder."""
    adapter = transformed.peft_adapter(keeps_tensors=folder is not None)
    if folder is None:
        return
    base = str(Path(base_name).resolve()) if Path(base_name).is_dir() else base_name
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    folder.mkdir()
    tensors = {PEFT_PREFIX + name: tensor for name, tensor in adapter.tensors.items()}
    save_file(tensors, folder / WEIGHTS_NAME, metadata={"format": "pt"} | adapter.metadata)
    # Last, so that its presence shows the adapter to be complete.
    (folder / CONFIG_NAME).write_text(
        json.dumps(config | adapter.config | {"inference_mode": True}, indent=2)
    )
