"""The stored pieces of tensors: their geometry, and their way to and from files."""
