"""`${...}` in the checkpoint directory and in the workers' variables."""

import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.config import ConfigError, JobConfig, load_config
from cluster.config.loading import Draft

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
ARGS = {"rate": 3e-4, "opt": {"betas": [0.9, 0.99]}, "warm": True, "model": "meta/llama", "no": ""}


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("TRICKY", "a${SCRATCH}$SCRATCH")
    monkeypatch.setenv("BLANK", "")
    monkeypatch.delenv("ABSENT", raising=False)


def load(template, args=ARGS):
    return load_config({"name": "lm", "args": args, "checkpoints": {"directory": template}})


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param("${SCRATCH}/${name}-${args.rate}", "/scratch/lm-0.0003", id="each-kind"),
        pytest.param("b${args.opt.betas.1}-${args.warm}", "b0.99-true", id="nested"),
        pytest.param("runs/${args.model}${args.no}", "runs/meta/llama", id="text"),
        pytest.param("$${SCRATCH}/$SCRATCH", "${SCRATCH}/$SCRATCH", id="plain"),
        pytest.param("${TRICKY}", "a${SCRATCH}$SCRATCH", id="values-are-not-templates"),
    ],
)
def test_the_directory_is_expanded_once(template, expected):
    config = load(template)
    again = load_config(load_config(pickle.loads(pickle.dumps(config)), ["hosts=2"]))
    assert config.checkpoints.directory == again.checkpoints.directory == expected
    assert load_config(config) == config


@pytest.mark.parametrize("path", ["/data/run", "s3://bucket/run", "~/run"])
def test_an_argument_at_the_start_is_a_path(path):
    assert load("${args.out}/ckpt", {"out": path}).checkpoints.directory == f"{path}/ckpt"


def test_a_loaded_config_follows_later_changes(monkeypatch):
    config = load("${SCRATCH}/${name}-${args.rate}")
    monkeypatch.delenv("SCRATCH")
    changed = load_config(config, ["args.rate=5", "name=b", "checkpoints.keep=1"])
    assert changed.checkpoints.directory == "/scratch/b-5"
    copied = load_config(config.model_copy(update={"args": {"rate": 2}}))
    assert copied.checkpoints.directory == "/scratch/lm-2"
    replaced = config.model_copy(update={"checkpoints": {"directory": "${name}"}})
    assert load_config(replaced).checkpoints.directory == "lm"
    built = JobConfig(checkpoints={"directory": "${name}"})
    assert load_config(built).checkpoints.directory == "job"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("${ABSENT}/a", "ABSENT is not set"),
        ("${BLANK}/a", "is empty"),
        ("${args.no}/a", "is empty"),
        ("${rate}", r"\$\{args.rate\} for the argument"),
        ("${args.rat}", "did you mean 'args.rate'"),
        ("${args.opt}", r"as in \$\{args.opt.betas\}"),
        ("${SCRATCH:-/tmp}", r"write \$\$\{"),
        ("${SCRATCH/a", "no closing"),
    ],
)
def test_a_bad_reference_gets_its_cure(template, message):
    with pytest.raises(ConfigError, match=f"checkpoints.directory: .*{message}"):
        load(template)


def test_a_reference_between_braces_needs_quotes(tmp_path):
    (tmp_path / "job.yaml").write_text("checkpoints: {directory: ${SCRATCH}/a}")
    with pytest.raises(ConfigError, match="needs quotes"):
        load_config(tmp_path / "job.yaml")


TEXTS = st.lists(st.sampled_from([*"a1./%'~", "2F", "%2E", "true", "null"]), max_size=4)
VALUES = TEXTS.map("".join) | st.sampled_from([None, True, 1, 11, 1.0, 1.1, 0.0, -0.0])


@quick
@given(st.lists(VALUES, min_size=2, max_size=25, unique_by=repr))
def test_different_values_give_different_directories(values):
    found = [load("/runs/${args.a}", {"a": value}).checkpoints.directory for value in values]
    places = set(map(os.path.normpath, found))
    assert len(places) == len(values)
    assert all(f"{place}/".startswith("/runs/") for place in places)


@quick
@given(st.text("${}a.", max_size=12))
def test_any_text_can_be_escaped_and_none_crashes(text):
    escaped = "a" + text.replace("${", "$${")
    assert load(escaped).checkpoints.directory == "a" + text
    try:
        config = load("a" + text, {"a": 1})
    except ConfigError:
        return
    assert load_config(config) == config


@pytest.mark.parametrize("key", ["env.A", "runtime_env.env_vars.A"])
def test_an_unset_variable_is_an_error_in_env(key):
    with pytest.raises(ConfigError, match=rf"{key}: .*ABSENT is not set.*\$ABSENT for each node"):
        load_config({}, [f"{key}=${{ABSENT}}/cache"])


def test_env_takes_the_drivers_values_but_extends_each_nodes_lists():
    written = {
        "SCRATCH": "${SCRATCH}",
        "ABSENT": "${ABSENT}:/x",
        "ROOT": "${SCRATCH}/${name}",
        "CACHE": "${ROOT}/cache${BLANK}",
    }
    assert load_config({"env": written}).env == {
        "SCRATCH": "/scratch",
        "ABSENT": "${ABSENT}:/x",
        "ROOT": "/scratch/job",
        "CACHE": "/scratch/job/cache",
    }


def test_variables_cannot_double_without_end():
    doubling = {f"V{n + 1}": f"${{V{n}}}${{V{n}}}" for n in range(40)}
    with pytest.raises(ConfigError, match="expands to over"):
        load_config({"env": {"V0": "x", **doubling}})


def test_a_job_for_another_machine_keeps_its_unset_variables():
    draft = Draft({"checkpoints": {"directory": "${ABSENT}/${name}"}})
    assert draft.check(require_variables=False).checkpoints.directory == "${ABSENT}/job"


def test_ray_does_not_expand_a_second_time(podslice_job):
    env = {"A": "$${HOME}", "B": "${TRICKY}", "C": "${SCRATCH}", "PATH": "${PATH}:/x", "D": "$HOME"}
    job = podslice_job(env=env)
    [seen] = job.run(lambda worker: dict(os.environ))
    assert [seen[name] for name in "ABC"] == ["${HOME}", "a${SCRATCH}$SCRATCH", "/scratch"]
    assert (seen["PATH"].endswith(":/x"), "$" in seen["PATH"]) == (True, False)
    assert seen["D"] == seen["HOME"]
    assert load_config(job.config).env["A"] == "${HOME}"
