import json
import pickle
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cluster.config import ConfigError, explaining, load_config
from cluster.core.device_name import DeviceName
from cluster.core.topology import parse_slice

quick = settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

FULL = """\
name: tiny-lm  # née small
slice: v4:2x2x2
mesh: {data: 2, model: -1}
program: train.py:main
args:
  rate: 1e-3
  note: |
    two
    lines
checkpoints: {directory: runs/lm, keep: 3, keep_every: 1e3}
resources: {CPU: 1, GPU: 0}
context: {cpus: 2, asynchronous: yes, fallback: null}
custom_devices: {LOG: train.py:Logger}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()

    def run(text, *overrides):
        Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config("job.yaml", overrides)

    return run


def test_a_full_file(load, tmp_path):
    config = load(FULL)
    assert (config.job_name, config.folder) == ("tiny_lm", tmp_path.resolve())
    assert (config.topology, config.host_count) == (parse_slice("v4:2x2x2"), 2)
    assert list(config.mesh_axes.items()) == [("data", 2), ("model", 4)]
    assert config.args == {"rate": 0.001, "note": "two\nlines\n"}
    assert (config.checkpoints.directory, config.checkpoints.keep_every) == ("runs/lm", 1000)
    assert (config.host_resources, config.context.asynchronous) == ({"CPU": 1}, True)
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\nargs:\nmesh:\ncontext:\nenv:\n---\n"])
def test_defaults(load, text):
    config = load(text)
    assert (config.host_count, config.local_device_count, config.mesh_axes) == (1, 1, {"x": 1})
    assert (config.backend, config.args, config.context.placement) == ("numpy", {}, "silent")


@pytest.mark.parametrize(("hosts", "cpu"), [(1, 0.01), (100, 0.01), (101, 0.0099), (9999, 0.0001)])
def test_default_resources_fit_one_cpu(hosts, cpu):
    assert load_config({"hosts": hosts}).host_resources == {"CPU": cpu}


@pytest.mark.parametrize(
    ("file", "name", "job_name"),
    [("2 é.yml", "2 é", "job_2__"), ("job.yaml", "lm-1", "lm_1"), ("config.yaml", "lm-1", "lm_1")],
)
def test_default_name(tmp_path, file, name, job_name):
    path = tmp_path / "lm-1" / file
    path.parent.mkdir()
    path.touch()
    config = load_config(path)
    assert (config.name, DeviceName.parse(f"/job:{config.job_name}").job) == (name, job_name)
    assert load_config(config, ["hosts=2"]).folder == path.parent.resolve()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(load, encoding, newline):
    assert load(FULL.replace("\n", newline).encode(encoding)) == load(FULL)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e-3", 0.001),
        ("-.5", -0.5),
        ("010", 10),
        ("0x10", 16),
        ("10_000", 10000),
        ("2024_01_05", "2024_01_05"),
        ("2024-01-05", "2024-01-05"),
        ("12:30", "12:30"),
        ("no", "no"),
        ("true", True),
        ("null", None),
        ("-.inf", float("-inf")),
        ("'3'", "3"),
        ("[1, {10: on}]", [1, {10: "on"}]),
    ],
)
def test_values_mean_what_was_typed(load, typed, value):
    for config in (load(f"args:\n  a: {typed}"), load("", f"args.a={typed}")):
        assert repr(config.args["a"]) == repr(value)


@pytest.mark.parametrize("typed", ["010", "1.10", "true", "null", "1e3"])
def test_names_and_variables_stay_text(load, typed):
    from_file = f"name: {typed}\nenv: {{A: {typed}}}\nruntime_env: {{env_vars: {{B: {typed}}}}}"
    overrides = (f"{key}={typed}" for key in ("name", "env.A", "runtime_env.env_vars.B"))
    for config in (load(from_file), load("", *overrides)):
        assert {config.name, config.env["A"], config.runtime_env["env_vars"]["B"]} == {typed}


def test_anchors_and_merges(load):
    text = "args:\n  a: &a {x: 1, y: 2}\n  b: {y: 3, <<: *a}\n  c: *a\nenv: *a"
    config = load(text, "args.c.x=9")
    assert config.args == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 9, "y": 2}}
    assert config.env == {"x": "1", "y": "2"}


def test_merged_axes_keep_their_place(load):
    config = load("args: {first: &first {data: 1}}\nmesh: {<<: *first, model: 1}")
    assert list(config.mesh) == ["data", "model"]


def test_overrides_reach_nested_keys_and_leave_the_source_alone():
    source = {
        "args": {"sizes": [1, 2]},
        "slice": "v4:2x2x2",
        "checkpoints": {"directory": Path("a")},
    }
    overrides = ["args.sizes.1=5", "args.m.say=a: b #c=d", "slice=null", "hosts=3", 'env.J={"a":1}']
    config = load_config(source, overrides)
    assert config.args == {"sizes": [1, 5], "m": {"say": "a: b #c=d"}}
    assert (config.host_count, config.env) == (3, {"J": '{"a":1}'})
    assert source["args"] == {"sizes": [1, 2]}
    kept = load_config(config, ["checkpoints.keep=2"]).checkpoints
    assert (kept.directory, kept.keep, config.checkpoints.keep) == ("a", 2, None)


BOMB = "args:\n  a0: &a0 {x: 1}\n" + "".join(
    f"  a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("name: a\nhots: 2", 2, "did you mean 'hosts'"),
        ("context:\n  cpu: 2", 2, "did you mean 'cpus'"),
        ("context:\n  cpus: 4097", 2, "at most 4,096"),
        ("keep: 2", 1, "belongs under checkpoints"),
        ("steps: 2", 1, "args.steps"),
        ("args.steps: 2", 1, "write args: {steps"),
        ("hosts: 1\n\nhosts: 2", 3, "repeated, first on line 1"),
        ("hosts: true", 1, "expected a whole number, not true"),
        ("hosts: 1.5", 1, "expected a whole number"),
        ("hosts: '2'", 1, "remove the quotes"),
        ("hosts: 0", 1, "1 or more"),
        ("hosts: 9999\ndevices_per_host: 9999", 2, "limit"),
        ("init_timeout: 5m", 1, "no unit"),
        ("heartbeat_timeout: 0", 1, "more than 0"),
        ("heartbeat: 30", 1, "did you mean 'heartbeat_timeout'"),
        ("init_timeout: .nan", 1, "number of seconds"),
        ("backend: JAX", 1, "did you mean 'jax'"),
        ("platform: tpu", 1, "add backend: jax"),
        ("slice: v4:2x2x2\nhosts: 3", 2, "makes this 2, not 3"),
        ("slice: v4-16", 1, "pod type"),
        ("hosts: 8\nmesh: {a: 2, b: 3}", 2, "write b: -1"),
        ("hosts: 8\nmesh: {a: 3, b: -1}", 2, "must divide 8"),
        ("mesh: {a: -1, b: -1}", 1, "only one axis"),
        ("mesh:\n  any: 1", 2, "another name"),
        ("name: ../up", 1, "cannot name a folder"),
        ("program: trian.py:main", 1, "did you mean 'train.py'"),
        ("program: train.py", 1, "train.py:main"),
        ("custom_devices:\n  LOG: log.py:Log", 2, "there is no file"),
        ("custom_devices: {CPU: train.py:X}", 1, "built-in"),
        ("custom_devices: {log: train.py:X, LOG: train.py:X}", 1, "both the type LOG"),
        ("checkpoints: runs", 1, "{directory: "),
        ("checkpoints: {keep: 1}", 1, "checkpoints.directory: this key is required"),
        ("resources: {CPU: 0}", 1, "cannot reserve nothing"),
        ("resources: {CPU: 1.5}", 1, "write 2"),
        ("resources: {cpus: 1}", 1, "did you mean 'CPU'"),
        ("env:\n  A: [1]", 2, "expected text"),
        ("args: {steps:200}", 1, "space after the colon"),
        ("args: {rate: 0,5}", 1, "decimals with a point"),
        ("name: a\nhosts:2\nrestarts: 0", 2, "write hosts: 2"),
        ("args:\n\ta: 1", 2, "tab"),
        ("args:\n\xa0\xa0a: 1", 2, "no-break space"),
        ("name: a\nhosts:\xa02", 2, "no-break space"),
        ("args:\n  a: \u201cb\u201d", 2, "quotation mark"),
        ("args:\n  a: 1e\u22123", 2, "minus sign"),
        ("args: {a: 1\nhosts: 2", 1, "closing bracket"),
        ("name: 'a\nhosts: 2", 1, "close the quote"),
        ("args: !!python/object:os.system x", 1, "not supported"),
        ("args: {b: *a}", 1, "no anchor"),
        ("args: &a {b: *a}", 1, "aliases expanded"),
        ("hosts: !!int 2", 1, "not supported"),
        ("name: é\nhosts: 1\x1a", 2, "control character"),
        ("hosts: 1".encode("utf-32"), 1, "save the file as UTF-8"),
        ("hosts: 1\n---\nhosts: 2", 3, "second document"),
        ("```yaml\nhosts: 1\n```", 1, "Markdown fence"),
        ("- hosts: 1", 1, "not a list"),
        (b"hosts: 1\nname: caf\xe9", 2, "UTF-8"),
        pytest.param("args: " + "[" * 200, 1, "64 deep", id="nesting"),
        pytest.param(BOMB, "", "aliases expanded", id="aliases"),
        pytest.param("#" * 300_000, "", "256 KiB", id="size"),
    ],
)
def test_a_mistake_gets_its_line_and_cure(load, text, line, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert str(caught.value).startswith(f"job.yaml:{line}")
    assert message in str(caught.value)


def test_all_problems_come_at_once_in_order(load):
    text = "mesh: {x: 2}\nprogram: gone.py:main\nnmae: a\nargs: {a: 1, a: 2}\nhosts: 2"
    with pytest.raises(ConfigError) as caught:
        load(text, "hosts=3", "steps", "hosts.x=1", "context.cpus=two")
    lines = str(pickle.loads(pickle.dumps(caught.value))).splitlines()
    assert [line.partition(": ")[0] for line in lines] == [
        *(f"job.yaml:{line}" for line in (1, 2, 3, 4)),
        *(f"override {text!r}" for text in ("steps", "hosts.x=1", "context.cpus=two")),
    ]
    assert lines[0].endswith("(with override 'hosts=3')")


@pytest.mark.parametrize(("path", "message"), [("jb.yaml", "'job.yaml'"), (".", "a folder")])
def test_a_wrong_path(load, path, message):
    load("")
    with pytest.raises(ConfigError, match=message):
        load_config(path)


@quick
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=5),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner),
        max_leaves=6,
    )
)
def test_json_means_the_same(load, value):
    assert load(json.dumps({"args": {"a": value}})).args == {"a": value}


@quick
@given(st.integers(0, len(FULL)), st.text(":-[]{},&*!|>'\"%#?\\\t\n 0", max_size=3))
def test_a_slip_is_refused_or_gives_a_usable_config(load, position, junk):
    try:
        config = load(FULL[:position] + junk + FULL[position + 1 :])
    except ConfigError:
        return
    assert load_config(config) == config


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("steps", ("steps",)),
        ("args.steps, program", ("steps", "program")),
        ("[args.opt.rate, opt.rate, removed]", ("opt.rate", "removed")),
        ("null", ()),
    ],
)
def test_may_change_is_a_tuple_of_names(load, typed, names):
    text = "checkpoints:\n  directory: a\n"
    from_file = load(f"{text}  may_change: {typed}")
    for config in (from_file, load(text, f"checkpoints.may_change={typed}")):
        assert load_config(config, ["checkpoints.keep=1"]).checkpoints.may_change == names


@pytest.mark.parametrize("typed", ["true", "{steps: 1}", "[1]", "args", "'*'", "a..b", "steps=5"])
def test_a_wrong_may_change_gets_an_example(load, typed):
    with pytest.raises(ConfigError, match=r"job.yaml:3: checkpoints.may_change: .*as in \[?steps"):
        load(f"checkpoints:\n  directory: a\n  may_change: {typed}")


def test_cures_are_sought_only_for_the_problems_that_are_shown(load, monkeypatch):
    searches, closest = [], explaining.closest
    monkeypatch.setattr(explaining, "closest", lambda *a: searches.append(a) or closest(*a))
    with pytest.raises(ConfigError) as caught:
        load("hots: 1\n" + "".join(f"key{n}: 1\n" for n in range(1999)))
    lines = str(caught.value).splitlines()
    assert (len(lines), len(searches), lines[-1]) == (21, 20, "... and 1980 more problems")
    assert lines[0].endswith("did you mean 'hosts'?")
