"""Meshes, layouts, and who holds which block. Everything here is arithmetic: no device is used."""

from cluster.layout.layout import Block, Layout, Sharding
from cluster.layout.mesh import Mesh

__all__ = ["Block", "Layout", "Mesh", "Sharding"]
