"""Random programs on random meshes, shardings and shapes: values by NumPy, gradients by JAX."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from cluster import ops, start

pytestmark = pytest.mark.slow

# Each reference runs once, so compiling it is all that takes time.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def reference(xp):
    """NumPy's or JAX's functions, and in their terms the few that only `ops` has."""

    def log_softmax(x, axis=-1):
        return x - xp.log(xp.sum(xp.exp(x), axis=axis, keepdims=True))

    def cross_entropy(x, labels):
        return -xp.take_along_axis(log_softmax(x), labels[..., None], -1)[..., 0]

    extra = {
        "softmax": lambda x, axis: xp.exp(log_softmax(x, axis)),
        "cross_entropy": cross_entropy,
        "distribute": lambda x, _: x,
    }
    return SimpleNamespace(
        **{name: getattr(xp, name) for name in dir(ops) if hasattr(xp, name)} | extra
    )


def random_step(rng, shape, random_sharding):
    """A function of (namespace, x, *parameters), and its parameters' shapes."""
    rank, size = len(shape), int(rng.integers(1, 6))
    axis, keep = int(rng.integers(rank)), bool(rng.integers(2)) or rank == 1
    thin = tuple(n if rng.integers(3) else 1 for n in shape)[rng.integers(rank) :]
    longer = (*shape[:axis], size, *shape[axis + 1 :])
    order, sharding = tuple(map(int, rng.permutation(rank))), random_sharding(rng, rank)
    regrouped = [(-1,), shape[::-1], (*shape[:axis], -1), (1, *shape)[-4:]]
    new_shape = regrouped[rng.integers(4)]
    indices = rng.integers(0, shape[axis], (size,))
    labels = rng.integers(0, shape[-1], shape[:-1])
    window = slice(int(rng.integers(shape[axis])), None, int(rng.choice([1, 2, -1, -2])))
    steps = [
        (lambda m, x, p: m.tanh(x * p + p), [thin]),
        (lambda m, x, p: m.where(x > p, x, p / (1 + x * x)), [thin]),
        (lambda m, x, p: m.tanh(x @ p), [(shape[-1], size)]),
        (lambda m, x, p: m.tanh(p @ x[..., None]), [(*shape[:-1], size, shape[-1])]),
        (lambda m, x: m.tanh(m.sum(x, axis=axis, keepdims=keep)), []),
        (lambda m, x: m.mean(x, axis=axis, keepdims=keep), []),
        (lambda m, x: m.max(x, axis=axis, keepdims=keep), []),
        (lambda m, x, p: m.where(m.expand_dims(m.argmax(p, axis=axis), axis) > 0, x, -x), [shape]),
        (lambda m, x: m.reshape(x, new_shape), []),
        (lambda m, x: m.transpose(x, order), []),
        (lambda m, x, p: m.concatenate([p, x, p], axis=axis), [longer]),
        (lambda m, x: x[(slice(None),) * axis + (window,)], []),
        (lambda m, x: m.take(x, indices, axis=axis), []),
        (lambda m, x: m.softmax(x, axis), []),
        (lambda m, x: m.cross_entropy(x, labels)[..., None], []),
        (lambda m, x: m.cumsum(x, axis=axis) / shape[axis], []),
        (lambda m, x: m.distribute(x, sharding), []),
    ]
    if rank == 4:
        del steps[3]  # it adds a dimension
    return steps[rng.integers(len(steps))]


def random_program(rng, random_sharding):
    params = [rng.standard_normal(rng.integers(1, 8, rng.integers(1, 4)))]
    steps, x = [], params[0]
    for _ in range(7):
        step, shapes = random_step(rng, x.shape, random_sharding)
        own = [rng.standard_normal(shape) for shape in shapes]
        steps.append((step, slice(len(params), len(params) + len(own))))
        params += own
        x = step(reference(np), x, *own)
    weights = rng.standard_normal(x.shape)

    def program(m, params):
        y = params[0]
        for step, own in steps:
            y = step(m, y, *params[own])
        return m.sum(y * weights), y

    return program, params, x


@pytest.mark.parametrize("seed", range(60))
def test_values_and_gradients(random_sharding, seed):
    rng = np.random.default_rng(seed)
    program, params, expected = random_program(rng, random_sharding)
    with jax.enable_x64():
        gradient = jax.grad(lambda params: program(reference(jax.numpy), params)[0])
        expected_grads = list(map(np.asarray, jax.jit(gradient, compiler_options=QUICKLY)(params)))

    def on_the_mesh(worker, shardings):
        m = SimpleNamespace(**vars(ops), distribute=worker.distribute)
        placed = list(map(worker.distribute, params, shardings))
        (_, y), grads = ops.value_and_grad(lambda p: program(m, p), has_aux=True)(placed)
        assert [grad.layout for grad in grads] == [param.layout for param in placed]
        return [tensor.numpy() for tensor in (y, *grads)]

    for _ in range(3):
        mesh = {"a": int(rng.integers(1, 5)), "b": int(rng.integers(1, 4))}
        size = mesh["a"] * mesh["b"]
        hosts = int(rng.choice([n for n in range(1, 5) if size % n == 0]))
        config = {"hosts": hosts, "devices_per_host": size // hosts, "mesh": mesh}
        with start(config, in_process=True) as job:
            first, *others = job.run(on_the_mesh, [random_sharding(rng, p.ndim) for p in params])
        for got, want in zip(first, (expected, *expected_grads), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11, strict=True)
        for other in others:
            assert [each.tobytes() for each in other] == [each.tobytes() for each in first]
