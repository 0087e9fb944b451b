import json
import pickle
import sys

import pytest

from cluster.config.references import load_reference
from cluster.core.errors import InvalidArgumentError, NotFoundError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def test_a_file_imports_its_siblings_runs_once_and_pickles(folder):
    (folder / "my code").mkdir()
    (folder / "my code/widths.py").write_text("WIDTH = 3")
    (folder / "my code/net.py").write_text("import widths\nclass Net:\n width = widths.WIDTH")
    net = load_reference("my code/net.py:Net", folder)
    assert (net.__module__, load_reference("my code/net.py:Net.width", folder)) == ("net", 3)
    assert load_reference("my code/net.py:Net", folder) is net
    assert type(pickle.loads(pickle.dumps(net()))) is net


def test_a_taken_name_is_not_replaced(folder):
    for path in ("a/net.py", "b/net.py", "b/json.py", "b/net.v2.py"):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(f"class Net:\n path = {path!r}")
        net = load_reference(f"{path}:Net", folder)
        assert pickle.loads(pickle.dumps(net())).path == path
    assert sys.modules["json"] is json


def test_modules(folder):
    (folder / "local_net.py").write_text("size = 5")
    assert load_reference("json.decoder:JSONDecoder", folder) is json.JSONDecoder
    assert load_reference("local_net:size", folder) == 5


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("net.py", InvalidArgumentError, "like net.py:main"),
        ("nett.py:main", NotFoundError, "did you mean 'net.py'"),
        ("net.py:mian", NotFoundError, "did you mean 'main'"),
        ("absent_package.net:main", NotFoundError, "no module 'absent_package'"),
        ("broken.py:main", ModuleNotFoundError, "absent_dependency"),
        ("broken:main", ModuleNotFoundError, "absent_dependency"),
    ],
)
def test_errors(folder, text, error, message):
    (folder / "net.py").write_text("main = 1")
    (folder / "broken.py").write_text("main = 1\nimport absent_dependency")
    for _ in range(2):
        with pytest.raises(error, match=message):
            load_reference(text, folder)
