"""The longest example that QLoRA of Llama-3.1-8B has room for on small cards: the table of docs/memory.md."""

import argparse
import copy
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from benchmarks.on_paper import PaperRun, random_examples, transform
from benchmarks.shapes import SHAPES
from benchmarks.workload import config_of
from utils.data.batching.packing import collate
from utils.data.batching.prefixes import Prefixes
from utils.errors import UserError
from utils.machine.memory_plan import Keeping, Path
from utils.machine.memory_prediction import predict
from utils.machine.report import GIB
from utils.model.activations import ActivationMeter
from utils.model.base_model import LoadedModel
from utils.model.hollow import Allocations
from utils.model.loading import build_meta_model
from utils.model.transforms.base import Placement
from utils.settings.command_line import parse_settings

LLAMA_8B = config_of(SHAPES["llama-8b"])
FLAGS = "--model_name_or_path llama --lora_dim 32 --load_in_4bit --per_device_train_batch_size 1"
_RESOLUTION = 100
_KEEPING = {
    "Everything kept": Keeping(),
    "Norms and activations recomputed": Keeping(recomputes=True),
    "Gradient checkpointing": Keeping(recomputes=True, checkpointed_blocks=2),
    "MLPs in tiles": Keeping(recomputes=True, checkpointed_blocks=2, tiled=True),
}


def longest_example(run: PaperRun, gib: float) -> str:
    """Scales one measurement to find the length, and then measures at that length."""
    length = 2**15
    for _ in range(2):
        search = run.search([length], gib)
        fitting, too_long = 0, 2**20
        while too_long - fitting > _RESOLUTION:
            middle = (fitting + too_long) // (2 * _RESOLUTION) * _RESOLUTION
            work = replace(search.work, longest=middle, step_tokens=middle)
            try:
                replace(search, work=work).best()
                fitting = middle
            except UserError:
                too_long = middle
        length = max(_RESOLUTION, fitting)
    while True:
        try:
            search = run.search([length], gib)
            host = predict(run.size, search.work, replace(search.best(), pinned=False)).host
            return f"| {gib} | {length:,} | {host / GIB:.0f} |"
        except UserError:
            if (length := length * 99 // 100 // _RESOLUTION * _RESOLUTION) <= 0:
                return f"| {gib} | none | |"


def bytes_per_token(lengths: list[int]) -> None:
    """Two blocks of the real width, computed on this CPU, beside the plan's measurement of hollow ones."""
    config, settings = copy.deepcopy(LLAMA_8B), replace(parse_settings(FLAGS.split()), load_in_4bit=False)
    config.num_hidden_layers, config.vocab_size = 2, 128
    real = transform(LoadedModel(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)), settings)
    real.place(Placement(torch.bfloat16, torch.device("cpu")))
    meters = [ActivationMeter(real, torch.bfloat16, "cpu", Allocations)]
    for device in ("cpu", "cuda"):
        meters.append(
            ActivationMeter(transform(build_meta_model(config, settings), settings), torch.bfloat16, device)
        )
    path = Path(
        packed=True, chunked=True, fused_blocks=True, scored_last_block=True
    )  # so that both blocks run
    print(
        "| KiB a token: kept by a block, and its peak | Computed | Hollow | Hollow, for a GPU |\n"
        + "| --- " * 4
        + "|"
    )
    for name, keeping in _KEEPING.items():
        cells = []
        # Hollow tensors cost nothing, so a GPU's are measured at lengths far beyond its tile.
        for meter, factor in zip(meters, (1, 1, 32), strict=True):
            found = []
            for examples in (random_examples([factor * length + 1]) for length in lengths):
                batch = collate(examples, Prefixes.of(examples, [0], share=False), packed=True)
                measured = meter.measure(path, keeping, True, batch)
                assert measured
                found.append((measured.kept[0] / factor, measured.peaks[0] / factor))
            slopes = (
                (long - short) / (lengths[1] - lengths[0]) / 1024 for short, long in zip(*found, strict=True)
            )
            cells.append(", ".join(f"{slope:.0f}" for slope in slopes))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", type=float, nargs="*", default=[7.3, 15.2, 23], help="free GiB on each card")
    parser.add_argument(
        "--compute", type=int, nargs=2, metavar="TOKENS", help="instead, compute two blocks at two lengths"
    )
    options = parser.parse_args()
    if options.compute:
        bytes_per_token(options.compute)
        return
    run = PaperRun(LLAMA_8B, parse_settings(FLAGS.split()))
    print("| GiB free | Tokens | GiB on the host |\n| --- | --- | --- |")
    for gib in options.cards:
        print(longest_example(run, gib), flush=True)


if __name__ == "__main__":
    main()
