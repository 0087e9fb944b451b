"""The user's code and data, as a worker on another node unpacks them."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from actors.code import Installer
from cluster.job import shipping


@pytest.fixture
def ship(podslice_ray, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("train.py", "data.txt", "run.sh", "secret.txt", "ckpt-1.index"):
        (project / name).write_text(name)
    (project / "run.sh").chmod(0o755)
    (project / ".rayignore").write_text("secret.txt")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(shipping, "_folders_in_use", set)

    def run(there):
        """`there` changes the folder, to stand for what the other node has under that path."""
        code = shipping.Shipper(str(project), True, ["another node"]).code()
        there(project)
        (installer := Installer(str(tmp_path))).install(replace(code, node="the driver's"))
        return Path(installer.places[str(project)])

    return run


def edit(project):
    (project / "train.py").write_text("older")


def test_a_node_gets_the_programs_folder_without_checkpoints_and_ignored_files(ship):
    copy = ship(edit)
    assert sorted(os.listdir(copy)) == [".rayignore", "data.txt", "run.sh", "train.py"]
    assert (copy / "train.py").read_text() == "train.py"
    assert os.access(copy / "run.sh", os.X_OK)


def test_a_node_with_the_same_code_uses_its_own_folder(ship, tmp_path):
    assert ship(lambda project: (project / "data.txt").write_text("grown")) == tmp_path / "project"


def test_too_much_data_stays_behind(ship, monkeypatch, caplog):
    monkeypatch.setattr(shipping, "MOST_DATA_BYTES", 10)
    assert os.listdir(ship(edit)) == ["train.py"]
    assert "only the folder's .py files" in caplog.text
