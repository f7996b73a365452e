"""Which CUDA libraries a process uses, and an environment in which it uses torch's own."""

import importlib.util
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

TOOLKIT_LIBRARY = re.compile(
    r"lib(cublas|cublasLt|cudart|cudnn\w*|cufft|curand|cusolver|cusparse|cusparseLt|nccl|nvJitLink|nvrtc)\.so"
)
_CUBLAS = re.compile(r"/libcublas(?:Lt)?\.so\.?(\d*)[^/]*$")


def loaded_cublas(maps: Path = Path("/proc/self/maps")) -> tuple[str, ...]:
    try:
        lines = maps.read_text(errors="replace").splitlines()
    except OSError:
        return ()
    return tuple(sorted({line.split(maxsplit=5)[-1] for line in lines if _CUBLAS.search(line)}))


def are_mixed(libraries: Iterable[str]) -> bool:
    """Whether one major version of cuBLAS comes from two folders. Different majors never call each other."""
    places = {(found[1], Path(path).parent) for path in libraries if (found := _CUBLAS.search(path))}
    return len(places) > len({major for major, _ in places})


def wheel_folders() -> tuple[Path, ...]:
    """The library folders that were installed with torch, found without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return ()
    package = Path(spec.origin).resolve().parent
    return (*sorted(package.parent.glob("nvidia/*/lib")), package / "lib")


def _file_names(folder: str) -> list[str]:
    try:
        return [path.name for path in Path(folder).iterdir()]
    except OSError:
        return []


def _holds_driver(folder: str) -> bool:
    return Path(folder).name != "stubs" and any(name.startswith("libcuda.so") for name in _file_names(folder))


def clean_search_path(environment: Mapping[str, str], wheel: tuple[Path, ...]) -> dict[str, str]:
    """The variables to change so that no other install's CUDA libraries are found; empty if none can be."""
    own = {folder.resolve() for folder in wheel}

    def is_foreign(folder: str) -> bool:
        holds_toolkit = any(TOOLKIT_LIBRARY.match(name) for name in _file_names(folder))
        return (holds_toolkit or Path(folder).name == "stubs") and Path(folder).resolve() not in own

    changes = {}
    folders = [folder for folder in environment.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    foreign = {folder for folder in folders if is_foreign(folder)}
    # Containers often find the driver only through this path, so its folder stays, behind the wheel's.
    kept = [folder for folder in folders if folder not in foreign or _holds_driver(folder)]
    if foreign.intersection(kept):
        kept = list(dict.fromkeys([*map(str, wheel), *kept]))
    if kept != folders:
        changes["LD_LIBRARY_PATH"] = os.pathsep.join(kept)
    preloads = environment.get("LD_PRELOAD", "").replace(":", " ").split()
    kept = [path for path in preloads if not TOOLKIT_LIBRARY.match(Path(path).name)]
    if kept != preloads:
        changes["LD_PRELOAD"] = ":".join(kept)
    return changes


def as_command(changes: Mapping[str, str]) -> str:
    """The shell command that makes these changes to the environment."""
    return "; ".join(
        f"export {name}={shlex.quote(value)}" if value else f"unset {name}" for name, value in changes.items()
    )
