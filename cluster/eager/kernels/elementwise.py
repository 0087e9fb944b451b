"""Ops that work element by element, with broadcasting."""

from cluster.eager.table import add_kernels

add_kernels(
    {
        "AddV2": lambda xp, x, y: xp.add(x, y),
        "Sub": lambda xp, x, y: xp.subtract(x, y),
        "Mul": lambda xp, x, y: xp.multiply(x, y),
    }
)
