"""Readers of a directory in which a job goes on saving and removing checkpoints."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import checkpoint, errors
from cluster.checkpoint import opening
from cluster.checkpoint.directory.state_file import write_state
from cluster.checkpoint.formats.bundle import reader
from cluster.cli.app import app


@pytest.fixture
def race(tmp_path, monkeypatch):
    """Has a job with `keep: 1` save again just after each of the next calls of a function."""
    steps = []

    def save():
        steps.append(name := f"ckpt-{len(steps) + 1}")
        checkpoint.write(tmp_path / "run" / name, {"w": np.int32(len(steps))})
        write_state(tmp_path / "run", name, [name])
        for file in sorted(tmp_path.glob(f"run/ckpt-{len(steps) - 1}.*"), reverse=True):
            file.unlink()

    def after(owner, name, times):
        function, left = getattr(owner, name), [times]

        def raced(*args):
            result = function(*args)
            if left[0]:
                left[0] -= 1
                save()
            return result

        monkeypatch.setattr(owner, name, raced)

    save()
    monkeypatch.chdir(tmp_path)
    return after


def test_open_takes_the_new_latest(race):
    race(opening, "read_state", 3)
    assert checkpoint.open("run").read("w") == 4


def test_open_gives_up_in_the_end(race):
    race(opening, "read_state", 1000)
    with pytest.raises(errors.UnavailableError, match="`keep`"):
        checkpoint.open("run")


@pytest.mark.parametrize(
    ("command", "key"),
    [("verify run", "path"), ("diff run other", "a"), ("convert run copy", "source")],
)
def test_the_command_starts_again_on_the_new_latest(race, command, key):
    checkpoint.write("other", {"w": np.int32(2)})
    race(reader.BundleReader, "keys", 1)
    result = CliRunner().invoke(app, ["ckpt", *command.split(), "--json"])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)[key].endswith("run/ckpt-2")


@pytest.mark.parametrize(
    ("path", "words"), [("run/ckpt-1", "there is no checkpoint"), ("run", "removed or replaced")]
)
def test_a_removed_checkpoint_is_not_called_damaged(race, path, words):
    race(reader.BundleReader, "keys", 1000)
    result = CliRunner().invoke(app, ["ckpt", "verify", path])
    assert (result.exit_code, words in result.output, "damaged" in result.output) == (1, 1, 0)
