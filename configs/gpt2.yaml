# GPT-2's real weights (548 MB, downloaded once) on 2 virtual hosts of 4 devices.
name: gpt2
hosts: 2
devices_per_host: 4
mesh: {data: 2, model: 4}
program: ../scripts/examples/gpt2.py:main
args:
  model: openai-community/gpt2
  prefix: ../runs/gpt2/ckpt
