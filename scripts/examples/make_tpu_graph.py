"""Writes `tpu_mlp.pb`, a TF1 graph that trains a small network on 8 TPU cores. Needs TensorFlow.

Beside the training step, it has `read/NAME` and `load/NAME` for each variable.
"""

from pathlib import Path

from tensorflow.compat import v1

REPLICAS = 8

v1.disable_eager_execution()
v1.set_random_seed(1)


def step(x, y):
    with v1.variable_scope("mlp", use_resource=True):
        hidden = v1.tanh(x @ v1.get_variable("w1", [4, 32]) + v1.get_variable("b1", [32]))
        loss = v1.reduce_mean(v1.square(hidden @ v1.get_variable("w2", [32, 1]) - y))
    optimizer = v1.tpu.CrossShardOptimizer(v1.train.AdamOptimizer(0.03))
    with v1.control_dependencies([optimizer.minimize(loss, global_step)]):
        return v1.tpu.cross_replica_sum(loss) / REPLICAS


global_step = v1.get_variable("step", [], v1.int64, v1.zeros_initializer, trainable=False)
v1.identity(v1.tpu.initialize_system(), "topology")
batch = [v1.placeholder(v1.float32, [64, width], name) for name, width in (("x", 4), ("y", 1))]
[loss] = v1.tpu.shard(step, batch, REPLICAS, outputs_from_all_shards=False)
v1.identity(loss, "loss")
v1.variables_initializer(variables := v1.global_variables(), "init")
loads = []
for each in variables:
    v1.identity(each, f"read/{each.op.name}")
    loads.append(each.assign(v1.placeholder(each.dtype, each.shape, f"load/{each.op.name}")))
v1.group(loads, name="load_all")
graph_def = v1.get_default_graph().as_graph_def()
Path(__file__).with_name("tpu_mlp.pb").write_bytes(graph_def.SerializeToString(deterministic=True))
