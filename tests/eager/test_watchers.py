import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cluster import Context, errors, ops, start
from cluster.config import ConfigError, load_config
from cluster.devices import NanCheck, Trace

NAME = "/job:localhost/replica:0/task:0/device:WATCH:0"


def watched(device, **options):
    ctx = Context(**options)
    ctx.register_custom_device(NAME, device)
    return ctx


def ops_in(path):
    return [event for event in json.loads(Path(path).read_text()) if event["ph"] == "X"]


@pytest.mark.parametrize(("all_ops", "names"), [(True, ["Mul", "Sub"]), (False, ["Sub"])])
def test_a_trace_has_each_op_once(tmp_path, all_ops, names):
    ctx = watched(Trace(tmp_path / "t.json", all_ops=all_ops))
    [x] = ctx.execute("Mul", [ctx.tensor([1.0, 2.0]), 3.0])
    [y], line = ctx.execute("Sub", [ctx.copy(x, NAME), 1.0]), sys._getframe().f_lineno
    assert (x.device, y.device, y.numpy().tolist()) == (ctx.host_cpu, NAME, [2, 5])
    events = ops_in(tmp_path / "t.json")
    assert [event["name"] for event in events] == names
    assert events[-1]["args"]["outputs"] == ["float32[2]"]
    assert events[-1]["args"]["line"] == f"{__file__}:{line}"
    assert events[-1]["dur"] > 0
    ctx.close()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param("", "os.kill(os.getpid(), 9)", id="killed"),
        pytest.param("resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))", "", id="full"),
    ],
)
def test_a_trace_is_valid_whatever_ends_it(tmp_path, before, after):
    code = f"""
import os, resource, sys
from cluster import Context
from cluster.devices import Trace
ctx = Context()
ctx.register_custom_device({NAME!r}, Trace(sys.argv[1]))
{before}
for _ in range(50):
    ctx.execute("Mul", [1, 2])
{after}
"""
    command = [sys.executable, "-B", "-c", code, tmp_path / "t.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    count = len(ops_in(tmp_path / "t.json"))
    if after:
        assert (done.returncode, count) == (-9, 50)
    else:
        assert (done.returncode, 0 < count < 50, "ends here" in done.stderr) == (0, True, True)


def test_a_trace_stops_at_its_limit(tmp_path, caplog):
    ctx = watched(Trace(tmp_path / "t.json", max_ops=2))
    assert [int(ctx.execute("Mul", [n, 2])[0]) for n in range(4)] == [0, 2, 4, 6]
    assert len(ops_in(tmp_path / "t.json")) == 2
    assert caplog.text.count("max_ops") == 1


def test_an_unwritable_trace_is_not_registered(tmp_path):
    ctx = Context()
    with pytest.raises(errors.InvalidArgumentError, match="cannot write the trace"):
        ctx.register_custom_device(NAME, Trace(tmp_path))
    assert ctx.find_custom_device(NAME) is None


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.complex64])
def test_the_first_nan_names_op_shapes_and_line(dtype, asynchronous):
    ctx = watched(NanCheck(), asynchronous=asynchronous)
    [x] = ctx.execute("Identity", [np.array([1, np.inf], dtype)])
    pattern = r"Sub gave a NaN at .*test_watchers.py:\d+.*\[2\] \(which already had an infinity"
    with pytest.raises(errors.InvalidArgumentError, match=pattern):
        ctx.execute("Sub", [x, x])


def test_infinities_on_request_and_only_on_the_device():
    ctx = watched(NanCheck(inf=True, all_ops=False))
    assert float(ctx.execute("Mul", [1e30, 1e30])[0]) == np.inf
    with pytest.raises(errors.InvalidArgumentError, match="Mul gave an infinity"):
        ctx.execute("Mul", [1e30, 1e30], device=NAME)


def test_an_asynchronous_error_is_left_for_the_program():
    ctx = watched(NanCheck(), asynchronous=True)
    ctx.execute("AddV2", [[1.0, 2.0], [1.0, 2.0, 3.0]])
    with pytest.raises(errors.InvalidArgumentError, match="AddV2 on shapes"):
        ctx.sync()


def test_listed_devices_watch_a_mesh_program_and_change_nothing(tmp_path):
    def program(worker, last):
        x = worker.distribute(np.array([1, 2, 3, last], np.float32), ("x",))
        [y] = worker.context.execute("Sub", [x, x])
        return y.device, y.layout.sharding, y.numpy().tolist()

    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    folder.mkdir(parents=True)
    (folder / "job.yaml").write_text("""
name: demo
hosts: 2
custom_devices:
  TRACE: {device: cluster.devices:Trace, args: {path: out/t.json}}
  NAN: cluster.devices:NanCheck
""")
    with start({"name": "demo", "hosts": 2}, in_process=True) as job:
        expected = job.run(program, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        with start(load_config(folder / "job.yaml"), in_process=True) as job:
            assert job.run(program, 4) == expected
            for host in range(2):
                [event] = ops_in(tmp_path / f"podslice_results/demo/out/t-host-{host}.json")
                assert event["args"]["inputs"] == ["float32[4] sharded ('x',)"] * 2
            with pytest.raises(errors.InvalidArgumentError, match="Sub gave a NaN"):
                job.run(program, np.inf)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"device": "a.b:C", "path": "x"}, "with arguments as"),
        ({"args": {}}, "with arguments as"),
        ({"device": "none.py:C"}, "there is no file"),
        ("Trace", "is not FILE.py:NAME"),
        ([1], "expected text"),
    ],
)
def test_a_wrong_entry_gets_its_cure(entry, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"custom_devices": {"T": entry}})


def test_the_backward_pass_is_watched(tmp_path):
    def program(worker):
        x = worker.distribute(np.array([1, 0], np.float32), ("x",))
        ops.value_and_grad(lambda x: ops.sum(0.0 * ops.sqrt(x)))(x)

    trace = {"device": "cluster.devices:Trace", "args": {"path": tmp_path / "t.json"}}
    config = {"hosts": 2, "custom_devices": {"TRACE": trace, "NAN": "cluster.devices:NanCheck"}}
    with (
        start(config, in_process=True) as job,
        pytest.raises(errors.InvalidArgumentError, match=r"a NaN at .*test_watchers") as caught,
    ):
        job.run(program)
    names = [event["name"] for event in ops_in(tmp_path / "t-host-1.json")]
    assert caught.value.host == 1
    assert names.index("Sum") < len(names) - 1
    assert f"{names[-1]} gave a NaN" in str(caught.value)


def test_an_unknown_argument_is_named():
    devices = {"NAN": {"device": "cluster.devices:NanCheck", "args": {"infs": True}}}
    with (
        start({"custom_devices": devices}, in_process=True) as job,
        pytest.raises(errors.InvalidArgumentError, match="infs"),
    ):
        job.run(lambda worker: None)
