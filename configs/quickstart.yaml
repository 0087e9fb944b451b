# A virtual TPU slice on this machine: shard two tensors, save them, and read them back.
name: quickstart
slice: v4:2x2x2
mesh: {data: 2, model: -1}
program: ../scripts/examples/quickstart.py:main
args: {rows: 1001, columns: 256}
checkpoints: {directory: ../runs/quickstart}
