import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def programs():
    """The command that runs programs.py."""
    if not (find_spec("orbax") and find_spec("tensorstore")):
        pytest.skip("Orbax is not installed")
    return [sys.executable, Path(__file__).with_name("programs.py")]


@pytest.fixture(scope="session")
def written(programs, tmp_path_factory):
    """A folder of what Orbax wrote. podslice/NAME is podslice's checkpoint of the same state."""
    folder = tmp_path_factory.mktemp("orbax")
    subprocess.run([*programs, "write", folder], check=True, timeout=300)
    return folder


@pytest.fixture
def copy_of(written, tmp_path):
    """In a folder whose name URLs, globs and format strings misread."""
    return lambda name: Path(
        shutil.copytree(written / name, tmp_path / "%41 #?[1]*è日: {0}" / name)
    )
