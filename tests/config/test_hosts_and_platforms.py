from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.config import ConfigError, load_config

RANGE = "name: a\nhosts:\n  min: 2\n  max: 4\n"
TPU = "backend: jax\nplatform: tpu\nslice: v4:2x2x2\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *overrides):
        Path("job.yaml").write_text(text)
        return load_config("job.yaml", overrides)

    return run


@pytest.mark.parametrize(
    ("overrides", "counts"),
    [
        ([], [4, 3, 2]),
        (["hosts.max=3"], [3, 2]),
        (["hosts.min=4"], [4]),
        (["hosts=3"], [3]),
        (["hosts=null"], [1]),
        (["hosts={min: 1, max: 2}"], [2, 1]),
        (["hosts=null", "hosts.min=5", "hosts.max=6"], [6, 5]),
        (["mesh={a: 2, b: -1}", "hosts.max=5"], [4, 2]),
        (["mesh={a: 2, b: -1}", "devices_per_host=2"], [4, 3, 2]),
    ],
)
def test_a_range_of_hosts(load, overrides, counts):
    config = load(RANGE, *overrides)
    assert (config.host_counts, config.host_count) == (counts, counts[0])
    assert load_config(config).host_counts == load_config(config.model_dump()).host_counts == counts


def test_a_range_in_a_checked_config_can_be_overridden(load):
    assert load_config(load(RANGE), ["hosts.max=3"]).host_counts == [3, 2]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(*[st.integers(1, 9)] * 4)
def test_the_counts_are_those_that_a_fixed_number_would_allow(least, more, devices, fixed):
    def counts(hosts):
        try:
            keys = {"hosts": hosts, "devices_per_host": devices, "mesh": {"a": fixed, "b": -1}}
            return load_config(keys).host_counts
        except ConfigError:
            return []

    each = [count for hosts in range(least + more, least - 1, -1) for count in counts(hosts)]
    assert counts({"min": least, "max": least + more}) == each


@pytest.mark.parametrize(
    ("text", "overrides", "start", "message"),
    [
        (RANGE.replace("4", "1"), [], "job.yaml:4: hosts.max:", "1 is less than min, which is 2"),
        (RANGE, ["hosts.min=5"], "job.yaml:4: hosts.max:", "(with override 'hosts.min=5')"),
        (RANGE, ["hosts.max=1"], "override 'hosts.max=1'", "less than min"),
        (RANGE.replace("2", "0"), [], "job.yaml:3: hosts.min:", "1 or more"),
        (RANGE.replace("4", "20000"), [], "job.yaml:4: hosts.max:", "at most 10,000"),
        (RANGE.replace("4", "all"), [], "job.yaml:4: hosts.max:", "'all'"),
        ("hosts: {min: 2}", [], "job.yaml:1: hosts.max:", "as in hosts: {min: 2, max: 4}"),
        ("", ["hosts.max=3"], "override 'hosts.max=3'", "hosts.min: this key is required"),
        ("hosts: 2", ["hosts.max=3"], "override 'hosts.max=3'", "hosts is 2"),
        (RANGE + "  maximum: 5", [], "job.yaml:5: hosts.maximum:", "did you mean 'max'?"),
        ("hosts: 2\nmax: 4", [], "job.yaml:2: max:", "it belongs under hosts"),
        ("hosts: 2-4", [], "job.yaml:1: hosts:", "{min: 2, max: 4}"),
        ("hosts: [2, 4]", [], "job.yaml:1: hosts:", "{min: 2, max: 4}"),
        (RANGE + "slice: v4:2x2x2", [], "job.yaml:2: hosts:", "a fixed number of hosts"),
        (RANGE + "mesh: {x: 4}", [], "job.yaml:5: mesh:", "one axis must be -1"),
        (RANGE + "mesh: {x: 5, y: -1}", [], "job.yaml:5: mesh:", "no number of hosts from 2 to 4"),
        (TPU, ["slice=null"], "job.yaml:2: platform:", "as in slice: v4:2x2x2 (with override"),
        (TPU + "resources: {TPU: 2}", [], "job.yaml:4: resources:", "slice says how many TPUs"),
        (TPU + "resources: {GPU: 2}", ["platform=gpu"], "job.yaml:4:", "devices_per_host says"),
    ],
)
def test_a_mistake_gets_one_line_with_its_cure(load, text, overrides, start, message):
    with pytest.raises(ConfigError) as caught:
        load(text, *overrides)
    [line] = str(caught.value).splitlines()
    assert line.startswith(start)
    assert message in line


def test_a_gpu_host_reserves_its_devices(load):
    text = RANGE + "backend: jax\nplatform: gpu\ndevices_per_host: 2"
    assert load(text).host_resources == {"CPU": 0.01, "GPU": 2}
    assert load(text, "resources.CPU=4").host_resources == {"CPU": 4, "GPU": 2}
    assert load(text, "platform=cpu").host_resources == {"CPU": 0.01}
