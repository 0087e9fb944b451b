import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def seen(request, tmp_path_factory):
    """What the module's `DRIVER`, a script beside it that starts a Ray of its own, prints last."""
    home = tmp_path_factory.mktemp("home")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name(request.module.DRIVER), home],
        env=env | {"HOME": str(home), "TPU_SKIP_MDS_QUERY": "1"},
        cwd=home,
        capture_output=True,
        text=True,
        timeout=380,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])
