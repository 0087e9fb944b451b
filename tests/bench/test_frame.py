"""The benchmark's own arithmetic, on contenders that report fixed times."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest

CONTENDERS = """
from bench.suite import Contender

class Ours(Contender):
    times = iter([100.0, 1.0, 3.0, 2.0])
    def work(self): return next(self.times)

class Near(Ours):
    times = iter([0.1, 4.0, 4.0, 90.0])

class Far(Ours):
    times = iter([0.1, 1.0, 9.0, 9.0])

class Wrong(Contender):
    def work(self): raise ValueError("wrong values")
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "fixed.py").write_text(CONTENDERS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    names = ("chart", "process", "report", "rounds", "suite")
    return SimpleNamespace(**{name: importlib.import_module(f"bench.{name}") for name in names})


def measure(bench, folder, goals, **peers):
    row = bench.suite.Row("Work", "work", tuple(bench.suite.Goal(*goal) for goal in goals))
    suite = bench.suite.Suite({"podslice": "fixed:Ours", **peers}, (row,))
    return bench.rounds.measure(suite, None, folder, rounds=3)


def test_a_ratio_is_of_medians_against_the_best_peer_without_the_warm_up(bench, tmp_path):
    goals = [(("near", "far"), 2), (("near",), 2.1), (("near", "absent"), 1)]
    [result] = measure(bench, tmp_path, goals, near="fixed:Near", far="fixed:Far")
    verdicts = result.verdicts()
    assert [(v.peer, v.ratio, v.holds) for v in verdicts] == [("near", 2, True), ("near", 2, False)]
    line = "2.00 s (1.00-3.00) | near 4.00 s (4.00-90.00) | **2.00x** | 2x | yes | far 9.00 s |"
    assert f"| Work | 3 | {line}" in bench.report.markdown([result])
    assert "|###! 2.00x" in bench.chart.text(verdicts)


def test_a_contender_that_fails_its_check_gives_no_figure(bench, tmp_path):
    with pytest.raises(bench.process.ContenderError, match="wrong failed during Work"):
        measure(bench, tmp_path, [], wrong="fixed:Wrong")
