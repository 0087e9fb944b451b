"""Checkpoints as TensorFlow's bundles or as safetensors. V1 checkpoints can be read too."""

from cluster.checkpoint.dtensor_prefixes import sharded_prefixes
from cluster.checkpoint.merging import merge
from cluster.checkpoint.opening import open
from cluster.checkpoint.reader import Reader
from cluster.checkpoint.writing import write

__all__ = ["Reader", "merge", "open", "sharded_prefixes", "write"]
