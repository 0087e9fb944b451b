"""The functions of `cluster.ops`, a file for each family. Each is a few calls of `execute`."""
