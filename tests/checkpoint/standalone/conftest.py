import pytest


@pytest.fixture
def folder(tmp_path):
    """Not yet there, and named with letters that globs, shells and format strings misread."""
    return tmp_path / "run [1]*? è日'\"\\ %s {0}"
