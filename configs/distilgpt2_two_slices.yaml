# distilgpt2.yaml on two TPU slices, as kuberay_two_slices.yaml runs it. It has not run on a TPU.
# On virtual devices: scripts/run configs/distilgpt2_two_slices.yaml platform=cpu
name: distilgpt2-two-slices
backend: jax
platform: tpu
slice: v4:2x2x2
slices: 2  # or {min: 1, max: 2}, for a program that takes snapshots
mesh: {data: -1}  # the first axis spans the slices
program: ../scripts/examples/finetune_jax.py:main
args:
  model: distilbert/distilgpt2
  text: lighthouse.txt
  steps: 200
  batch: 32  # a multiple of the data axis
  length: 32
  learning_rate: 1.0e-4
  save_every: 50
checkpoints: {directory: ../runs/distilgpt2-two-slices, keep: 2, may_change: [steps, save_every]}
restarts: 10
init_timeout: 1800  # a new slice has to boot and pull its image
