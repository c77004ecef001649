"""Which commands find a run of an earlier release, and so get its rules."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from demo import load_config
from devicesafe.engine.training.records.continuing import as_begun
from devicesafe.engine.training.records.earlier_source import UPDATED
from rendering import TEMPLATE, project
from running import (
    checkpoint,
)

SECOND = Path(__file__).parents[1] / "releases" / "2"


@pytest.fixture
def released(workdir):
    for name in ("configs", "runs", "images"):
        shutil.copytree(SECOND / name, name, dirs_exist_ok=True)
    shutil.copytree(project("denoise") / "samples/val", "samples/val")


@pytest.mark.usefixtures("released")
def test_a_released_run_notices_an_edit_to_the_users_file_and_keeps_its_rules_to_itself(cli):
    command = ["train", "--config=configs/finished.yaml"]
    provenance = Path("runs/finished/provenance.json")
    starts = json.loads(provenance.read_text())
    starts[0]["source"]["frozen.py"] = "as before an edit"
    provenance.write_text(json.dumps(starts))
    assert cli(*command).out.endswith("runs/finished+code=frozen.py\n")
    assert checkpoint("runs/finished+code=frozen.py")["config"]["rules_version"] == 2
    assert "finished+code=frozen.py has already finished" in cli(*command).out


def test_the_files_that_differ_from_the_release_are_known():
    """Else an update would make every finished run of that release another experiment."""
    template = TEMPLATE / "src" / TEMPLATE.name
    for file, released in json.loads((SECOND / "owners_files.json").read_text()).items():
        today = hashlib.sha256((template / file).read_bytes()).hexdigest()[:16]
        assert UPDATED.get(today, today) == released, f"add {file} to UPDATED as {today}"


@pytest.mark.usefixtures("released")
def test_old_rules_follow_moved_data_and_not_other_data():
    def rules(*settings, fresh=False):
        return as_begun(load_config("configs/twelve_bits.yaml", settings), fresh).rules_version

    shutil.copytree("images", "other")
    Path("other/0.png").write_bytes(Path("other/1.png").read_bytes())
    Path("images").rename("moved")
    assert rules("data.train.root=moved") == 1
    assert rules("data.train.root=moved", fresh=True) == 2
    assert rules("data.train.root=other") == 2


@pytest.mark.usefixtures("released")
def test_fresh_replaces_a_released_run_in_its_folder(cli):
    command = ["train", "--config=configs/finished.yaml"]
    assert "runs/finished/earlier-1" in cli(*command, "--fresh").out
    assert checkpoint("runs/finished")["config"]["rules_version"] == 2
    assert "runs/finished has already finished" in cli(*command).out
