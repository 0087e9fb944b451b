# Fine-tunes distilgpt2 (353 MB, downloaded once) with JAX across 2 processes. A checkpoint is 1 GB.
name: distilgpt2
backend: jax
platform: cpu
hosts: 2
devices_per_host: 1
mesh: {data: -1}
program: ../scripts/examples/finetune_jax.py:main
args:
  model: distilbert/distilgpt2
  text: lighthouse.txt
  steps: 20
  batch: 4  # a multiple of the data axis
  length: 32
  learning_rate: 1.0e-4
  save_every: 10
checkpoints: {directory: ../runs/distilgpt2, keep: 2, may_change: [steps, save_every]}
restarts: 2
