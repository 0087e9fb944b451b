# Trains a small transformer on a virtual TPU slice, kills a host, recovers, saves, and checks the
# checkpoint. On one device, undisturbed: scripts/run slice=null mesh.data=1
name: quickstart
slice: v4:2x2x2
mesh: {data: 2, model: -1}
program: ../scripts/examples/quickstart.py:main
args:
  steps: 40
  kill_at: 25  # the step in which host 1 kills itself, or null
  batch: 16
  context: 32
  width: 64
  layers: 2
  heads: 4
  learning_rate: 0.05
checkpoints: {directory: ../runs/demo-lm, keep: 2, may_change: [steps, kill_at]}
restarts: 1
