"""The files beside a model's weights that belong to it, and so to a model that is trained from it.

They are known by name, since a model's folder may also hold its owner's data, secrets and earlier runs.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, list_repo_files, try_to_load_from_cache

from utils.hub import without_credentials

log = logging.getLogger(__name__)

MORE_TEMPLATES = "additional_chat_templates"
_MODEL_CARD = "README.md"
_TOKENIZER = re.compile(
    r"tokenizer([._]config|\.[\d.]+)?\.json|(special_tokens_map|added_tokens|tekken|emoji|normalizer)\.json"
    r"|vocab\.(json|txt|bpe)|(merges|dict)\.txt|bpe\.codes|[^/]+\.(model(\.v\w+)?|tiktoken|spm)"
    rf"|chat_template\.(jinja|json)|{MORE_TEMPLATES}/[^/]+\.jinja"
)
_CONFIGURATION = re.compile(r"config(uration)?\.json|(generation|\w*processor|\w+_tokenizer)_config\.json")
_TERMS = re.compile(
    r"(?!.*(key|secret))([\w -]*[_ -])?"
    r"(licen[cs]es?|notices?|copying|copyright|us(e|age)_policy|terms(_of_use)?|attributions?|citation|base_model_readme)"
    r"([_ -][\w -]*(\.\d+)*)?(\.(md|txt|rst|pdf|html|cff|bib|apache|mit|model|code))?"
    r"|licen[cs]e\.(?!(py|sh|js|json|bin|pt|safetensors)$)[\w-]+",
    re.IGNORECASE,
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_QUOTED_FILE = re.compile(r"""["']([\w.-]+\.(?:txt|json|vocab|bpe))["']""")


def _is_known(name: str) -> bool:
    return not name.startswith(".") and any(p.fullmatch(name) for p in (_TOKENIZER, _CONFIGURATION, _TERMS))


def local_folder(model_name: str) -> Path:
    """The folder itself, or the Hub model's snapshot in the cache. Its config must have been loaded."""
    if Path(model_name).is_dir():
        return Path(model_name).absolute()
    config = try_to_load_from_cache(model_name, "config.json")
    if not isinstance(config, str):
        raise FileNotFoundError(f"The config.json of {model_name} is no longer in the cache.")
    return Path(config).parent


@cache
def _fetch(model_name: str, snapshot: Path) -> None:
    """Loading fetches only what transformers reads, which leaves out the licence, for one."""
    reason = "this run is offline"
    if not constants.HF_HUB_OFFLINE:
        try:
            for name in list_repo_files(model_name, revision=snapshot.name):
                if _is_known(name) or name == _MODEL_CARD or re.fullmatch(r"\w+\.py", name):
                    hf_hub_download(model_name, name, revision=snapshot.name)
            return
        except Exception as error:  # the Hub's client has no common class for its failures
            reason = without_credentials(" ".join(str(error).split()))[:200]
    log.warning(
        "Of the licence and other side files of %s, only cached ones are saved: %s", model_name, reason
    )


def _modules_in_auto_map(file: Path) -> Iterator[str]:
    with suppress(ValueError, AttributeError):  # a file that nothing reads may be damaged
        auto_map = json.loads(file.read_bytes()).get("auto_map")
        # A class in another repository, `owner/name--module.Class`, is not matched.
        yield from re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))


def _remote_code(folder: Path, configurations: list[str]) -> set[str]:
    """The modules that these files name, those that they import, and a tokenizer's own vocabulary."""
    found: set[str] = set()
    waiting = [module for name in configurations for module in _modules_in_auto_map(folder / name)]
    while waiting:
        name = f"{waiting.pop()}.py"
        if name not in found and (folder / name).is_file():
            found.add(name)
            source = (folder / name).read_text(encoding="utf-8", errors="replace")
            for module, imported in _RELATIVE_IMPORT.findall(source):
                waiting += [module] if module else re.findall(r"\w+", imported)
            if "tokeniz" in name:
                quoted = set(_QUOTED_FILE.findall(source)) - {"config.json", "adapter_config.json"}
                found |= {file for file in quoted if (folder / file).is_file()}
    return found


def side_files(model_name: str) -> dict[str, Path]:
    """Each file under the name that it has in a trained model's folder. Fetches those of a Hub model."""
    folder = local_folder(model_name)
    if not Path(model_name).is_dir():
        _fetch(model_name, folder)
    paths = [*folder.glob("*"), *folder.glob(f"{MORE_TEMPLATES}/*")]
    names = {name for p in paths if _is_known(name := p.relative_to(folder).as_posix()) and p.is_file()}
    names |= _remote_code(folder, [name for name in names if name.endswith("config.json")])
    files = {name: folder / name for name in sorted(names)}
    if (folder / _MODEL_CARD).is_file():
        # It often is all that states the licence, but it does not describe the trained model.
        earlier = sum(name.startswith("BASE_MODEL_README") for name in names)
        files[f"BASE_MODEL_README{f'_{earlier + 1}' if earlier else ''}.md"] = folder / _MODEL_CARD
    return files


def tokenizer_files(files: dict[str, Path]) -> dict[str, Path]:
    """Those of the side files that the tokenizer needs to load from a folder of its own."""
    config = files.get("tokenizer_config.json")
    code = _remote_code(config.parent, [config.name]) if config else set()
    return {name: path for name, path in files.items() if name in code or _TOKENIZER.fullmatch(name)}
