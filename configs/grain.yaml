# An input pipeline that resumes where it was. Stop it, and go on with: scripts/run configs/grain.yaml hosts=3
name: grain
hosts: 2
program: ../scripts/examples/grain_input.py:main
args: {steps: 200, batch: 24, rate: 0.05, save_every: 20}
checkpoints: {directory: ../runs/grain, keep: 2, may_change: [steps]}
restarts: 2
