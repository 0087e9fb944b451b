"""The programs that use real Orbax. Each runs in a process of its own.

write FOLDER [NAME ...]   the checkpoints in CHECKPOINTS, each with podslice's of the same state
pytrees FOLDER            Flax's and optax's states, restored into the `like` that Orbax would take
ranks FOLDER PORT RANK    one of two processes that save with Orbax, and restore on another mesh
"""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax import NamedSharding, P
from orbax.checkpoint import v1

from cluster import checkpoint

DTYPES = "bool int4 uint8 int16 uint32 float8_e4m3fn float8_e5m2 float16 bfloat16 complex64"


class Pair(NamedTuple):
    first: object
    second: object


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))


def placed(values, *spec):
    return jax.make_array_from_callback(
        values.shape, NamedSharding(mesh(), P(*spec)), values.__getitem__
    )


def noise(step=0, shape=(64, 48)):
    """Its chunks do not compress to the size that OCDBT keeps in its index."""
    return np.random.default_rng(step).standard_normal(shape, np.float32)


def state():
    tied = placed(noise().astype(jnp.bfloat16), None, "b")
    return {
        "params": {"w": placed(noise(), "a", "b"), "embed": tied, "head": tied},
        "zeros": placed(np.zeros((4, 6), np.float32), "a"),
        "dtypes": {
            name: placed(np.arange(-2, 4).astype(jnp.dtype(name))) for name in DTYPES.split()
        },
        "nests": [Pair(np.arange(3), (np.float64(0.25), 2**40)), {7: 1.5}],
        "a.b": {"c/d ~0é%#": np.ones(2), "e/f": "nested"},
        "empty": {"none": None, "dict": {}, "list": []},
        "step": 12,
        "done": False,
        "note": "naïve 日本\n",
    }


def with_handler(folder, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, state())
    return state()


def v0_run(folder):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(5, args=ocp.args.PyTreeSave(state()))
    return state()


def v1_path(folder):
    v1.save(folder, state())
    return state()


def small_chunks(folder):
    args = ocp.args.PyTreeSave({"w": noise()}, save_args={"w": ocp.SaveArgs(chunk_byte_size=2000)})
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True)).save(folder, args=args)
    return {"w": noise()}


def v0_items(folder):
    key, generator = jax.random.key(3), np.random.RandomState(1).get_state()
    with ocp.CheckpointManager(folder) as manager:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"w": noise()}),
            data=ocp.args.JsonSave({"epoch": [1, None]}),
            table=ocp.args.ArraySave(noise(1)),
            key=ocp.args.JaxRandomKeySave(key),
            generator=ocp.args.NumpyRandomKeySave(generator),
        )
        manager.save(5, args=items)
    data = checkpoint.Json({"epoch": [1, None]})
    others = {"data": data, "table": noise(1), "key": key, "generator": generator}
    return {"state": {"w": noise()}, **others}


def v1_items(folder):
    items = {"state": {"w": noise()}, "table": noise(1)}
    v1.save_checkpointables(folder, items)
    return items


def at(step):
    return {"w": placed(noise(step), "a"), "step": step}


def steps(folder, lone=None, **options):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], **options)
    with ocp.CheckpointManager(folder, options=options, metadata={"name": "lm"}) as manager:
        for step in (9, 10, 100):
            args = ocp.args.StandardSave(at(step))
            args = ocp.args.Composite(**{lone: args}) if lone else args
            manager.save(step, args=args, metrics={"loss": 1.0})
    return at(100)


def v1_steps(folder):
    with v1.training.Checkpointer(folder) as checkpointer:
        for step in (9, 10, 100):
            checkpointer.save(step, at(step), metrics={"loss": 1.0})
    return at(100)


def many_leaves(folder, **options):
    layers = {f"layer{n}": noise(n, (20, 20)) for n in range(100)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, layers)
    return layers


def large(folder):
    layers = {f"layer{n}": np.full(1 << 20, n, np.float32) for n in range(12)}
    layers["noise"] = noise(0, (2600, 1000))
    ocp.PyTreeCheckpointer().save(folder, layers)
    return layers


def tiny(folder, use_zarr3):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=use_zarr3)
    tree = {"w": placed(noise(0, (4, 6)), "a"), "n": [1, None], "s": "text"}
    items = ocp.args.Composite(state=ocp.args.PyTreeSave(tree), data=ocp.args.JsonSave({"at": 1}))
    handlers = {"state": handler, "data": ocp.JsonCheckpointHandler()}
    with ocp.CheckpointManager(folder, item_handlers=handlers) as manager:
        manager.save(1, args=items)
    return {"state": tree, "data": checkpoint.Json({"at": 1})}


def clash(folder):
    ocp.PyTreeCheckpointer().save(folder, {"a.b": np.ones(2), "a": {"b": np.zeros(2)}, "c": 1})
    return {"c": 1}


CHECKPOINTS = {
    **{
        f"{'ocdbt' if ocdbt else 'files'}-zarr{zarr}-{'zstd' if zstd else 'raw'}": partial(
            with_handler, use_ocdbt=ocdbt, use_zarr3=zarr == 3, use_compression=zstd
        )
        for ocdbt in (True, False)
        for zarr in (2, 3)
        for zstd in (True, False)
    },
    **{each.__name__: each for each in (v0_run, v1_path, small_chunks, v0_items, v1_items)},
    **{each.__name__: each for each in (steps, v1_steps, many_leaves, large, clash)},
    "padded_steps": partial(steps, step_prefix="checkpoint", step_format_fixed_length=6),
    "state_steps": partial(steps, lone="state"),
    **{f"tiny{zarr}": partial(tiny, use_zarr3=zarr == 3) for zarr in (2, 3)},
    "many_files": partial(many_leaves, use_ocdbt=False),
}


def write(folder, *names):
    jax.config.update("jax_num_cpu_devices", 4)
    for name in names or CHECKPOINTS:
        checkpoint.save(folder / "podslice" / name, CHECKPOINTS[name](folder / name))


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs), (ours, theirs)
        if isinstance(ours, jax.Array):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if jnp.issubdtype(ours.dtype, jax.dtypes.prng_key):
                ours, theirs = map(jax.random.key_data, (ours, theirs))
            assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
            for a, b in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
                assert np.asarray(a.data).tobytes() == np.asarray(b.data).tobytes()
        else:
            np.testing.assert_array_equal(ours, theirs)


def pytrees(folder):
    import optax
    from flax import nnx
    from flax.training.train_state import TrainState

    rule = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.1))

    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        params = {"dense": {"kernel": jax.random.normal(jax.random.key(seed), (3, 2))}}
        train = TrainState.create(apply_fn=None, params=params, tx=rule)
        return {
            "linen": train.apply_gradients(grads=params),
            "nnx": nnx.state((model, nnx.Optimizer(model, rule, wrt=nnx.Param))),
            "keys": [jax.random.key(seed), jax.random.PRNGKey(seed)],
            "rbg": jax.random.split(jax.random.key(seed, impl="rbg")),
        }

    saved, like = make(1), make(2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "v0", saved)
    v1.save(folder / "v1", saved)
    checkpoint.save(folder / "own", saved)
    for name in ("v0", "v1"):
        assert checkpoint.open(folder / name).keys() == checkpoint.open(folder / "own").keys()
        assert_same(checkpoint.restore(folder / name, like), saved)


def ranks(folder, port, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

    def sharded(step, *spec):
        tied = placed(noise(step + 1).astype(jnp.bfloat16), *spec[::-1])
        arrays = {"w": placed(noise(step), *spec), "embed": tied, "head": tied}
        return arrays | {"all": placed(noise(step + 2)), "step": step, "note": f"é{step}"}

    with ocp.CheckpointManager(folder / "v0") as manager:
        manager.save(7, args=ocp.args.PyTreeSave(sharded(7, "a", "b")))
    with v1.training.Checkpointer(folder / "v1") as checkpointer:
        checkpointer.save(7, sharded(7, "a", "b"))
    for name in ("v0", "v1"):
        assert len(list((folder / name).glob("7/*/ocdbt.process_*"))) == 2
        for spec in [("a", "b"), (None, ("b", "a")), (None, None)]:
            with checkpoint.Checkpointer(folder / name) as checkpoints:
                step, restored = checkpoints.restore(sharded(0, *spec))
            assert step == 7
            assert_same(restored, sharded(7, *spec))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    program = {"write": write, "pytrees": pytrees, "ranks": ranks}[sys.argv[1]]
    program(Path(sys.argv[2]), *sys.argv[3:])
