"""PyTorch's checkpoints, read without PyTorch."""
