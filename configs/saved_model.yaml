# Runs a TF1 SavedModel, loops and variables included, over a batch split across 3 virtual hosts.
name: saved-model
hosts: 3
program: ../scripts/examples/saved_model.py:main
args:
  model: ../scripts/examples/collatz
  signature: serving_default
  inputs: {numbers: [1, 2, 3, 6, 7, 9, 27, 97]}
