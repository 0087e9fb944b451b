"""Eager execution: a context, its tensors and devices, and the op table."""

from cluster.eager.context import Context
from cluster.eager.custom_device import CustomDevice, Op
from cluster.eager.tensor import Tensor

__all__ = ["Context", "CustomDevice", "Op", "Tensor"]
