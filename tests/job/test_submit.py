"""Ray jobs, against one real head with a token. Its Python has everything but podslice."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import cluster
from cluster.config import load_config
from cluster.core.errors import InvalidArgumentError, ResourceExhaustedError
from cluster.job import submit_files
from cluster.job.local_ray import LocalRay
from cluster.job.submit import submit_job

pytestmark = pytest.mark.slow

PROGRAM = """
import sys, time
import numpy as np
import cluster

def main(worker, say="", fail=False, needs=None, sleep=0):
    worker.variable("w", np.zeros(4, np.float32), ("x",))
    done, _ = worker.checkpoints.restore()
    worker.checkpoints.save(done + 1)
    print(f"resumed after {done}; podslice is {cluster.__file__}; saying {say}")
    if needs:
        print("imported", __import__(needs).__name__)
    time.sleep(sleep)
    for _ in range(300):
        print("the same line")
    print(f"last words of host {worker.index}", file=sys.stderr)
    if fail:
        raise ValueError("the loss is NaN")
"""
WRITES_FILES = """\
    for path in ("left.txt", worker.output_dir / "kept.txt"):
        open(path, "w").close()"""
LAUNCH_FILE = """\
hosts: 2
program: train.py:main
checkpoints: {directory: checkpoint, may_change: [args.say, args.fail]}
"""


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    home = tmp_path_factory.mktemp("head")
    venv.create(home / "venv", symlinks=True)
    packages = next(home.glob("venv/lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "podslice" not in entry.name and entry.name not in ("cluster", "actors"):
            (packages / entry.name).symlink_to(entry)
    env = {
        "HOME": str(home),
        "PATH": os.pathsep.join([f"{home}/venv/bin", os.environ["PATH"]]),
        "PYTHONPATH": "",
        "CLUSTER_SCRATCH": str(home / "scratch"),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(home),
    }
    with LocalRay(job_server=True, python=f"{home}/venv/bin/python", env=env, num_cpus=1) as ray:
        yield SimpleNamespace(
            url=ray.job_server,
            token={"RAY_AUTH_TOKEN": ray.token},
            folder=ray.folder,
            home=home,
            packages=packages,
        )


@pytest.fixture
def project(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "job.yaml").write_text(LAUNCH_FILE)
    return tmp_path


@pytest.fixture
def submit(podslice, head, project):
    def run(*args, env=None):
        return podslice(
            "submit", "job.yaml", "--address", head.url, *args, env=head.token | (env or {})
        )

    return run


@pytest.fixture
def ray_job(head, user_env, tmp_path):
    def run(verb, *args):
        command = ["ray", "job", verb, "--address", head.url, *args]
        env = user_env | head.token
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


def assert_no_line_lost(log):
    assert log.count("the same line") == 600
    assert [log.count(f"last words of host {host}") for host in (0, 1)] == [1, 1]


def test_submit_brings_podslice_and_resumes_after_an_edit(submit, head, project, dead_address):
    (project / ".gitignore").write_text("*.yaml\n")  # the launch file is shipped all the same
    text = "[red]$(echo é) 'a' \"b\"; *"
    first = submit(f"args.say=it is {text}", env={"RAY_ADDRESS": f"http://{dead_address}"})
    assert first.returncode == 0, first.stdout + first.stderr
    assert first.stderr == ""
    assert f"resumed after 0; podslice is {head.folder}" in first.stdout
    assert f"saying it is {text}" in first.stdout
    assert "Installing" not in first.stdout
    assert_no_line_lost(first.stdout)
    assert (head.home / "podslice_results" / project.name / "checkpoint/ckpt-1.index").is_file()

    assert "working folder, and" not in first.stdout

    (project / "train.py").write_text(PROGRAM.replace("    time.sleep(sleep)", WRITES_FILES))
    second = submit("args.fail=true")
    assert second.returncode == 1
    assert "resumed after 1" in second.stdout
    assert "the loss is NaN" in second.stdout
    assert f"job {second.stdout.splitlines()[0]} failed with exit status 1" in second.stderr
    assert (
        "wrote there: 'left.txt'. To keep files, write them under worker.output_dir"
        in second.stdout
    )
    record = head.home / "podslice_results" / project.name / "checkpoint/record"
    assert (record / "files/kept.txt").is_file()


def test_ray_job_submit_runs_podslice_run(head, project, ray_job):
    installed = head.packages / "installed.pth"
    installed.write_text(str(Path(cluster.__file__).parents[1]))
    command = str(Path(sys.executable).with_name("podslice"))
    try:
        run = ["submit", "--working-dir", ".", "--", command, "run", "job.yaml"]
        unnamed, result = ray_job(*run), ray_job(*run, "name=job")
    finally:
        installed.unlink()
    assert result.returncode == 0, result.stdout + result.stderr
    assert_no_line_lost(result.stdout)
    assert unnamed.returncode == 1
    assert "this Ray job has no `name`" in unnamed.stdout
    assert (head.home / "podslice_results/job/checkpoint/ckpt-1.index").is_file()


def test_the_clusters_variables_count(submit, head):
    result = submit("hosts=1", "name=lm", "checkpoints.directory=${CLUSTER_SCRATCH}/${name}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (head.home / "scratch/lm/ckpt-1.index").is_file()


def test_a_files_stem_does_not_name_a_submitted_job(project, dead_address):
    file = (project / "job.yaml").rename(project / "train.yaml")
    with pytest.raises(InvalidArgumentError, match="`name: train`"):
        submit_job(load_config(file), file, [], dead_address)


def test_the_jobs_own_exit_status_is_passed_on(submit, project):
    (project / "sitecustomize.py").write_text(
        "import os, sys\nif '_podslice_entry' in sys.orig_argv:\n    os._exit(7)\n"
    )
    result = submit()
    assert result.returncode == 7, result.stdout + result.stderr


def test_a_missing_dependency_is_installed(submit, head, tmp_path_factory):
    info = "tiny_dep-1.0.dist-info"
    with zipfile.ZipFile(head.home / "tiny_dep-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny_dep.py", "")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny_dep\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    # A podslice that requires it.
    record = tmp_path_factory.mktemp("metadata") / "podslice-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        "Name: podslice\nRequires-Dist: numpy\nRequires-Dist: tiny_dep\n"
        "Requires-Dist: absent; extra == 'test'\n"
    )
    result = submit("hosts=1", "args.needs=tiny_dep", env={"PYTHONPATH": str(record.parent)})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Installing what this cluster lacks: tiny_dep\n" in result.stdout
    assert "imported tiny_dep" in result.stdout


def follow(head, user_env, folder):
    return subprocess.Popen(
        ["podslice", "submit", "job.yaml", "hosts=1", "args.sleep=100", "--address", head.url],
        env=user_env | head.token,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_stopped_job_is_a_failure(head, user_env, project, ray_job):
    with follow(head, user_env, project) as follower:
        id = follower.stdout.readline().strip()
        assert any("resumed after" in line for line in follower.stdout)  # while it still runs
        ray_job("stop", "--no-wait", id)
        assert f"job {id} was stopped" in follower.communicate(timeout=60)[1]
    assert follower.returncode == 1


def test_ctrl_c_leaves_the_job_running_and_says_how_to_stop_it(head, user_env, project, ray_job):
    with follow(head, user_env, project) as follower:
        id = follower.stdout.readline().strip()
        follower.send_signal(signal.SIGINT)
        errors = follower.communicate(timeout=60)[1]
    assert follower.returncode == 130
    assert f"ray job stop --address {head.url} {id}" in errors
    assert "Traceback" not in errors
    assert "was stopped" in ray_job("stop", id).stdout


@pytest.mark.parametrize("env", [{}, {"RAY_AUTH_TOKEN": "wrong"}], ids=["missing", "wrong"])
def test_a_bad_token(podslice, head, project, env):
    result = podslice("submit", "job.yaml", "--address", head.url, env=env)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "RAY_AUTH_TOKEN" in result.stderr


def test_an_unreachable_server(podslice, project, dead_address):
    result = podslice("submit", "job.yaml", "--address", dead_address)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: no Ray job server answers at http://{dead_address}.")


@pytest.mark.parametrize(
    ("program", "cure"),
    [
        pytest.param("ignored.py:main", ".gitignore", id="ignored-file"),
        pytest.param("ignored:main", ".gitignore", id="ignored-module"),
        pytest.param("../train.py:main", "Move the launch file", id="outside-the-folder"),
    ],
)
def test_a_program_that_would_stay_behind_is_refused(project, dead_address, program, cure):
    file = project / "inner" / "job.yaml"
    file.parent.mkdir()
    file.write_text(f"program: {program}")
    file.with_name("ignored.py").write_text("")
    file.with_name(".gitignore").write_text("ignored.py")
    with pytest.raises(InvalidArgumentError, match=cure):
        submit_job(load_config(file), file, [], dead_address)


def test_a_folder_too_large_to_ship_names_its_largest_file(project):
    (project / "weights.bin").write_bytes(bytes(2**20 + 1))
    with pytest.raises(ResourceExhaustedError, match=r"weights\.bin"):
        submit_files.list_files(project, [], 2**20)


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?", "run 1"])
def test_a_folders_name_is_no_pattern(tmp_path, name):
    for folder in (name, "run1"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file").write_text("")
    pattern = submit_files.exact_pattern(Path(name))
    assert list(submit_files.list_files(tmp_path, [pattern], 1)) == [Path("run1/file")]
