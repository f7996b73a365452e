"""The demo's data, and the set-up that the README's commands share."""

import json
import os
import shutil
import subprocess
import sys

from demo.make_data import COUNTS, write_data
from tests.runs import ROOT
from utils.settings.command_line import parse_settings


def test_the_demo_asks_only_for_orders_that_it_did_not_train_on(tmp_path):
    write_data(tmp_path)
    train, test = (
        [json.loads(line) for line in (tmp_path / f"data/{name}.jsonl").read_text().splitlines()]
        for name in ("train", "test")
    )
    assert not {row["response"] for row in train} & {row["response"] for row in test}
    assert set() < set((tmp_path / "prompts.txt").read_text().splitlines()) < {row["prompt"] for row in test}
    for row in train + test:
        ticket = json.loads(row["response"])
        assert f"{COUNTS[ticket['count'] - 1]} {ticket['size']} {ticket['item']}" in row["prompt"]
    assert parse_settings(
        ["--config", str(ROOT / "demo/settings.yaml"), "--model_name_or_path", "m"]
    ).lora_dim


def test_set_up_installs_once_and_again_when_a_requirement_changes(tmp_path):
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    shutil.copy(ROOT / ".python-version", checkout)

    def set_up(requirements):
        (checkout / "requirements.txt").write_text(requirements)
        script = 'set -euo pipefail; source "$0"; set_up requirements.txt; command -v python'
        return subprocess.run(
            ["bash", "-c", script, checkout / "scripts/setup.sh"],
            env=os.environ | {"PYTHON": sys.executable, "PIP_NO_INDEX": "1"},
            capture_output=True,
            text=True,
        )

    python = f"{checkout}/.venv/bin/python\n"
    first = set_up("pip\n").stdout
    assert first.startswith("Installing") and first.endswith(python)
    assert set_up("pip\n").stdout == python
    for _ in range(2):  # a failure must not count as done
        failed = set_up("pip\n./no-such-folder\n")
        assert failed.returncode == 2 and "pip could not install" in failed.stderr
    (checkout / ".python-version").write_text("3.99\n")
    assert "older than 3.99. Delete that folder" in set_up("pip\n").stderr
    shutil.rmtree(checkout / ".venv")
    assert "Python 3.99 or later is needed" in set_up("pip\n").stderr
