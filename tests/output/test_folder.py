"""A run touches only what it wrote, and replaces a result only with a whole one."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors import SafetensorError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.resuming import checkpoints_in, contents
from tests.runs import ROOT, command, logged, stop_in, train_here
from utils import run
from utils.errors import UserError
from utils.output import export, folder, moves
from utils.output.checkpoint_folder import checkpoint_steps
from utils.output.export import files_to_save
from utils.output.folder import OutputFolder, check_folder, check_space, inspect_folder
from utils.output.ownership import RECORD
from utils.settings.command_line import parse_settings

LORA = ["--lora_dim", 4, "--lora_learning_rate", 2e-2, "--per_device_train_batch_size", 4]
OVERWRITE = "--overwrite_output_dir"
BOARD = ["--enable_tensorboard", "--tensorboard_path", "out"]


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("out")


@pytest.fixture
def flags(opt_folder, data_folder):
    return ["--model_name_or_path", opt_folder, "--data_path", data_folder, "--output_dir", "out", *LORA]


@pytest.fixture(scope="module")
def _finished(opt_folder, data_folder, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    more = ["--save_steps", 2, "--enable_tensorboard", "--tensorboard_path", output, "--output_dir", output]
    train_here("--model_name_or_path", opt_folder, "--data_path", data_folder, *LORA, *more)
    return output


@pytest.fixture
def finished(_finished, out):
    """The contents of a result that is in `out`, with its curves and checkpoints."""
    return contents(shutil.copytree(_finished, out))


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return dict.fromkeys(names, b"mine")


def check(*flags, config=None):
    """All that a run checks before it trains."""
    settings = parse_settings(list(map(str, flags)))
    check_folder(settings, config=config)
    inspect_folder(settings, {"summary.json", *files_to_save(settings)}, steps=4)


def without_record(files):
    return {name: data for name, data in files.items() if name != RECORD}


@pytest.mark.parametrize("overwrite", [[], [OVERWRITE]])
@pytest.mark.parametrize(
    "name",
    [
        *("vocab.json", "tokenizer.model", "chat_template.jinja", "config.json", "adapter"),
        *("metrics.jsonl", "settings.yaml", "summary.json", "training_curves.png", ".lock", RECORD),
        *("adapter/adapter_config.json", "unfinished-model/a", "replaced-model/a", "checkpoints"),
        *("checkpoints/step-000002/model.pt", "checkpoints/step-000002.partial/a", "checkpoints/finished"),
    ],
)
def test_a_users_file_in_the_way_is_refused_by_name(name, overwrite, flags, out):
    plant(out, name)
    with pytest.raises(UserError, match=name.removesuffix("/a").removesuffix("/model.pt")):
        check(*flags, *overwrite)
    assert (out / name).read_text() == "mine"


def test_the_refusal_comes_before_training_and_writes_nothing(flags, out):
    mine = plant(out, "vocab.json", "config.json")
    with pytest.raises(UserError, match=r"config\.json was not written by a run.*vocab\.json"):
        train_here(*flags)
    assert contents(out) == mine


def test_overwriting_replaces_own_files_and_what_would_load_and_nothing_else(flags, finished, out):
    mine = plant(
        out,
        *("pytorch_model_best.bin", "model.safetensors.orig", "adapter_model.txt", "notes.txt"),
        *("adapter/README.md", "checkpoints/step-001000/model.pt", "checkpoints/step-000002/notes.txt"),
        "events.out.tfevents.1.other",
    )
    plant(out, "pytorch_model.bin", "model-00001-of-00002.safetensors", "vocab.json", "odd-name.safetensors")
    (out / "model.safetensors.index.json").write_text('{"weight_map": {"a": "odd-name.safetensors"}}')
    train_here(*flags, "--save_adapter_only", OVERWRITE, strict=True)
    after = contents(out)
    assert {name: after.get(name) for name in mine} == mine
    others = {name for name in after.keys() - mine.keys() if not name.startswith("adapter/")}
    assert others == {RECORD, "settings.yaml", "metrics.jsonl", "summary.json", "README.md"}
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"adapter", "checkpoints"}
    with pytest.raises(UserError, match=OVERWRITE):
        check(*flags)


def test_another_tools_model_goes_only_with_the_flag(flags, out):
    plant(out, "pytorch_model.bin", "config.json", "merges.txt")
    with pytest.raises(UserError, match=r"already holds a model \(pytorch_model\.bin\)"):
        check(*flags)
    train_here(*flags, OVERWRITE, strict=True)
    assert b"mine" not in contents(out).values() and (out / "model.safetensors").exists()


@pytest.mark.parametrize("name", ["settings.yaml", "metrics.jsonl", "summary.json"])
def test_a_file_put_in_the_place_of_a_runs_own_is_the_users(name, flags, finished, out):
    plant(out, name)
    with pytest.raises(UserError, match=name):
        check(*flags, OVERWRITE)


def test_a_record_that_outlives_its_model_gives_no_right_to_a_users_file(flags, finished, out):
    Path("kept").mkdir()
    for path in out.glob("[!.]*"):
        path.rename(Path("kept", path.name))
    (out / "config.json").write_text('{"mine": true}')
    train_here(*flags, "--lora_dim", 2, "--save_adapter_only", strict=True)
    assert (out / "config.json").read_text() == '{"mine": true}'


def test_a_copied_licence_is_the_runs_own_until_it_is_edited(flags, opt_folder, out):
    (shutil.copytree(opt_folder, Path("base")) / "LICENSE").write_text("terms")
    flags += ["--model_name_or_path", "base", OVERWRITE]
    train_here(*flags)
    check(*flags)
    (out / "LICENSE").write_text("terms, and mine")
    with pytest.raises(UserError, match="LICENSE"):
        check(*flags)
    train_here(*flags, "--save_adapter_only")
    assert (out / "LICENSE").read_text() == "terms, and mine"


@pytest.mark.parametrize("name", ["metrics.jsonl", "settings.yaml", "summary.json", "checkpoints", "adapter"])
def test_a_link_is_not_written_through(name, flags, finished, out):
    (out / name).rename("elsewhere")
    (out / name).symlink_to("../elsewhere")
    with pytest.raises(UserError, match=f"{name} is a link"):
        check(*flags, OVERWRITE)


def test_resuming_changes_no_hard_linked_copy_and_takes_read_only_files(flags, out):
    stop_in(2, *flags)
    before = contents(shutil.copytree(out, Path("copy"), copy_function=os.link))
    for name in ("settings.yaml", "metrics.jsonl"):
        (out / name).chmod(0o444)
    assert train_here("--config", "out/settings.yaml", "--eval_steps", 3, strict=True)["resumed_after_step"]
    assert contents(Path("copy")) == before and "eval_steps: 3" in (out / "settings.yaml").read_text()


def test_an_overwriting_run_that_stops_leaves_the_old_result_whole_and_resumes(flags, finished, out):
    flags += ["--seed", 7, "--save_steps", 3, *BOARD]
    assert f"without {OVERWRITE}" in str(stop_in(2, *flags, OVERWRITE))
    aside = out / "unfinished-run"
    assert without_record(finished).items() <= contents(out).items()
    assert checkpoint_steps(aside) == [2] and len(logged(aside, "loss")) == 2

    check("--config", aside / "settings.yaml", config=aside / "settings.yaml")
    assert train_here("--config", aside / "settings.yaml", strict=True)["resumed_after_step"] == 2
    assert not aside.exists() and checkpoints_in(out) == ["finished", "step-000003", "step-000004"]
    assert "seed: 7" in (out / "settings.yaml").read_text()
    assert not [name for name in finished if "tfevents" in name and (out / name).exists()]
    curve = EventAccumulator(str(out)).Reload().Scalars("train/loss")
    assert [point.value for point in curve] == pytest.approx(logged(out, "loss")) and len(curve) == 4


def test_an_overwriting_run_that_fails_leaves_the_old_result_finished(flags, finished, out):
    with pytest.raises(UserError, match="Training failed"):
        train_here(*flags, "--learning_rate", 30, OVERWRITE)
    assert without_record(finished).items() <= contents(out).items()
    assert logged(out / "unfinished-run", "loss")
    with pytest.raises(UserError, match="already holds a model"):
        check(*flags)


@pytest.mark.parametrize(
    ("failing", "rescued"), [("writing", "adapter is complete"), ("renaming", "result is complete")]
)
def test_a_failed_save_leaves_the_old_result_and_rescues_the_adapter(
    failing, rescued, flags, finished, out, monkeypatch
):
    rename = Path.rename

    def no_space(*_):
        raise SafetensorError("No space left on device")

    def rename_until_the_last(path, target):
        is_last = target == out / "config.json" and path.parent.name == "unfinished-model"
        return no_space() if is_last else rename(path, target)

    if failing == "writing":
        monkeypatch.setattr(export, "save_merged", no_space)
    else:
        monkeypatch.setattr(Path, "rename", rename_until_the_last)
    with pytest.raises(UserError, match=f"(?s)No space left.*{rescued}"):
        train_here(*flags, "--seed", 1, OVERWRITE)
    assert without_record(finished).items() <= contents(out).items()
    assert json.loads(next(out.glob("unfinished-2*/adapter/adapter_config.json")).read_text())["r"] == 4


def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_result(flags, out, monkeypatch):
    monkeypatch.setattr(run, "draw_curves", lambda *_: plant(out, "config.json"))
    with pytest.raises(UserError, match=r"(?s)config\.json has appeared.*result is complete"):
        train_here(*flags)
    assert (out / "config.json").read_text() == "mine" and any(out.glob("unfinished-2*/model.safetensors"))


@pytest.mark.parametrize("renames", range(6))
def test_a_kill_between_any_two_renames_is_undone_by_the_next_run(renames, flags, out, monkeypatch):
    old, new = ["config.json", "model.safetensors", "adapter/a"], ["config.json", "model.safetensors", "b/c"]
    before = plant(out, *old)
    for name in plant(out / "new", *new):
        (out / "new" / name).write_text("new")
    rename, done = moves._rename, []

    def counted(*given):
        if len(done) == renames:
            shutil.copytree(out, "killed")
        done.append(rename(*given))

    with monkeypatch.context() as patched:
        patched.setattr(moves, "_rename", counted)
        moves.replace_files(
            out, [out / name for name in old], {out / "new" / name: out / name for name in new}
        )
    assert contents(out) == dict.fromkeys(new, b"new")
    assert Path("killed/config.json").exists() == (renames == 0)  # so a mix never loads
    with pytest.raises(UserError, match="already holds a model"):
        check(*flags, "--output_dir", "killed")
    assert contents(Path("killed")) == before | {f"new/{name}": b"new" for name in new}


@pytest.mark.parametrize(
    "spelling", ["m", "./m/", "m/../m", "absent/../m", "link", "hard-links", "soft-links"]
)
def test_the_model_is_never_the_output(spelling, flags, opt_folder):
    before = contents(shutil.copytree(opt_folder, Path("m")))
    Path("link").symlink_to("m")
    shutil.copytree("m", "hard-links", copy_function=os.link)
    shutil.copytree(Path("m").absolute(), "soft-links", copy_function=os.symlink)
    for model, output in (("m", spelling), (spelling.removeprefix("absent/../"), "m")):
        with pytest.raises(UserError, match="an input: --model_name_or_path"):
            check(
                *flags,
                "--model_name_or_path",
                model,
                "--output_dir",
                output,
                "--save_adapter_only",
                OVERWRITE,
            )
    assert contents(Path("m")) == before


@pytest.mark.parametrize("output", ["hub/models--a--b/snapshots/1", "hub/models--a--b/blobs", "a/b", "copy"])
def test_a_hub_model_is_never_the_output(output, flags, opt_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    shutil.copytree(
        shutil.copytree(opt_folder, "hub/models--a--b/snapshots/1"), "copy", copy_function=os.link
    )
    with pytest.raises(UserError, match="never changes its inputs"):
        check_folder(parse_settings(["--model_name_or_path", "a/b", "--output_dir", output, OVERWRITE]))


@pytest.mark.parametrize(
    "given",
    [
        *("--init_adapter out", "--init_adapter out/adapter", "--data_path out", "--data_path out::train"),
        *("--eval_data_path out/metrics.jsonl", "--data_path out/*.jsonl", "--sft_only_data_path rows"),
        *("--chat_template out/tokenizer.json", "--deepspeed_config rows/../out/config.json"),
    ],
)
def test_no_other_input_is_an_output(given, flags, finished):
    Path("rows").mkdir()
    Path("rows/train.jsonl").symlink_to("../out/metrics.jsonl")
    with pytest.raises(UserError, match=given.split()[0]):
        check(*flags, *given.split(), OVERWRITE)


def test_inputs_may_lie_beside_the_output_or_around_it(flags, finished, opt_folder, out):
    plant(out, "train.jsonl", "ds.json")
    shutil.copytree(opt_folder, out / "base")
    beside = ["--data_path", "out/train.jsonl", "--model_name_or_path", "out/base"]
    check(*flags, *beside, "--deepspeed_config", "out/ds.json", OVERWRITE)
    check(*flags, "--data_path", ".", "**/*.jsonl", OVERWRITE)
    check(*flags, "--model_name_or_path", "out", "--output_dir", "out/further")


def test_the_file_of_config_is_an_input_too(flags, out, tmp_path):
    plant(out, "model.safetensors")
    (out / "config.json").write_text('{"seed": 3}')
    done = command(ROOT / "main.py", *flags, "--config", "out/config.json", OVERWRITE, cwd=tmp_path)
    assert done.returncode == 1 and "an input: --config" in done.stderr


def test_a_folder_without_room_or_out_of_reach_is_refused(flags):
    with pytest.raises(UserError, match="GiB free"):
        check_space(OutputFolder(Path("new/folder"), Path("new/folder")), 2**60, resuming=False)
    Path("file").touch()
    with pytest.raises(UserError, match="Cannot write"):
        check(*flags, "--output_dir", "file/out")


def test_what_a_killed_save_left_behind_counts_as_room_and_an_old_result_does_not(out, monkeypatch):
    monkeypatch.setattr(folder, "free_bytes", lambda _: 100)
    for name in ("unfinished-model", "checkpoints/step-000001", "checkpoints/step-000002"):
        (out / name).mkdir(parents=True)
        (out / name / "tensors-00001.safetensors").write_bytes(bytes(1000))
    for work, resuming, room in (
        (out, True, 2100),
        (out, False, 3100),
        (out / "unfinished-run", False, 1100),
    ):
        check_space(OutputFolder(out, work), room, resuming)
        with pytest.raises(UserError, match="GiB free"):
            check_space(OutputFolder(out, work), room + 1, resuming)


def test_no_checkpoint_takes_the_room_that_the_model_needs(flags, out, monkeypatch, caplog):
    monkeypatch.setattr(run, "bytes_to_save", lambda *_: 10**9)
    monkeypatch.setattr(folder, "free_bytes", lambda _: 10**9 + 1000)
    train_here(*flags, "--save_steps", 2)
    assert "no room for the model" in caplog.text and not checkpoint_steps(out)
    assert (out / "model.safetensors").exists()
