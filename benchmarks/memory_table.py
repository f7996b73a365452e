"""Print what the planner calculates for each OPT recipe, as the table of docs/scaling.md. Needs no GPU."""

import argparse
import re
import shlex
from dataclasses import replace
from pathlib import Path

from transformers import OPTConfig

from benchmarks.on_paper import PaperRun
from utils.errors import UserError
from utils.machine.memory_prediction import predict
from utils.machine.report import GIB
from utils.settings import Settings
from utils.settings.command_line import parse_settings

RECIPES = Path(__file__).parent.parent / "training_scripts" / "opt"
# Blocks, width and heads.
SHAPES = {
    "facebook/opt-1.3b": (24, 2048, 32),
    "facebook/opt-6.7b": (32, 4096, 32),
    "facebook/opt-13b": (40, 5120, 40),
    "facebook/opt-30b": (48, 7168, 56),
    "facebook/opt-66b": (64, 9216, 72),
}
GPUS = {"single_gpu": (1,), "single_node": (2, 8), "multi_node": (8, 16, 64)}
LENGTH = 512  # the recipes cut examples here, and the table takes every example to be this long


def settings_of(recipe: Path) -> Settings:
    values = dict(re.findall(r"^(model|zero_stage|flags)=\(?((?<=\()[^)]*|\S+)", recipe.read_text(), re.M))
    fixed = ["--model_name_or_path", values["model"], "--zero_stage", values["zero_stage"]]
    return parse_settings([*fixed, *shlex.split(values["flags"])])


def rows_of(recipe: Path, cards_gib: list[int]) -> list[list[str]]:
    settings = settings_of(recipe)
    blocks, width, heads = SHAPES[settings.model_name_or_path]
    config = OPTConfig(
        num_hidden_layers=blocks, hidden_size=width, num_attention_heads=heads, ffn_dim=4 * width
    )
    run = PaperRun(config, settings)

    def cell(gpus: int, card_gib: int) -> str:
        search = run.search([LENGTH] * settings.examples_per_step(gpus), card_gib, ranks=gpus)
        try:
            plan = search.best()
        except UserError:
            return "too small"
        peak = predict(run.size, search.work, replace(plan, pinned=False))
        return f"{peak.device / GIB:.1f}" + (f" + {peak.host / GIB:.0f} host" if plan.offload else "")

    name = f"`{recipe.relative_to(RECIPES)}`"
    return [
        [name, str(settings.zero_stage), str(gpus), *(cell(gpus, card) for card in cards_gib)]
        for gpus in GPUS[recipe.parent.name]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cards", type=int, nargs="*", default=[23, 39, 78], help="free GiB on each kind of card"
    )
    cards = parser.parse_args().cards
    rows = [["Recipe", "ZeRO", "GPUs", *(f"{card} GiB free" for card in cards)], ["---"] * (3 + len(cards))]
    for kind in GPUS:
        recipes = sorted((RECIPES / kind).glob("*.sh"))
        for recipe in sorted(recipes, key=lambda path: SHAPES[settings_of(path).model_name_or_path]):
            rows += rows_of(recipe, cards)
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
