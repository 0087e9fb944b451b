"""Kernels that JAX computes, also for NumPy's arrays. JAX is imported when one first runs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from cluster.eager.table import Kernel, Namespace


def through_jax(compute: Callable[..., Any]) -> Kernel:
    """The kernel for `compute(jax, *inputs, **attrs)`, which may read a NumPy input as numbers."""

    @wraps(compute)
    def run(xp: Namespace, *inputs: Any, **attrs: Any) -> Any:
        try:
            import jax
        except ImportError:
            raise FailedPreconditionError(
                "it runs through JAX, which is not installed: pip install 'podslice[jax]'"
            ) from None
        try:
            if xp is not np:
                return compute(jax, *inputs, **attrs)
            host = jax.local_devices(backend="cpu")[0]
            with jax.enable_x64(True), jax.default_device(host):
                return jax.tree.map(np.asarray, compute(jax, *inputs, **attrs))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
            raise UnimplementedError(
                "a size, stride or padding depends on the data, but must be a constant"
            ) from None
        except TypeError as error:  # how lax reports shapes that do not fit
            raise InvalidArgumentError(str(error)) from error
        except jax.errors.JaxRuntimeError as error:
            raise UnimplementedError(f"XLA cannot run it on this CPU: {error}") from error

    return run
