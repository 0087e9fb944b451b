import json
import re

import pytest

from cluster.cli.topology import topology
from cluster.core.errors import InvalidArgumentError


@pytest.fixture
def draw(capsys, monkeypatch):
    def run(text, columns=80, **options):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.delenv("FORCE_COLOR", raising=False)
        topology(text, **options)
        return capsys.readouterr().out

    return run


def test_draws_each_host_above_its_chips(draw):
    heading, *lines = draw("v5e:4x2").splitlines()
    assert heading == "v5e:4x2: 2 hosts of 4 devices, 4x2x1 chips"
    assert [line[2:-2] for line in lines[1:4]] == [
        "host 0    host 1 ",
        "[0] [1]   [2] [3]",
        "[4] [5]   [6] [7]",
    ]


@pytest.mark.parametrize(("text", "columns", "hosts"), [("v4:8x8x8", 80, 128), ("v3:16x4", 50, 16)])
def test_a_large_slice_is_a_map_of_hosts(draw, text, columns, hosts):
    rows = [line for line in draw(text, columns).splitlines() if line.startswith("│")]
    assert sorted(map(int, re.findall(r"\d+", " ".join(rows)))) == list(range(hosts))


def test_a_slice_wider_than_the_terminal_is_described(draw):
    assert "64x1x1 grid" in draw("v5e:128x2")


def test_json(draw):
    assert json.loads(draw("V5litepod:1x1", json=True)) == {
        "slice": "v5e:1x1",
        "slices": 1,
        "mesh_shape": [1, 1, 1, 1],
        "num_tasks": 1,
        "devices_per_task": 1,
        "device_coordinates": [[[0, 0, 0, 0]]],
        "device_ids": [[0]],
    }


def test_bad_slice():
    with pytest.raises(InvalidArgumentError, match="GENERATION:SHAPE"):
        topology("[v4]")


def test_a_launch_files_slices_are_listed(draw, tmp_path):
    (file := tmp_path / "job.yaml").write_text("slice: v4:2x2x2\nslices: {min: 1, max: 2}")
    assert draw(str(file)) == draw("v4:2x2x2", slices=2)
    assert "  slice 1: hosts 2, 3" in draw(str(file)).splitlines()
    report = json.loads(draw(str(file), json=True))
    assert (report["slices"], report["num_tasks"], report["mesh_shape"]) == (2, 4, [2, 2, 4, 1])
