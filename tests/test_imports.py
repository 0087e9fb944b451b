import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import numpy as np

import cluster
from cluster import checkpoint
from cluster.core.dtypes import as_dtype

PROGRAM = """
import sys

def loaded(*packages):
    return [name for name in packages if name in sys.modules]

import cluster
assert not loaded("numpy", "ray", "jax", "tensorflow"), "import cluster is not lazy"

import numpy as np
from cluster import Context, Mesh, Topology, checkpoint, graph, ops

checkpoint.write(sys.argv[1], {"w": np.arange(3)})
assert checkpoint.open(sys.argv[1]).read("w").tolist() == [0, 1, 2]
context = Context()
x = context.tensor(np.float32([1, 2]))
assert context.execute("AddV2", [x, x])[0].numpy().tolist() == [2, 4]
assert Mesh.from_string("m|x=2|*CPU").size == 2
assert Topology.from_bytes(Topology.for_slice("v4", "2x2x2").to_bytes()).num_tasks == 2
assert graph.Session and ops.value_and_grad(ops.mean)(x)[1].numpy().tolist() == [0.5, 0.5]
assert not loaded("ml_dtypes", "pydantic", "fsspec"), "these are slow to import"

import ml_dtypes

assert context.tensor(np.ones(2, ml_dtypes.int4)).dtype == ml_dtypes.int4
print(loaded("ray", "jax", "tensorflow"))
"""


def run(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_the_library_needs_neither_ray_nor_jax_nor_tensorflow(tmp_path):
    assert run(PROGRAM, tmp_path / "ckpt") == ["[]"]


READ = """
import sys
from cluster import checkpoint

reader = checkpoint.open(sys.argv[1])
print(reader.read("w").dtype, "cluster.eager" in sys.modules, "ml_dtypes" in sys.modules)
print(checkpoint.open(sys.argv[2]).read("w").dtype)
"""


def test_reading_a_checkpoint_loads_ml_dtypes_only_for_its_types(tmp_path):
    prefixes = [tmp_path / "float32", tmp_path / "bfloat16"]
    for prefix in prefixes:
        checkpoint.write(prefix, {"w": np.ones(2, as_dtype(prefix.name))})
    assert run(READ, *prefixes) == ["float32", "False", "False", "bfloat16"]


def test_rays_private_modules_are_named_in_one_file():
    root = Path(cluster.__file__).parents[1]
    private = re.compile(r"\bray\.(_(?!_)|dashboard\b)|runtime_resources|RAY_JOB_CONFIG_JSON")
    files = [*root.glob("cluster/**/*.py"), *root.glob("actors/*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_internals.py"]


def test_no_files_import_each_other_in_a_circle_but_for_type_checking():
    found = grimp.build_graph(
        "cluster", "actors", exclude_type_checking_imports=True, cache_dir=None
    )
    imports = {module: found.find_modules_directly_imported_by(module) for module in found.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
