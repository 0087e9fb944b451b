# distilgpt2.yaml on a TPU slice, as kuberay_tpu.yaml runs it. It has not run on a TPU.
# On virtual devices: scripts/run configs/distilgpt2_tpu.yaml platform=cpu
name: distilgpt2-tpu
backend: jax
platform: tpu
slice: v4:2x2x2
mesh: {data: -1}
program: ../scripts/examples/finetune_jax.py:main
args:
  model: distilbert/distilgpt2
  text: lighthouse.txt
  steps: 200
  batch: 32  # a multiple of the data axis
  length: 32
  learning_rate: 1.0e-4
  save_every: 50
checkpoints: {directory: ../runs/distilgpt2-tpu, keep: 2, may_change: [steps, save_every]}
restarts: 10
init_timeout: 1800  # a new slice has to boot and pull its image
