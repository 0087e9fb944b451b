"""What the driver shows of lines that have not ended."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cluster.job import console
from cluster.job.console import Console, HostOutput


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setattr(console, "_UNENDED_SECONDS", 0)

    def run(*writes):
        screen, streams = Console(shows_hosts=True), [HostOutput(0, False), HostOutput(1, False)]
        for host, data in writes:
            screen.write(streams[host], data)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("writes", "shown"),
    [
        pytest.param([(0, b"\r1%"), (0, b"\r2%")], "\r[host 0] 1%\r[host 0] 2%", id="a-bar"),
        pytest.param([(0, b"1%\r"), (0, b"2%\r")], "[host 0] 1%\r\r[host 0] 2%\r", id="cr-last"),
        pytest.param([(0, b"\r9%"), (0, b"\n")], "\r[host 0] 9%\n", id="a-bar-that-ends"),
        pytest.param([(0, b"."), (0, b"."), (0, b"\n")], "[host 0] ..\n", id="dots"),
        pytest.param([(0, b"\r1%"), (1, b"\r2%")], "\r[host 0] 1%\r[host 1] 2%", id="two-bars"),
        pytest.param([(0, b"\r1%"), (1, b"hi\n")], "\r[host 0] 1%\n[host 1] hi\n", id="cut-in"),
        pytest.param([(0, b"a\r\n\n")], "[host 0] a\r\n[host 0] \n", id="crlf-and-empty"),
    ],
)
def test_what_is_shown(show, writes, shown):
    assert show(*writes) == shown


@settings(
    max_examples=100, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), max_size=12))
def test_every_line_appears_whole_however_it_arrives(show, turns):
    left, writes = ["é one;\ntwo;\n".encode()] * 2, []
    for host, size in [*turns, (0, 99), (1, 99)]:
        writes.append((host, left[host][:size]))
        left[host] = left[host][size:]
    lines = [line.rpartition("\r")[2] for line in show(*writes).split("\n")]
    for host in ("[host 0]", "[host 1]"):
        whole = [line for line in lines if line.startswith(host) and line.endswith(";")]
        assert list(dict.fromkeys(whole)) == [f"{host} é one;", f"{host} two;"]
