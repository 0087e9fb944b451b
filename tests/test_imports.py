import subprocess
import sys

PROGRAM = """
import sys

def loaded(*packages):
    return [name for name in packages if name in sys.modules]

import cluster
assert not loaded("numpy", "ray", "jax", "tensorflow"), "import cluster is not lazy"

import numpy as np
from cluster import Context, Mesh, Topology, checkpoint

checkpoint.write(sys.argv[1], {"w": np.arange(3)})
assert checkpoint.open(sys.argv[1]).read("w").tolist() == [0, 1, 2]
context = Context()
x = context.tensor(np.float32([1, 2]))
assert context.execute("AddV2", [x, x])[0].numpy().tolist() == [2, 4]
assert Mesh.from_string("m|x=2|*CPU").size == 2
assert Topology.from_bytes(Topology.for_slice("v4", "2x2x2").to_bytes()).num_tasks == 2
print(loaded("ray", "jax", "tensorflow"))
"""


def test_the_library_needs_neither_ray_nor_jax_nor_tensorflow(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "ckpt")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr
