"""Checkpoints as TensorFlow's bundles or as safetensors. V1 checkpoints can be read too."""

from cluster.checkpoint.merging import merge
from cluster.checkpoint.opening import open
from cluster.checkpoint.plan import sharded_prefixes
from cluster.checkpoint.reader import Reader
from cluster.checkpoint.saving import write

__all__ = ["Reader", "merge", "open", "sharded_prefixes", "write"]
