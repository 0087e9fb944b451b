# Trains a TF1 graph of 8 TPU replicas on a virtual slice. With backend=jax, XLA runs each step.
name: tpu-graph
slice: v4:2x2x2
program: ../scripts/examples/tpu_graph.py:main
args: {model: ../scripts/examples/tpu_mlp.pb, steps: 100}
checkpoints: {directory: ../runs/tpu-graph, keep: 2, may_change: [steps]}
