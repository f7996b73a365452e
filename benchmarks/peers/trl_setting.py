"""The settings at which TRL can be run, named like `b32+grouped+compile`."""

import re
from dataclasses import dataclass

FEATURES = {
    "grouped": "batches of similar lengths",
    "tight": "pads to 16 where TRL would pad to 128, and so turns off cuDNN's attention (GPU)",
    "flat": "padding_free, with transformers' block-diagonal mask",
    "varlen": "padding_free, with torch's variable-length Flash kernel standing in for flash-attn (GPU)",
    "compile": "torch.compile on each block, with dynamic shapes",
    "liger": "Liger's layer kernels where it has them, and its fused loss in place of TRL's (GPU)",
    "logits": "the model's own loss in place of TRL's chunked one",
    "int8": "the frozen linear layers in bitsandbytes' 8 bits",
}

# The first of each is the default.
SWEEPS = {
    "cpu": ("b2+grouped+logits", "b1", "b1+logits", "b4+grouped+logits", "b4+flat"),
    "cuda": (
        "b32+grouped+tight",
        "b32+grouped",
        "b64+varlen",
        "b64+varlen+compile",
        "b64+varlen+compile+liger",
        "b32+grouped+tight+compile",
        "b16",
    ),
}


@dataclass(frozen=True)
class TrlSetting:
    batch_size: int
    features: frozenset[str]

    @classmethod
    def parse(cls, name: str) -> "TrlSetting":
        size, *features = name.split("+")
        if not re.fullmatch(r"b[1-9]\d*", size) or not set(features) <= FEATURES.keys():
            raise ValueError(f"{name!r} is not a batch size such as b16, then any of +{' +'.join(FEATURES)}")
        return cls(int(size[1:]), frozenset(features))

    @property
    def padding_free(self) -> bool:
        return bool(self.features & {"flat", "varlen"})
