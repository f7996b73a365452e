"""The flags of `step1-sft export`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from utils.errors import UserError
from utils.settings.adapter_config import is_checkpoint, last_checkpoint
from utils.settings.command_line import Parser
from utils.settings.flags import DTYPES, Settings
from utils.settings.from_checkpoint import checkpoint_settings


def _make_parser() -> Parser:
    parser = Parser(
        usage="step1-sft export CHECKPOINT --output_dir DIR [flags]",
        description="Writes what a run would have saved, had it finished at this checkpoint.",
        argument_default=argparse.SUPPRESS,
    )
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("checkpoint", metavar="CHECKPOINT", help="a folder such as output/checkpoints/step-000120")
    add("--output_dir", required=True, metavar="DIR", help="where the model goes")
    add("--overwrite_output_dir", action="store_true", help="replace the result that is there")
    add("--model_name_or_path", metavar="MODEL", help="the base model, if it has moved")
    add("--save_dtype", choices=DTYPES, help="default: the run's")
    add("--save_adapter_only", action=switch, help="default: the run's")
    add(
        "--last_step",
        action="store_true",
        help="of a --keep_best run, the checkpoint's step and not the best",
    )
    add("--trust_remote_code", action="store_true", help="allow the model's own Python code to run")
    return parser


def parse_export(arguments: Sequence[str]) -> tuple[Path, Settings]:
    given = vars(_make_parser().parse_args(arguments))
    checkpoint = Path(given.pop("checkpoint")).expanduser()
    if not is_checkpoint(checkpoint):
        last = last_checkpoint(checkpoint)
        raise UserError(
            f"{checkpoint} is not a checkpoint.",
            f"The last one in it is {last}."
            if last
            else "Give a folder such as output/checkpoints/step-000120.",
        )
    if given.pop("last_step", False):
        given |= {"keep_best": False, "early_stopping_patience": None}
    # A checkpoint may come from someone else, so its own leave to run code does not count.
    given.setdefault("trust_remote_code", False)
    return checkpoint, replace(checkpoint_settings(checkpoint, given.get("model_name_or_path")), **given)
