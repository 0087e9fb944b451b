"""What each of 2 JAX processes of 2 devices does in test_jax_shardings.py, in a job or alone.

A scenario takes a folder and the `group` to save in. As a script, this runs them all.
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cluster import checkpoint, errors

W = np.arange(96, dtype=np.float32).reshape(8, 12)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def wired(kind=AxisType.Explicit, order=(0, 3, 2, 1)):
    """As on a TPU, the order is not that of the ids, and a host's places are not adjacent."""
    return Mesh(np.array(jax.devices())[list(order)].reshape(2, 2), ("a", "b"), (kind,) * 2)


def placed(value, sharding):
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, value.dtype)


def struct(array):
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=array.sharding, weak_type=array.aval.weak_type
    )


def shards_of(array):
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return [
        (s.device, s.index, np.array(jax.random.key_data(s.data) if is_key else s.data).tobytes())
        for s in array.addressable_shards
    ]


def assert_same(restored, saved):
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    for (path, got), want in zip(
        jax.tree.leaves_with_path(restored), jax.tree.leaves(saved), strict=True
    ):
        assert struct(got).update(sharding=None) == struct(want).update(sharding=None), path
        assert got.committed == want.committed, path
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim), path
        assert got.sharding.memory_kind == want.sharding.memory_kind, path
        with jax.set_mesh(None):
            assert shards_of(got) == shards_of(want), path


def round_trip(folder, group, state, like=None):
    like = jax.tree.map(struct, state) if like is None else like
    with jax.transfer_guard("disallow_explicit"):  # which is meant for the program's own
        checkpoint.save(folder / "c", state, group=group)
        restored = checkpoint.restore(folder / "c", like, group=group)
    assert_same(restored, state)
    return restored


def assert_stored(folder, name, value, pieces):
    with checkpoint.open(folder / "c") as stored:
        np.testing.assert_array_equal(stored.read(name), value, strict=True)
        assert len(stored.pieces(name)) == pieces


def initial(seed=0):
    return {
        "w": jax.reshard(jnp.asarray(W) + seed, P("a", "b")),
        "rows": jax.reshard(jnp.asarray(W) - seed, P(("b", "a"))),
        "count": jnp.int32(seed),
        "rate": jnp.asarray(0.5) * seed,
        "key": jax.random.key(seed),
        "keys": jax.reshard(jax.random.split(jax.random.key(seed, impl="rbg"), 4), P(("b", "a"))),
    }


@scenario
def a_mesh_in_wiring_order(folder, group):
    with jax.set_mesh(wired()):
        state = jax.jit(initial)(7)
        round_trip(folder, group, state, jax.jit(initial)(0))
    assert_stored(folder, "w", W + 7, pieces=4)
    assert_stored(folder, "rows", W - 7, pieces=4)


@scenario
def a_like_from_eval_shape_comes_back_on_the_context_mesh(folder, group):
    with jax.set_mesh(mesh := wired()):
        like = jax.eval_shape(initial, 0)
        restored = round_trip(folder, group, jax.jit(initial)(7), like)
        assert all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(restored))
        assert jax.jit(lambda s: s["w"].sum() + s["count"])(restored) == (W + 7).sum() + 7
    with pytest.raises(errors.InvalidArgumentError, match=r"'w'.*jax\.set_mesh"):
        checkpoint.restore(folder / "c", {"w": like["w"]}, group=group)
    other = Mesh(np.array(jax.devices()), ("all",))
    with jax.set_mesh(other), pytest.raises(errors.InvalidArgumentError, match=r"'w'.*'all'"):
        checkpoint.restore(folder / "c", {"w": like["w"]}, group=group)


@scenario
def a_like_with_no_sharding_is_replicated_on_the_context_mesh(folder, group):
    checkpoint.save(folder / "c", {"w": W, "v": W}, group=group)
    with jax.set_mesh(mesh := wired(AxisType.Auto)):
        like = {"w": jax.ShapeDtypeStruct(W.shape, W.dtype), "v": jax.eval_shape(lambda: W + 0)}
        restored = checkpoint.restore(folder / "c", like, group=group)
        assert all(leaf.sharding.mesh == mesh for leaf in restored.values())
        assert jax.jit(lambda s: (s["w"] + s["v"]).sum())(restored) == 2 * W.sum()


@scenario
def leaves_of_another_mesh_than_the_context(folder, group):
    with jax.set_mesh(wired(order=(2, 0, 1, 3))):
        state = jax.jit(initial)(7)
    state |= {"loose": jnp.asarray(W), "loose_key": jax.random.key(3), "weak": jnp.asarray(2.0)}
    with jax.set_mesh(wired()):
        round_trip(folder, group, state, state)


@scenario
def pinned_host(folder, group):
    with jax.set_mesh(mesh := wired()):
        on_device = NamedSharding(mesh, P("b"))
        on_host = on_device.with_memory_kind("pinned_host")
        state = {"host": placed(W, on_host), "device": placed(W + 1, on_device)}
        weak = jax.device_put(jnp.asarray(0.5), on_host.update(spec=P()))
        assert weak.weak_type
        assert round_trip(folder, group, state | {"weak": weak})["host"].sharding == on_host
        swapped = {"host": state["device"], "device": state["host"]}
        restored = checkpoint.restore(folder / "c", swapped, group=group)
        assert_same(restored, {"host": placed(W, on_device), "device": placed(W + 1, on_host)})


@scenario
def a_like_with_a_format(folder, group):
    columns_first = Format(Layout((1, 0)), NamedSharding(wired(), P("a")))
    state = {"w": placed(W, columns_first)}
    assert state["w"].format.layout.major_to_minor == (1, 0)
    for like in (state["w"], jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=columns_first)):
        assert round_trip(folder, group, state, {"w": like})["w"].format == state["w"].format
    assert_stored(folder, "w", W, pieces=2)


@scenario
def leaves_of_one_shape_on_different_axes(folder, group):
    specs = [P("a"), P("b"), P(None, "a"), P("b", "a"), P("a", "b"), P(("b", "a")), P()]
    on = partial(NamedSharding, wired(AxisType.Auto))
    round_trip(folder, group, [placed(W + n, on(spec)) for n, spec in enumerate(specs)])
    turned = [placed(W + n, on(spec)) for n, spec in enumerate(specs[1:] + specs[:1])]
    assert_same(checkpoint.restore(folder / "c", list(map(struct, turned)), group=group), turned)
    for n, pieces in enumerate([2, 2, 2, 4, 4, 4, 1]):
        assert_stored(folder, str(n), W + n, pieces)


@scenario
def arrays_on_some_of_the_processes(folder, group):
    def on(*devices):
        return NamedSharding(Mesh(np.array(jax.devices())[list(devices)], ("stage",)), P("stage"))

    state = {
        "first": placed(W, on(1, 0)),
        "second": placed(W + 1, on(2, 3)),
        "copies": placed(W + 2, on(2, 3).update(spec=P())),
        "one_device": placed(W + 4, on(1)),
        "one_of_each": placed(W + 3, on(3, 0)),
    }
    round_trip(folder, group, state)
    assert_stored(folder, "second", W + 1, pieces=2)
    moved = {"first": placed(W, on(3, 2)), "second": placed(W + 1, on(0, 1, 2, 3))}
    assert_same(checkpoint.restore(folder / "c", moved, group=group), moved)
    with pytest.raises(errors.InvalidArgumentError, match="'own' has different values"):
        checkpoint.save(folder / "d", state | {"own": jnp.int32(jax.process_index())}, group=group)


@scenario
def donation_right_after_save(folder, group):
    large = np.arange(1 << 20, dtype=np.float32).reshape(-1, 256)
    step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    with jax.set_mesh(mesh := wired()), checkpoint.Checkpointer(folder, group=group) as saves:

        def at(n):
            specs = {"split": P("b", "a"), "whole": P()}
            return {name: placed(large + n, NamedSharding(mesh, s)) for name, s in specs.items()}

        state = step(at(0))
        for n in (1, 2, 3):  # the later ones copy into the buffers of the first
            address = state["split"].addressable_data(0).unsafe_buffer_pointer()
            saves.save(n, state)
            state = jax.block_until_ready(step(state))
            assert state["split"].addressable_data(0).unsafe_buffer_pointer() == address
        for n in (1, 2, 3):
            assert_same(state := saves.restore(state, step=n)[1], at(n))
        assert_same(step(step(state)), at(5))  # two devices were filled from one array


@scenario
def flax_and_optax(folder, group):
    import optax
    from flax import nnx

    def make(seed):
        rngs = nnx.Rngs(seed)
        split = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "b"))
        layers = nnx.Linear(12, 4, kernel_init=split, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        model = nnx.Sequential(nnx.BatchNorm(12, rngs=rngs), *layers)
        rule = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.1))
        return {"model": model, "optimizer": nnx.Optimizer(model, rule, wrt=nnx.Param)}

    @nnx.jit
    def train(both):
        loss, grads = nnx.value_and_grad(lambda model: (model(W) ** 3).mean())(both["model"])
        both["optimizer"].update(both["model"], grads)
        return loss

    with jax.set_mesh(wired()):
        train(both := nnx.jit(partial(make, 1))())
        checkpoint.save(folder / "c", nnx.state(both), group=group)
        form, like = nnx.split(nnx.eval_shape(partial(make, 2)))
        resumed = nnx.merge(form, checkpoint.restore(folder / "c", like, group=group))
        assert_same(nnx.state(resumed), nnx.state(both))
        assert train(resumed) == train(both)
        round_trip(folder, group, both, both)  # modules are pytrees too
    with checkpoint.open(folder / "c") as stored:
        assert len(stored.pieces("model/layers/1/kernel/value")) == 2


def main(folder, port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    failures = {}
    for name, run in SCENARIOS.items():
        try:
            failures[name] = run(folder / name, None)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            print(failures[name], flush=True)
    assert "ray" not in sys.modules
    (folder / f"{rank}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
