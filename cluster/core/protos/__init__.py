"""Messages that are wire-compatible with TensorFlow's. `scripts/generate_protos` makes the code."""
