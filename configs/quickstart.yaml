# Trains a small transformer on a virtual TPU slice, saves it, and checks the checkpoint.
# The same on one device: scripts/run slice=null mesh.data=1
name: quickstart
slice: v4:2x2x2
mesh: {data: 2, model: -1}
program: ../scripts/examples/quickstart.py:main
args: {steps: 40, batch: 16, context: 32, width: 64, layers: 2, heads: 4, learning_rate: 0.05}
checkpoints: {directory: ../runs/quickstart, may_change: [steps]}
