"""Parses the command line into settings."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, NoReturn

from utils.errors import UserError
from utils.settings.adapter_config import with_adapter_settings
from utils.settings.flags import Settings


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message, "--help lists the flags.")


def make_parser() -> Parser:
    parser = Parser(
        usage="%(prog)s --model_name_or_path MODEL [flags]",
        description="Supervised fine-tuning of a causal language model, with LoRA, on DeepSpeed.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a YAML file of settings with these names; flags override it, and --no-NAME turns a switch off",
    )
    groups: dict[str, Any] = {}
    for flag in fields(Settings):
        options = dict(flag.metadata)
        title = options.pop("group")
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(f"--{flag.name}", **options | {"help": describe(flag)})
        if flag.default is False:
            parser.add_argument(
                f"--no-{flag.name}", dest=flag.name, action="store_false", help=argparse.SUPPRESS
            )
    return parser


def describe(flag: Field[Any]) -> str:
    has_default = flag.default is not False and flag.default not in (MISSING, None, ())
    return flag.metadata["help"] + (f" (default: {flag.default})" if has_default else "")


def parse_settings(arguments: Sequence[str] | None = None) -> Settings:
    parser = make_parser()
    given = vars(parser.parse_args(arguments))
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    if "config" in values:
        from utils.settings.yaml_file import read_settings  # importing yaml would slow --help

        values = read_settings(values.pop("config")) | values
    if "model_name_or_path" not in values:
        parser.error("--model_name_or_path is required, as a flag or in --config")
    return Settings(**with_adapter_settings(values) if "init_adapter" in values else values)
