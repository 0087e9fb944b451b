"""Pytrees in checkpoints. Tests that need several hosts share one job of 2 hosts of 2 devices."""

import dataclasses
import itertools
import json
import runpy
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cluster import checkpoint, errors, ops, start
from cluster.checkpoint.distributed import save_task

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
W = np.arange(96, dtype=np.float32).reshape(8, 12)


@pytest.fixture(scope="module")
def job(podslice_ray, tmp_path_factory):
    config = {
        "backend": "jax",
        "hosts": 2,
        "devices_per_host": 2,
        "mesh": {"data": 2, "model": 2},
        "checkpoints": {"directory": str(tmp_path_factory.mktemp("run"))},
    }
    with start(config) as job:
        yield job


def placed(value, sharding):
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def assert_holds(array, value):
    assert (array.shape, array.dtype) == (value.shape, value.dtype)
    for shard in array.addressable_shards:
        assert np.array_equal(shard.data, value[shard.index])


def test_hosts_and_devices_count_as_in_jax(job):
    def look(worker):
        owners = [device.process_index for device in worker.jax_mesh.devices.flat]
        return jax.process_index(), owners, dict(worker.jax_mesh.shape)

    assert job.run(look) == [(i, [0, 0, 1, 1], {"data": 2, "model": 2}) for i in range(2)]
    assert job.topology == job.config.topology


def test_any_sharding_restores_into_any_other(job, tmp_path):
    def cross(worker):
        mesh, devices = worker.jax_mesh, worker.jax_mesh.devices.ravel()
        plain = [P(), P("data"), P(None, "model"), P("model", "data"), P(("data", "model"))]
        direct = [NamedSharding(mesh, spec) for spec in plain]
        direct.append(NamedSharding(Mesh(devices, "all"), P(None, "all")))
        staged = [
            NamedSharding(mesh, P(("model", "data"))),
            NamedSharding(Mesh(devices[[3, 0, 2, 1]], "all"), P("all")),
        ]
        every = direct + staged
        pairs = dict(enumerate(itertools.product(every, every)))
        worker.save(tmp_path / "c", {i: placed(W + i, a) for i, (a, _) in pairs.items()})
        like = {
            i: jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=b) for i, (_, b) in pairs.items()
        }
        for i, array in worker.restore(tmp_path / "c", like).items():
            assert array.sharding == pairs[i][1]
            assert_holds(array, W + i)

    job.run(cross)
    with checkpoint.open(tmp_path / "c") as stored:
        assert all(np.array_equal(stored.read(str(i)), W + i) for i in range(64))
        # Each was written as the devices held it, and none was gathered.
        assert [len(stored.pieces(str(8 * i))) for i in range(8)] == [1, 2, 2, 4, 4, 4, 4, 4]


def test_every_kind_of_leaf_comes_back_as_it_was(job, tmp_path):
    def round_trip(worker):
        import optax

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class State:
            params: dict
            optimizer: tuple
            others: dict
            note: str = dataclasses.field(metadata={"static": True})

        rows = NamedSharding(worker.jax_mesh, P("data"))

        def make(n):
            params = {"w": placed((W + n).astype(jnp.bfloat16), rows)}
            moments, *rest = optax.adam(0.1).init(params)
            others = {
                "key": jax.random.key(n, impl="rbg"),
                "keys": jax.jit(jax.random.split, out_shardings=rows)(jax.random.key(n)),
                "weak": jnp.asarray(n + 0.5),
                "one_device": jax.device_put(W + n, jax.local_devices()[1]),
                "empty": placed(W[:, :0], rows),
                "wide": np.array([2**40 + n]),
                "cursor": n,
            }
            return State(params, (moments._replace(count=moments.count + n), *rest), others, "kept")

        saved = make(7)
        worker.save(tmp_path / "c", saved)
        restored = worker.restore(tmp_path / "c", make(0))
        assert jax.tree.structure(restored) == jax.tree.structure(saved)
        for got, want in zip(jax.tree.leaves(restored), jax.tree.leaves(saved), strict=True):
            assert type(got) is type(want)
            if not isinstance(want, jax.Array):
                assert got == want
                continue
            assert (got.aval, got.committed) == (want.aval, want.committed)
            assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
            if jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
                got, want = map(jax.random.key_data, (got, want))
            for ours, theirs in zip(got.addressable_shards, want.addressable_shards, strict=True):
                assert np.array_equal(ours.data, theirs.data)

    job.run(round_trip)
    with checkpoint.open(tmp_path / "c") as stored:
        assert {"params/w", "optimizer/0/count", "optimizer/0/mu/w"} < set(stored.keys())
        assert stored.read("others/wide").tolist() == [2**40 + 7]


def test_refusals_name_the_leaf(job, tmp_path):
    def refused(worker):
        mesh, path = worker.jax_mesh, tmp_path / "c"
        worker.save(path, {"odd": W[:3], "wide": np.arange(4)})
        gone = placed(W, NamedSharding(mesh, P("data")))
        gone.delete()
        odd = jax.ShapeDtypeStruct((3, 12), W.dtype, sharding=NamedSharding(mesh, P("data")))
        attempts = {
            "'odd'.*'data'": lambda: worker.restore(path, {"odd": odd}),
            "'odd'.*axis 'model'": lambda: worker.restore(path, sharding={"odd": ("model",)}),
            "'v'.*axis 'data'": lambda: worker.variable("v", W[:3], ("data",)),
            "'wide'.*int64": lambda: worker.restore(
                path, {"wide": jax.ShapeDtypeStruct((4,), "i8")}
            ),
            "'gone'.*donated": lambda: worker.save(path, {"gone": gone}),
            "'odd'.*no values": lambda: worker.save(path, {"odd": odd}),
            "'own' has different": lambda: worker.save(path, {"own": jnp.int32(worker.index)}),
        }
        for message, attempt in attempts.items():
            with pytest.raises(errors.InvalidArgumentError, match=message):
                attempt()
        assert not {"odd", "wide"} & set(worker.variables)

    job.run(refused)


def test_checkpoints_pass_between_the_backends(job, thread_job, tmp_path):
    values = {"w": W[:7], "wide": np.arange(6) + 2**40, "half": W.astype(jnp.bfloat16)}
    numpy_job = thread_job(hosts=3)
    for name, value in values.items():
        numpy_job.put(name, value, ("x",))
    numpy_job.save(tmp_path / "numpy")
    job.restore(tmp_path / "numpy", "auto")
    assert job.run(lambda worker: worker.variables["w"].layout.sharding)[0] == (None, "data")
    values["put"] = W.astype(np.float64) / 7
    job.put("put", values["put"], ("model", "data"))
    job.save(tmp_path / "jax")
    other = thread_job(hosts=2)
    other.restore(tmp_path / "jax", "auto")
    for (name, value), holder in itertools.product(values.items(), (job, other)):
        np.testing.assert_array_equal(holder.get(name), value, strict=True)


def test_the_example_learns_stops_and_resumes_bit_for_bit(job, tmp_path):
    from safetensors.numpy import save_file

    config = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 4}
    shapes = runpy.run_path(EXAMPLES / "gpt2_jax.py")["shapes"](config)
    draw = np.random.default_rng(0).standard_normal
    save_file({n: draw(s, np.float32) for n, s in shapes.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "text").write_text("abcd" * 20)
    model = {"type": "BPE", "vocab": dict(zip("abcd", range(4), strict=True)), "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))

    def train(worker, folder, stop_at=None):
        sys.path.insert(0, str(EXAMPLES))
        import finetune_jax

        calls = itertools.count(1)
        with (
            checkpoint.Checkpointer(folder, group=worker) as own,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(worker, "should_stop", lambda: next(calls) == stop_at)
            patch.setattr(type(worker), "checkpoints", own)
            return finetune_jax.main(worker, tmp_path, tmp_path / "text", 3, 4, 8, 0.05, 100)

    directory = tmp_path / "run"
    whole, same = job.run(train, tmp_path / "undisturbed")
    assert whole == same
    assert whole[-1] < 0.9 * whole[0]
    assert job.run(train, directory, 1)[0] == whole[:1]
    assert job.run(train, directory)[0] == whole[1:]
    with checkpoint.open(directory) as ours, checkpoint.open(tmp_path / "undisturbed") as theirs:
        assert all(np.array_equal(ours.read(name), theirs.read(name)) for name in theirs.keys())  # noqa: SIM118


def test_results_reach_the_driver_as_numpy_unless_they_span_hosts(job):
    def give(worker, spec):
        return {"w": placed(W, NamedSharding(worker.jax_mesh, spec))}

    for result in job.run(give, P()):
        assert type(result["w"]) is np.ndarray
        assert np.array_equal(result["w"], W)
    with pytest.raises(errors.InvalidArgumentError, match=r"'w'.*split over several hosts"):
        job.run(give, P("data"))


def test_hosts_that_ran_different_ops_save_nothing(job, tmp_path):
    def disagree(worker):
        x = worker.distribute(W, ("data",))
        reductions = [ops.sum, ops.max]
        for reduce in reductions:  # from now on, neither is compared before it runs
            reduce(x)
        worker.save(tmp_path / "c", {"wrong": reductions[worker.index](x)})

    with pytest.raises(errors.Error, match=r"(?s)save\(\).*digest"):
        job.run(disagree)
    assert not list(tmp_path.iterdir())


def test_hosts_that_ran_different_ops_return_nothing(job):
    def disagree(worker):
        x = worker.distribute(W, ("data",))
        reductions = [ops.min, ops.max]  # XLA pairs their collectives one for one
        for reduce in reductions:
            reduce(x)
        return float(reductions[worker.index](x))

    with pytest.raises(errors.FailedPreconditionError, match="hosts 0 and 1 ran different ops"):
        job.run(disagree)


def test_a_background_save_outlives_donation(thread_job, tmp_path, monkeypatch):
    donated, write = threading.Event(), save_task.write_parts
    monkeypatch.setattr(save_task, "write_parts", lambda *args: donated.wait(30) and write(*args))

    def train(worker):
        step = jax.jit(lambda x: x + 1, donate_argnums=0)
        first = step(jnp.zeros(1 << 16))
        saving = worker.checkpoints.save(1, {"x": first})
        step(step(first)).block_until_ready()
        assert first.is_deleted()
        donated.set()
        saving.result()

    thread_job(backend="jax", checkpoints={"directory": str(tmp_path)}).run(train)
    with checkpoint.open(tmp_path) as stored:
        assert (stored.read("x") == 1).all()


def test_every_spec_on_a_mesh_of_three_axes_is_saved_as_it_lies(run_python):
    run_python("""
        import itertools
        import jax
        import numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from cluster import checkpoint, start

        def check(worker):
            devices, state = worker.jax_mesh.devices.ravel(), []
            value = np.arange(24 * 12, dtype=np.float32).reshape(24, 12)
            entries = [None, *"abc", *itertools.permutations("abc", 2), tuple("abc")]
            for sizes in [(2, 3, 2), (3, 2, 2), (4, 1, 3)]:
                mesh = Mesh(devices.reshape(sizes), tuple("abc"))
                for spec in itertools.product(entries, entries):
                    if not set(spec[0] or ()) & set(spec[1] or ()):
                        state += [jax.device_put(value, NamedSharding(mesh, PartitionSpec(*spec)))]
            stored = checkpoint.open(worker.save("ckpt", state))
            for number, array in enumerate(worker.restore("ckpt", state[::-1])):
                assert array.sharding == state[~number].sharding
                assert (np.asarray(array) == value).all()
                assert (stored.read(str(number)) == value).all()
            return len(state)

        config = {"backend": "jax", "devices_per_host": 12, "mesh": {"x": 2, "y": 6}}
        with start(config, in_process=True) as job:
            assert job.run(check)[0] > 60
    """)
