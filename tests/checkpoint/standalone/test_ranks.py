"""Real processes under their own `jax.distributed`. ranks.py is their program."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cluster import checkpoint

pytestmark = pytest.mark.slow

pytest.importorskip("jax")
ROWS = np.arange(12 * 5, dtype=np.float32).reshape(12, 5)
TABLE = np.arange(600 * 512, dtype=np.float32).reshape(600, 512)


def play(name, size, root):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    program, processes = Path(__file__).with_name("ranks.py"), []
    logs = [root / f"{name}-{rank}.log" for rank in range(size)]
    try:
        for rank, log in enumerate(logs):
            command = list(map(str, [sys.executable, program, name, rank, size, port, root]))
            with log.open("w") as out:
                options = {"env": env | {"JAX_PLATFORMS": "cpu"}, "stdout": out, "stderr": out}
                processes.append(subprocess.Popen(command, **options))
        codes = [each.wait(180) for each in processes]
    finally:
        for each in processes:
            each.kill()
    output = "".join(log.read_text() for log in logs)
    assert codes[0] == 0, output
    seen = [json.loads((root / f"{name}-{rank}.json").read_text()) for rank in range(size)]
    return SimpleNamespace(codes=codes, output=output, seen=seen)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def mishaps(root):
    return play("mishaps", 3, root)


@pytest.fixture(scope="module")
def death(root, mishaps):
    file = sorted((root / "run").glob("ckpt-4.data-*"))[-1]
    file.write_bytes(file.read_bytes()[::-1])
    return play("death", 2, root)


def alike(result, name, ranks=slice(None)):
    first, *others = (each[name] for each in result.seen[ranks])
    assert others == [first] * len(others)
    return first


def test_a_rank_can_save_alone(mishaps):
    assert [each["alone"] for each in mishaps.seen] == [[0], [1], [2]]


def test_replicas_share_the_writing(mishaps):
    sizes = alike(mishaps, "sizes")
    assert len(sizes) == 3
    assert max(sizes) <= 1.2 * TABLE.nbytes / 3


@pytest.mark.parametrize(
    ("name", "ranks", "words"),
    [
        (
            "another step",
            slice(3),
            ["rank 0 called save(", "ckpt-2'), but rank 2 called", "ckpt-3"],
        ),
        ("another call", slice(3), ["but rank 1 called checkpoints.restore()"]),
        ("bad argument", slice(0, 3, 2), ["rank 1 left the call", "`metrics`"]),
        ("bad leaf on 0", slice(1, 3), ["rank 0 left the call", "'extra'"]),
        ("bad leaf on 2", slice(2), ["rank 2 left the call", "'extra'"]),
        ("unequal", slice(3), ["'seed' has different values on ranks 0 and 2"]),
        ("failed write", slice(3), ["OSError", "Bad file descriptor", "rank 1"]),
        ("stuck in XLA", slice(0, 3, 2), ["waited 3 s for XLA on rank 1"]),
        ("hung disk", slice(3), ["DeadlineExceededError", "ckpt-1 did not answer rank 1", "(3 s)"]),
        ("never calls", slice(2), ["DeadlineExceededError", "waited 3 s for rank 2"]),
    ],
)
def test_the_others_hear_which_rank_is_at_fault(mishaps, name, ranks, words):
    message = alike(mishaps, name, ranks)
    assert [word for word in words if word not in message] == [], message


def test_the_old_checkpoint_stands_and_the_group_goes_on(mishaps):
    assert alike(mishaps, "fresh") == [0, {"w": 1}]
    assert alike(mishaps, "stands") == [[1], [1, [[1, 0], [1, 1], [1, 2]]]]
    assert alike(mishaps, "goes on") == [2, 3, 4]
    assert alike(mishaps, "watched") == [1, 3, 4]
    assert alike(mishaps, "best") == 1
    assert mishaps.codes == [0, 0, 0]


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="needs Linux's /proc")
def test_disks_that_are_not_shared_are_refused(mishaps, root):
    for name in ("unshared", "unshared small", "unshared restore"):
        assert "rank 1 does not see" in alike(mishaps, name)
        assert "use a file system that all ranks share" in alike(mishaps, name)
    assert list(root.glob("disk-*/run/*")) == []


def test_the_ranks_outwait_an_export_that_is_slower_than_the_timeout(mishaps, root):
    assert alike(mishaps, "slow export") is None
    assert os.listdir(root / "export") == ["model.safetensors"]
    back = checkpoint.restore(root / "export", {"rows": ROWS, "table": TABLE})
    np.testing.assert_equal(back, {"rows": ROWS + 7, "table": TABLE + 7})


def test_fewer_ranks_resume_and_fall_back_together(death):
    assert alike(death, "resumed") == [3, [[3, 0], [3, 1], [3, 2]]]
    assert "saved by 3 hosts and restored by 2" in alike(death, "own")
    assert alike(death, "named").startswith("DataLossError")
    assert alike(death, "fallen back") == 3
    assert death.output.count("FALLING BACK") == 1


def test_a_rank_that_dies_is_named_and_the_step_it_was_replacing_stands(death, root):
    assert death.codes == [0, -signal.SIGKILL]
    assert "waited 3 s for rank 1, which died" in death.seen[0]["dies"]
    assert "STORAGE IS AWAY" not in death.output
    back = checkpoint.restore(root / "run", {"rows": ROWS, "table": TABLE})
    np.testing.assert_equal(back, {"rows": ROWS + 5, "table": TABLE + 5})
    assert list(root.glob("run/*podslice-save*")) == []


def test_tensorflow_reads_what_the_ranks_wrote(death, root):
    tf = pytest.importorskip("tensorflow")
    assert tf.train.latest_checkpoint(root / "run") == str(root / "run" / "ckpt-5")
    reader = tf.train.load_checkpoint(str(root / "run" / "ckpt-3"))
    np.testing.assert_array_equal(reader.get_tensor("table"), TABLE + 3)
    np.testing.assert_array_equal(reader.get_tensor("rows"), ROWS + 3)
    assert json.loads(reader.get_tensor("cursor")) == {"step": 3}
    assert list(map(json.loads, reader.get_tensor("own"))) == [[3, 0], [3, 1], [3, 2]]
