"""Reverse-mode gradients. Importing this package puts the rules in the op table."""

from cluster.eager.gradients import elementwise, networks, products, reductions, shapes
from cluster.eager.gradients.transform import value_and_grad

__all__ = ["elementwise", "networks", "products", "reductions", "shapes", "value_and_grad"]
