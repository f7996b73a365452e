"""An input is never an output. Files are compared by identity, so no spelling and no link hides one."""

import glob
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from utils.errors import UserError
from utils.output.ownership import METRICS, SUMMARY
from utils.settings import Settings
from utils.settings.flags import DATA_FLAGS

_CURE = "A run never changes its inputs. Choose another --output_dir."


def _real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _hub_cache() -> Path:
    from huggingface_hub import constants  # main.py imports this module before it answers --help

    return _real(constants.HF_HUB_CACHE)


def _inputs(settings: Settings, config: Path | None) -> Iterator[tuple[str, Path]]:
    """Each flag that names something to read, and that path. A Hub name is a path that does not exist."""
    model = settings.model_name_or_path
    yield "--model_name_or_path", Path(model)
    if not os.path.exists(model):  # noqa: PTH110
        repository = _hub_cache() / f"models--{model.replace('/', '--')}"
        yield from (("--model_name_or_path", snapshot) for snapshot in repository.glob("snapshots/*"))
    for flag in DATA_FLAGS:
        for source in getattr(settings, flag):
            # NAME[:CONFIG[:SPLIT]], unless the colons are part of a path.
            paths = [Path(os.path.expanduser(source.rsplit(":", n)[0])) for n in range(3)]  # noqa: PTH111
            yield f"--{flag}", next(filter(os.path.exists, paths), paths[-1])
    files = {
        "--init_adapter": settings.init_adapter,
        "--chat_template": None if settings.chat_template_name else settings.chat_template,
        "--deepspeed_config": settings.deepspeed_config,
        "--config": config,
    }
    yield from ((flag, path) for flag, path in files.items() if path)


def refuse_input_as_output(settings: Settings) -> None:
    output = _real(settings.output_dir)
    for flag, path in _inputs(settings, None):
        real, identity = _real(path), _identity(path)
        # Making the output folder would turn a Hub name into the name of a local folder.
        shadowed = identity is None and not path.is_absolute() and output.is_relative_to(real)
        is_same = real == output or bool(identity and identity == _identity(output))
        # An evaluation may go beside the result that it is of, but not among the data.
        is_evaluated = settings.eval_only and identity and flag.removeprefix("--") not in DATA_FLAGS
        if (is_same or shadowed) and not is_evaluated:
            raise UserError(f"--output_dir {settings.output_dir} is also an input: {flag} {path}.", _CURE)
        if identity is None and real.parent == output:
            for name in (name for name in (METRICS, SUMMARY) if fnmatch(name, path.name)):
                raise UserError(f"{flag} {path} would match {name}, which the run writes there.", _CURE)
    for folder in (output, *output.parents):
        if folder.name.startswith(("models--", "datasets--")) and folder.parent == _hub_cache():
            raise UserError(
                f"--output_dir {settings.output_dir} lies in the Hub's cache, in {folder}.", _CURE
            )


def _files(flag: str, path: Path, output: Path) -> Iterator[Path]:
    """A data folder or pattern does not take in the output folder of a run that lies inside it."""
    if flag.removeprefix("--") not in DATA_FLAGS:
        yield from [path, *path.glob("*")]
    elif path.is_dir():
        for parent, folders, names in os.walk(path):
            folders[:] = [name for name in folders if name[0] != "." and _real(Path(parent, name)) != output]
            yield from (Path(parent, name) for name in names)
    elif path.exists():
        yield path
    else:
        matches = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
        yield from (match for match in matches if not _real(match.parent).is_relative_to(output))


def refuse_replacing_inputs(settings: Settings, replaced: Iterable[Path], config: Path | None) -> None:
    """`replaced` holds all that the run may replace or remove."""
    at_risk = {identity: path for path in replaced if (identity := _identity(path))}
    for flag, given in _inputs(settings, config) if at_risk else ():
        for file in _files(flag, given, _real(settings.output_dir)):
            if (identity := _identity(file)) and (path := at_risk.get(identity)):
                raise UserError(f"The run would replace {path}, which is an input: {flag} {given}.", _CURE)
