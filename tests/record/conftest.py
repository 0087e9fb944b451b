import json

import pytest
from typer.testing import CliRunner

from cluster import start
from cluster.cli.app import app


@pytest.fixture
def cli():
    def run(*args, status=0):
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def shown(cli):
    def refuse(constant):
        pytest.fail(f"{constant} is not JSON")

    return lambda *runs: json.loads(cli("show", *runs, "--json").stdout, parse_constant=refuse)


@pytest.fixture
def run_job(tmp_path):
    """Runs one job of threads to its end. By default its record is `tmp_path / "run"`."""

    def run(program, /, *arguments, **keys):
        place = {} if "checkpoints" in keys else {"output": str(tmp_path / "run")}
        with start({"hosts": 2, **place, **keys}, in_process=True) as job:
            return job.run(program, *arguments)

    return run
