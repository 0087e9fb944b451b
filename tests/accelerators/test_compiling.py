"""libtpu compiles for a v4 and a v5e slice with no hardware. Nothing here runs on a TPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cluster.core.topology import parse_slice

ROOT = Path(__file__).parents[2]
VERSION = re.search(r"^libtpu==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
LIBTPU = CACHE / "podslice" / f"libtpu-{VERSION}"
# At distilgpt2's width, even one layer takes two minutes of CPU.
MODEL = {"n_embd": 128, "n_head": 1, "n_layer": 1, "n_positions": 32, "vocab_size": 128}
KINDS = {"v4:2x2x2": "TPU v4", "v5e:4x4": "TPU v5 lite"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not LIBTPU.is_dir(),
        reason=f"libtpu {VERSION}, the TPU compiler, is not installed: run scripts/setup_libtpu",
    ),
]


@pytest.fixture(scope="module")
def old_graph(tmp_path_factory):
    """A file with a V1 cond inside a V1 loop, and TensorFlow's answer for ones."""
    from tensorflow.compat import v1

    was_on = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with v1.Graph().as_default() as built, v1.Session() as session:
            x = v1.placeholder(v1.float32, [32, 128], name="x")
            w = v1.constant(np.random.default_rng(0).normal(0, 0.1, (128, 128)), v1.float32)

            def body(h):
                return v1.cond(v1.reduce_max(h) > 1.5, lambda: v1.tanh(h @ w), lambda: h * 2)

            _, h = v1.while_loop(lambda i, _: i < 4, lambda i, h: (i + 1, body(h)), [0, x])
            answer = session.run(v1.identity(h, name="out"), {x: np.ones(x.shape)})
    finally:
        if was_on:
            v1.enable_control_flow_v2()
    assert {"Switch", "Merge", "Enter"} <= {op.type for op in built.get_operations()}
    file = tmp_path_factory.mktemp("graph") / "old.pb"
    file.write_bytes(built.as_graph_def().SerializeToString())
    return file, answer


@pytest.fixture(scope="module")
def seen(old_graph):
    file, _ = old_graph
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, [LIBTPU, ROOT / "scripts" / "examples"])),
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",  # or libtpu asks a cloud metadata server
        "TPU_ACCELERATOR_TYPE": "v4-8",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": str(file.parent),
    }
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_for_tpus.py"), file, json.dumps(MODEL)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", KINDS)
def test_libtpu_lays_the_slice_out_as_planned(seen, name):
    assert seen[name]["kind"] == KINDS[name]
    assert seen[name]["places"] == parse_slice(name).device_coordinates.reshape(-1, 4).tolist()


@pytest.mark.parametrize("name", KINDS)
def test_the_examples_step_compiles_with_its_state_split(seen, name):
    step = seen[name]["step"]
    assert step["is_tiled"]
    assert "all-reduce" in step["ops"]
    assert step["argument_bytes"] < seen[name]["state_bytes"] / 4


@pytest.mark.parametrize("name", KINDS)
def test_an_upgraded_graph_compiles_to_xla_control_flow(seen, name):
    assert seen[name]["graph"]["is_tiled"]
    assert {"while", "conditional"} <= set(seen[name]["graph"]["ops"])


def test_the_compiled_function_is_the_graph(seen, old_graph):
    np.testing.assert_allclose(seen["on the CPU"], old_graph[1], atol=1e-5)
