import re
import signal
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_version_and_help_import_nothing_heavy(podslice):
    assert podslice("--version").stdout == f"podslice {version('podslice')}\n"
    result = podslice("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(f"  {command} " in result.stdout for command in ("new", "run", "submit", "topology"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"ray", "pydantic", "numpy", "rich"}


@pytest.mark.parametrize("command", ["run", "submit"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("'[/red]': 1", "[/red]", id="markup-stays-text"),
        pytest.param("hosts: 2", "program: train.py:main", id="no-program"),
    ],
)
def test_a_bad_launch_file_is_refused_before_ray_is_imported(
    podslice, tmp_path, command, text, words
):
    (tmp_path / "job.yaml").write_text(text)
    (tmp_path / "ray.py").write_text("raise SystemExit(99)")
    result = podslice(command, "job.yaml")
    assert result.returncode == 2
    assert result.stderr.startswith("error: job.yaml")
    assert words in result.stderr


@pytest.mark.parametrize("where", [".", "project"])
@pytest.mark.parametrize("module", ["cluster.py", "actors/__init__.py"])
def test_a_module_that_hides_ours_is_named(podslice, tmp_path, where, module):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/job.yaml").write_text("program: os:getpid")
    file = tmp_path / where / module
    file.parent.mkdir(exist_ok=True)
    file.write_text("raise SystemExit(0)")
    result = podslice("run", "project/job.yaml")
    assert result.returncode == 2
    assert f"{tmp_path / where / Path(module).parts[0]} hides" in result.stderr


def test_new_never_overwrites(podslice, tmp_path):
    (tmp_path / "train.py").write_text("mine")
    for folder in (".", "train.py", "train.py/below"):
        assert podslice("new", folder).returncode == 2
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("train.py", "mine")]


def test_the_starter_runs_and_then_resumes(podslice, tmp_path):
    folder = "my [b]é: #1"
    assert f"podslice run '{folder}/job.yaml'" in podslice("new", folder).stdout
    first = podslice("run", f"{folder}/job.yaml")
    assert first.returncode == 0, first.stderr
    assert "step 3: distance 1.4790" in first.stdout
    second = podslice("run", f"{folder}/job.yaml", "hosts=1", "args.steps=1")
    assert second.returncode == 0, second.stderr
    assert "Resuming after step 3" in second.stdout
    assert "step 4: distance 0.7395" in second.stdout


def test_a_failed_program_shows_only_the_users_traceback(podslice, tmp_path):
    (tmp_path / "train.py").write_text("def main(worker):\n    raise KeyError('[/b]')\n")
    (tmp_path / "job.yaml").write_text("program: train.py:main")
    result = podslice("run", "job.yaml")
    assert result.returncode == 1
    assert "error: KeyError: " in result.stderr
    assert "host 0" in result.stderr
    frames = [line for line in result.stderr.splitlines() if 'File "' in line]
    assert [frame.strip() for frame in frames] == [f'File "{tmp_path}/train.py", line 2, in main']


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_ends_a_run_with_no_traceback_and_leaves_no_process(tmp_path, user_env, number):
    program = "import time\ndef main(worker):\n    print('training')\n    time.sleep(300)\n"
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "job.yaml").write_text("program: train.py:main")
    with subprocess.Popen(
        ["podslice", "run", "job.yaml"],
        env=user_env,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as run:
        try:
            assert any("training" in line for line in run.stdout)
            processes = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(number)
            rest = run.communicate(timeout=60)[0]
        finally:
            run.kill()
    stopped = "warning: stopped before its end (SIGTERM). The same command resumes it\n"
    assert run.returncode == 128 + number
    summary = r"\w+ stopped after [\d.]+ m?s\n  see more: podslice show runs/\w+\n"
    assert re.fullmatch((re.escape(stopped) if number == signal.SIGTERM else "") + summary, rest)
    left = psutil.wait_procs(processes, timeout=0)[1]
    assert [each for each in left if each.as_dict(["status"])["status"] != "zombie"] == []


def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        entry_points = wheel.read(next(n for n in wheel.namelist() if "entry_points" in n)).decode()
    files = [*ROOT.glob("cluster/**/*"), *ROOT.glob("actors/**/*"), ROOT / "podslice.py"]
    sources = [file for file in files if file.is_file() and "__pycache__" not in file.parts]
    assert names == {file.relative_to(ROOT).as_posix() for file in sources}
    assert "podslice = podslice:main" in entry_points
    assert "cluster.job.pytest_plugin" in entry_points
