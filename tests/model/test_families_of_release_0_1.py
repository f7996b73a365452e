"""Release 0.1.0 adapted other layers of these families. Its runs resume as they began."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runs import ROOT, logged, train_here

FIXTURES = ROOT / "tests/fixtures/release-0.1-families"
RUNS = json.loads((FIXTURES / "uninterrupted.json").read_text())


@pytest.mark.parametrize("family", RUNS)
def test_it_resumes_and_its_adapter_loads(family, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    run = RUNS[family]
    summary = train_here(*run["flags"], "--output_dir", f"{family}/stopped", strict=True)
    assert summary["resumed_after_step"] == 2
    assert logged(Path(family, "stopped"), "loss") == pytest.approx(run["loss"], rel=1e-5)
    again = train_here(*run["flags"], "--init_adapter", f"{family}/adapter", "--output_dir", "again")
    assert again["evaluations"][0]["loss"] == pytest.approx(run["eval_loss"][-1], rel=1e-5)
