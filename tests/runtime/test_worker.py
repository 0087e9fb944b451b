import numpy as np
import pytest

from cluster import errors

GRID = np.arange(30, dtype=np.int32).reshape(5, 6)
DEVICE = """
from cluster import CustomDevice

class Twice(CustomDevice):
    def copy_to_device(self, tensor):
        return self.wrap(2 * tensor.numpy(), shape=tensor.shape, dtype=tensor.dtype)

    def copy_from_device(self, tensor, target_name):
        return self.context.tensor(tensor.payload, device=target_name)

    def execute(self, op):
        raise NotImplementedError
"""


def test_each_host_has_a_context_with_the_mesh_and_the_users_devices(thread_job, tmp_path):
    (tmp_path / "twice_device.py").write_text(DEVICE)
    job = thread_job(
        name="tiny-lm",
        hosts=2,
        context={"cpus": 2},
        custom_devices={"TWICE": f"{tmp_path}/twice_device.py:Twice"},
    )

    def program(worker):
        context = worker.context
        doubled = context.copy(context.tensor(3), "/device:TWICE:0")
        return context.devices[1], worker.distribute(GRID).device, int(doubled)

    host = "/job:tiny_lm/replica:0/task:1/device:"
    assert job.run(program)[1] == (f"{host}CPU:1", f"{host}MESH:0", 6)


def test_a_function_is_asked_only_for_this_hosts_distinct_blocks(thread_job):
    def program(worker):
        asked = []
        worker.variable(
            "w", lambda at: asked.append(at[0]) or GRID[at], ("a",), shape=(5, 6), dtype="int32"
        )
        return asked

    job = thread_job(hosts=2, devices_per_host=2, mesh={"a": 2, "b": 2})
    assert job.run(program) == [[slice(0, 3)], [slice(3, 5)]]
    np.testing.assert_array_equal(job.get("w"), GRID)


def test_a_tensor_never_changes(thread_job):
    def program(worker):
        source = GRID.copy()
        w = worker.variable("w", source, ("x",))
        before, source[:] = w.value, 0
        w.assign(-GRID)
        assert not worker.distribute(GRID).numpy().flags.writeable
        return before.numpy().tolist()

    assert thread_job(hosts=2).run(program) == [GRID.tolist()] * 2


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda w: w.variables["w"].assign(GRID * 1.0), "InvalidArgumentError", "float64"),
        (lambda w: w.variables["w"].assign(GRID[1:]), "InvalidArgumentError", r"\[4, 6\]"),
        (lambda w: [w.variable("v", 0) for _ in "12"], "AlreadyExistsError", "'v'"),
        (lambda w: w.variable("v", np.zeros), "InvalidArgumentError", "give shape and dtype"),
        (lambda w: w.checkpoints.save(1), "FailedPreconditionError", "no checkpoint directory"),
        (lambda w: w.distribute_local([w.index], ()), "InvalidArgumentError", "different parts"),
        (
            lambda w: w.distribute_local(GRID[: 1 + 2 * w.index], ("x",)),
            "InvalidArgumentError",
            "ceil",
        ),
    ],
)
def test_mistakes_are_named(thread_job, mistake, error, message):
    job = thread_job(hosts=2)
    job.put("w", GRID, ("x",))
    with pytest.raises(getattr(errors, error), match=message):
        job.run(mistake)


def test_local_parts_join_into_one_tensor(thread_job):
    def program(worker):
        mine = GRID[4:] if worker.index else GRID[:4]
        return worker.distribute_local(mine, ("x",)).numpy().tolist()

    assert thread_job(hosts=2, devices_per_host=2).run(program) == [GRID.tolist()] * 2
