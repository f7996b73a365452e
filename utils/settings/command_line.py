"""Parses the command line into settings."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, NoReturn

from utils.errors import UserError
from utils.settings import version_0_1
from utils.settings.flags import Settings
from utils.settings.hints import hint, is_from_elsewhere
from utils.settings.sources import make_settings, with_config

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Raises UserError, with a hint for each flag that is misspelled or belongs to another tool."""

    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._words = [self._in_full(word) for word in (sys.argv[1:] if args is None else args)]
        return super().parse_known_args(self._words, namespace)

    def error(self, message: str) -> NoReturn:
        known = [option[2:] for option in self._completions("--") if not option.startswith("--no-")]
        hints = []
        for flag in dict.fromkeys(found[1] for word in self._words if (found := _FLAG.fullmatch(word))):
            completions, name = self._completions(flag), flag.lstrip("-")
            # Another tool's --lr is also the start of --lr_scheduler_type.
            is_ours = flag in completions or (len(completions) == 1 and not is_from_elsewhere(name))
            if not is_ours and (advice := hint(name, known, "flag")):
                hints.append(f"{flag}: {advice}")
        raise UserError(message, "\n".join([*hints, "--help lists the flags."]))

    def _completions(self, start: str) -> list[str]:
        return [option for option in self._option_string_actions if option.startswith(start)]

    def _in_full(self, word: str) -> str:
        """A new flag does not take an abbreviation away from an older one."""
        if not (found := _FLAG.fullmatch(word)) or found[1] in (completions := self._completions(found[1])):
            return word
        older = [option for option in completions if option[2:].removeprefix("no-") in version_0_1.FLAGS]
        return older[0] + (found[2] or "") if len(older) == 1 and len(completions) > 1 else word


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


def as_flags(settings: Settings) -> list[str]:
    """The words of a command line that gives these settings."""
    words = []
    for flag in fields(Settings):
        name, value = flag.name, getattr(settings, flag.name)
        if value == flag.default or name == "local_rank":
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif "nargs" in flag.metadata:
            words += [f"--{name}", *value]
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return words


def parse_settings(arguments: Sequence[str] | None = None) -> Settings:
    return make_settings(with_config(vars(make_parser().parse_args(arguments))))
