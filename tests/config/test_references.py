import importlib.util
import json
import pickle
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.config import by_path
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


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_process_finds_the_program_whatever_its_name(run_python, tmp_path, method):
    stems = ["lr0.1", "my run", "größe.\u4e8c", "queue", "numpy", "__main__"]
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/sibling.py").write_text("MARK = '!'")
    for stem in stems:
        program = f"import sibling\ndef name():\n    return {stem!r} + sibling.MARK"
        (tmp_path / f"my code/{stem}.py").write_text(program)
    script = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        if __name__ == "__main__":
            import numpy
            from cluster.config.references import load_reference

            functions = [load_reference(stem + ".py:name", "my code") for stem in {stems!r}]
            with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                print(ascii([pool.submit(function).result() for function in functions]))
    """
    assert run_python(script).stdout == ascii([f"{stem}!" for stem in stems]) + "\n"


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.text("_2f. é\n", max_size=8))
def test_a_modules_name_leads_back_to_its_file(tmp_path_factory, stem):
    file = tmp_path_factory.getbasetemp() / f"a{stem}.py"
    file.touch()
    assert importlib.util.find_spec(by_path.module_name(file)).origin == str(file)
