"""TensorFlow's bundle format."""
