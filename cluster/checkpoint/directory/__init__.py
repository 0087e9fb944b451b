"""A directory of numbered checkpoints."""
