"""`step1_sft.train` from a program: its errors, and the life of its child processes."""

import io
import json
import os
import sys
import time
from contextlib import redirect_stdout, suppress

import numpy as np
import psutil
import pytest
import yaml

import step1_sft
from step1_sft import child
from tests.runs import ROOT, command, started

# Stand-ins for the trainer. Each starts a process of its own, and says the ids of both.
STARTS = """
import os, signal, subprocess, sys, time
other = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
def save(*_):
    print("saving", flush=True)
    open(sys.argv[1], "w").close()
    {then}
signal.signal(signal.SIGTERM, save)
print("running", os.getpid(), other.pid, flush=True)
time.sleep(60)
"""


class Interrupting(io.StringIO):
    """An output that presses Ctrl-C once for each of `cues`, as it is shown."""

    def __init__(self, *cues):
        super().__init__()
        self.cues = list(cues)
        self.processes = []

    def write(self, text):
        super().write(text)
        if self.cues and self.cues[0] in self.getvalue():
            self.cues.pop(0)
            self.processes += psutil.Process().children(recursive=True)
            raise KeyboardInterrupt


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def trainer_is(monkeypatch):
    def trainer_is(code, *words):
        monkeypatch.setattr(child, "training_arguments", lambda flags, ranks: ["-c", code, *words, *flags])

    return trainer_is


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"lora_dim": -3}, "lora_dim: '-3' is not a whole number"),
        ({"offload": True}, "needs ZeRO"),
        ({"max_length": 9, "train_dataset": object()}, "(?s)Use max_seq_len instead.*Use data_path instead"),
        ({"model_name_or_path": object()}, "model_name_or_path: it takes plain values"),
        ({"model_name_or_path": None}, "model_name_or_path is required"),
        ({"num_gpus": 0}, "num_gpus must be"),
        ({"num_gpus": 2}, "names fewer GPUs"),
        ({"output_dir": ROOT / "main.py/out"}, "Cannot write to"),  # found by the trainer itself
    ],
)
def test_a_mistake_is_one_exception_with_the_message(keywords, complaint, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if "num_gpus" in keywords else "")
    with pytest.raises(step1_sft.UserError, match=complaint):
        step1_sft.train(**{"model_name_or_path": "m"} | keywords)
    assert capsys.readouterr() == ("", "")


def test_text_reaches_the_trainer_as_it_was_given(trainer_is, capsys):
    read = "from utils.settings.command_line import parse_settings as p; s = p(sys.argv[1:])"
    show = "print(json.dumps([s.system_prompt, s.prompt_column, s.lora_module_name, s.learning_rate]))"
    trainer_is(f"import json, sys; sys.path.insert(0, {str(ROOT)!r}); {read}; {show}")
    text = "--x: 'y' # $HOME\n\t🙂\x85 "
    step1_sft.train(
        model_name_or_path="m",
        system_prompt=text,
        prompt_column="null",
        lora_module_name={"v_proj", "-q"},
        learning_rate=np.float64(1e-5),
        check=True,
    )
    assert json.loads(capsys.readouterr().out) == [text, "null", ["-q", "v_proj"], 1e-5]


def test_a_run_that_does_not_train_returns_no_earlier_runs_figures(trainer_is, tmp_path):
    trainer_is("pass")
    (tmp_path / "summary.json").write_text('{"optimizer_steps": 3}')
    assert step1_sft.train(model_name_or_path="m", output_dir=tmp_path, check=True).summary == {}


@pytest.mark.parametrize(
    ("code", "complaint"),
    [("1 / 0", "(?s)exit status 1.*ZeroDivisionError"), ("import os; os.kill(os.getpid(), 9)", "SIGKILL")],
)
def test_a_crash_is_not_called_a_users_mistake(code, complaint, trainer_is):
    trainer_is(code)
    with pytest.raises(step1_sft.RunFailed, match=complaint):
        step1_sft.train(model_name_or_path="m")


def test_a_second_interrupt_ends_every_process_at_once(trainer_is, tmp_path):
    trainer_is(STARTS.format(then="time.sleep(60)"), str(tmp_path / "saved"))
    began = time.monotonic()
    with redirect_stdout(output := Interrupting("running", "saving")), pytest.raises(KeyboardInterrupt):
        step1_sft.train(model_name_or_path="m")
    ids = set(map(int, output.getvalue().split()[1:3]))
    assert ids < {process.pid for process in output.processes} and time.monotonic() - began < 30
    assert not any(is_running(process) for process in output.processes if process.pid in ids)


def test_the_run_saves_and_ends_if_its_caller_is_killed(tmp_path):
    words = ["-c", STARTS.format(then="other.kill(); sys.exit(143)"), str(tmp_path / "saved")]
    program = (
        f"import step1_sft.child as c; c.training_arguments = lambda *_: {words!r}; c.run_child({{}}, 1)"
    )
    (scratch := tmp_path / "scratch").mkdir()
    with started(sys.executable, "-c", program, env={"TMPDIR": str(scratch)}) as caller:
        assert caller.stdout.readline().startswith("running")
        processes = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
        deadline = time.monotonic() + 30
        while any(map(is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert not any(map(is_running, processes))
    assert (tmp_path / "saved").exists() and not list(scratch.iterdir())


def test_two_ranks_checkpoint_on_an_interrupt_and_leave_no_process(opt_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    others = set(psutil.Process().children(recursive=True))
    with redirect_stdout(output := Interrupting("step 2/")), pytest.raises(KeyboardInterrupt):
        step1_sft.train(
            model_name_or_path=opt_folder,
            data_path=[{"text": f"w{n} w{n + 1} w{n + 2}"} for n in range(8)],
            output_dir=tmp_path / "out",
            max_steps=10**6,
            print_loss=True,
            num_gpus=2,
        )
    ours = set(output.processes) - others
    assert "Device: 2 x" in output.getvalue() and "to resume after step" in output.getvalue()
    assert len(ours) >= 4 and not any(map(is_running, ours))
    assert list((tmp_path / "out/checkpoints").glob("step-*"))
    (rows,) = yaml.safe_load((tmp_path / "out/settings.yaml").read_text())["data_path"]
    assert rows.startswith(os.environ["XDG_CACHE_HOME"])


def test_the_package_imports_neither_torch_nor_the_trainer():
    done = command("-c", "import sys, step1_sft; print(*sys.modules)")
    assert "step1_sft" in done.stdout.split() and not {"utils", "torch", "numpy"} & set(done.stdout.split())


@pytest.mark.parametrize("start", [["-m", "step1_sft"], [ROOT / "step1_sft/__main__.py"]])
def test_the_command_runs_as_a_module_and_as_a_script(start, tmp_path):
    (tmp_path / "utils.py").write_text("raise SystemExit('the user\\'s own module was imported')")
    env = {"PYTHONPATH": str(ROOT)} if "-m" in start else {}
    done = command(*start, "--lora_r", 8, cwd=tmp_path, env=env)
    assert done.returncode == 1 and "--lora_r: Use --lora_dim instead." in done.stderr


def test_eval_only_returns_the_figures_and_each_rows_loss(opt_folder, tmp_path):
    (tmp_path / "evaluation").mkdir()
    rows = [{"prompt": f"w{n}", "completion": f" w{n + 1}"} for n in range(3)]
    result = step1_sft.train(
        model_name_or_path=opt_folder, data_path=rows, eval_only=True, output_dir=tmp_path
    )
    assert result.output_dir == tmp_path / "evaluation-2"
    assert sorted(example["row"] for example in result.examples) == [1, 2, 3]
    assert result.evaluation["loss"] == pytest.approx(np.mean([each["loss"] for each in result.examples]))
