# GPT-2's real weights (548 MB, downloaded once) on 2 virtual hosts of 4 devices.
name: gpt2
hosts: 2
devices_per_host: 4
mesh: {model: 4, data: 2}  # the first axis spans the hosts, so each holds half of every matrix
program: ../scripts/examples/gpt2.py:main
args:
  model: openai-community/gpt2
  prefix: ../runs/gpt2/ckpt
  prompt: The keeper of the lighthouse
  new_tokens: 16
