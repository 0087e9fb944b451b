"""TensorFlow's stateful random ops, as functions of a PRNG key."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_int, read_shape, require_scalar
from cluster.graph.tracing.special import TracedNode
from cluster.graph.tracing.values import known


def _shaped(sample: Callable[..., Any]) -> Callable[..., Any]:
    return lambda traced, key, dtype, shape: sample(key, _shape(shape), dtype)


def _shape(shape: Any) -> tuple[int, ...]:
    return read_shape(known(shape, "shape"), "shape")


def _widened(sample: Callable[..., Any]) -> Callable[..., Any]:
    """In 16 bits, JAX's normal samples take few distinct values and have short tails."""
    return lambda key, shape, dtype: sample(
        key, shape=shape, dtype=jnp.promote_types(dtype, jnp.float32)
    ).astype(dtype)


def _truncated_normal(key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.random.truncated_normal(key, -2, 2, shape, dtype)


def _uniform_int(traced: TracedNode, key: Any, dtype: Any, shape: Any, low: Any, high: Any) -> Any:
    require_scalar(low, "minval")
    require_scalar(high, "maxval")
    if 0 not in (sizes := _shape(shape)):
        traced.check(low < high, "minval must be less than maxval")
    return jax.random.randint(key, sizes, low, high, dtype)


def _multinomial(traced: TracedNode, key: Any, dtype: Any, logits: Any, num_samples: Any) -> Any:
    count = read_int(known(num_samples, "num_samples"), "num_samples")
    if logits.ndim != 2 or not logits.shape[1] or count < 0:
        raise InvalidArgumentError(f"cannot draw {count} classes from logits of {logits.shape}")
    # As in TensorFlow, a class whose logit is not finite is never drawn.
    finite = jnp.isfinite(logits)
    traced.check(finite.any(axis=1).all(), "a row has no finite logit")
    logits = jnp.where(finite, logits, -jnp.inf).astype(jnp.promote_types(logits.dtype, "float32"))
    return jax.random.categorical(key, logits[:, None], shape=(len(logits), count)).astype(dtype)


def _shuffle(traced: TracedNode, key: Any, dtype: Any, value: Any) -> Any:
    value = jnp.asarray(value)
    return value[jax.random.permutation(key, len(value))] if value.ndim else value


# Each takes the site, a key, the output's dtype and the op's inputs.
SAMPLERS: dict[str, Callable[..., Any]] = {
    "Multinomial": _multinomial,
    "RandomShuffle": _shuffle,
    "RandomStandardNormal": _shaped(_widened(jax.random.normal)),
    "RandomUniform": _shaped(jax.random.uniform),
    "RandomUniformInt": _uniform_int,
    "TruncatedNormal": _shaped(_widened(_truncated_normal)),
}
