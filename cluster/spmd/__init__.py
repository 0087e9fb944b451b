"""The mesh device: one program over tensors whose blocks lie on many devices and hosts."""

from cluster.spmd.device import MeshDevice
from cluster.spmd.shards import Shards
from cluster.spmd.variable import Variable

__all__ = ["MeshDevice", "Shards", "Variable"]
