"""Compiles the JAX example's step and a graph for slices that are only described. Prints JSON."""

import json
import re
import sys

import finetune_jax
import jax
import numpy as np
import optax
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cluster import graph
from cluster.backends import jax_system
from cluster.backends.jax_wiring import device_grid

graph_file, model = sys.argv[1], json.loads(sys.argv[2])
SLICES = {"v4:2x2x2": {"chip_config_name": "megacore"}, "v5e:4x4": {}}


def compiled(function, *arguments):
    program = function.lower(*arguments).compile()
    text = program.as_text()
    return {
        "ops": sorted(set(re.findall(r" ([a-z-]+)\(", text))),
        "is_tiled": ":T(" in text,  # only a TPU's layouts are
        "argument_bytes": program.memory_analysis().argument_size_in_bytes,
    }


upgraded = graph.upgrade(graph.load(graph_file))
function = jax.jit(graph.to_jax(upgraded, ["out:0"], ["x:0"]))
seen = {"on the CPU": np.asarray(function(np.ones((32, 128), np.float32))[0]).tolist()}
for name, options in SLICES.items():
    found = get_topology_desc(name, platform="tpu", **options).devices
    devices = jax_system.checked(found, jax_system.Hardware("tpu", len(found) // 4, 4, name))
    mesh = Mesh(device_grid(devices, [len(devices)], 1), ("data",))
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    step, state = finetune_jax.make_step(mesh, model, optax.adamw(1e-4))
    seen[name] = {
        "kind": devices[0].device_kind,
        "places": jax_system.places_of(devices),
        "state_bytes": sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)),
        "step": compiled(step, state, jax.ShapeDtypeStruct((32, 33), np.int32, sharding=by_row)),
        "graph": compiled(function, jax.ShapeDtypeStruct((32, 128), np.float32, sharding=by_row)),
    }
print(json.dumps(seen))
