import subprocess

import pytest

from tests.machine.reports import MIXED, OWN
from utils.machine.libraries import are_mixed, as_command, clean_search_path, loaded_cublas


@pytest.fixture
def folder(tmp_path):
    def make(name, *files):
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / file).touch()
        return tmp_path / name

    return make


def test_loaded_libraries_are_read_from_the_memory_map(tmp_path):
    paths = ["/my env/libcublas.so.13", "/my env/libcublas.so.13", MIXED[1], "/lib/libc.so.6", ""]
    (tmp_path / "maps").write_text("".join(f"7f00-7f01 r-xp 00000000 08:01 42    {path}\n" for path in paths))
    assert loaded_cublas(tmp_path / "maps") == ("/my env/libcublas.so.13", MIXED[1])
    assert loaded_cublas(tmp_path / "absent") == ()


def test_only_one_major_version_from_two_places_is_mixed():
    assert are_mixed(MIXED)
    assert not are_mixed(OWN)
    assert not are_mixed([*OWN, "/other/libcublas.so.12", "/other/libcublasLt.so.12"])


def test_the_clean_path_drops_toolkits_and_stubs_and_keeps_the_rest(folder):
    wheel, driver = folder("wheel", "libcublas.so.13"), folder("driver", "libcuda.so.1")
    kept = f"{wheel}:{driver}:{folder('mpi', 'libmpi.so')}"
    path = f"{folder('toolkit', 'libcublasLt.so.13')}:{folder('stubs', 'libcuda.so')}:{kept}"
    assert clean_search_path({"LD_LIBRARY_PATH": path}, (wheel,)) == {"LD_LIBRARY_PATH": kept}
    assert clean_search_path({"LD_LIBRARY_PATH": kept}, (wheel,)) == {}


def test_a_toolkit_that_shares_the_drivers_folder_is_put_behind_the_wheel(folder):
    wheel, both = folder("wheel", "libcublas.so.13"), folder("lib", "libcuda.so.1", "libcublas.so.13")
    changes = clean_search_path({"LD_LIBRARY_PATH": str(both)}, (wheel,))
    assert changes == {"LD_LIBRARY_PATH": f"{wheel}:{both}"}
    assert clean_search_path(changes, (wheel,)) == {}


def test_preloaded_cuda_libraries_are_dropped():
    preloads = {"LD_PRELOAD": "/lib/libjemalloc.so.2 /cuda/libcublasLt.so.13"}
    assert clean_search_path(preloads, ()) == {"LD_PRELOAD": "/lib/libjemalloc.so.2"}


def test_the_printed_command_keeps_a_path_as_text():
    path = "/it's here/$(echo no); `echo no`"
    command = as_command({"FIRST": path, "SECOND": ""}) + '; printf %s "$FIRST${SECOND-|unset}"'
    assert (
        subprocess.check_output(["/bin/sh", "-c", command], env={"SECOND": "x"}, text=True) == f"{path}|unset"
    )
