"""Tensors, placement, custom devices and resources."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cluster.core import errors
from cluster.eager import Context, CustomDevice
from cluster.eager.op_queue import MAX_QUEUED_OPS
from cluster.eager.resources import ResourceManager

BOX = "/job:localhost/replica:0/task:0/device:BOX:0"
FLOAT = {"dtype": "float32"}


class Box(CustomDevice):
    """Holds CPU tensors, and runs each op on them through the context."""

    def copy_to_device(self, tensor):
        return self.wrap(tensor, shape=tensor.shape, dtype=tensor.dtype)

    def copy_from_device(self, tensor, target_name):
        return tensor.payload

    def execute(self, op):
        inputs = [each.payload if each.device == self.name else each for each in op.inputs]
        return list(map(self.copy_to_device, self.context.execute(op.name, inputs, op.attrs)))


def boxed(device=None, **options):
    ctx = Context(**options)
    ctx.register_custom_device(BOX, device or Box())
    return ctx


def variable(ctx, device=None, **attrs):
    return ctx.execute("VarHandleOp", [], {**FLOAT, "shape": [], **attrs}, device)[0]


def test_names_follow_the_job_and_task():
    ctx = Context(2, job="lm", task=3)
    assert ctx.devices == [ctx.host_cpu, "/job:lm/replica:0/task:3/device:CPU:1"]


@pytest.mark.parametrize("options", [{"cpus": 0}, {"placement": "loud"}, {"job": "tiny-lm"}])
def test_bad_options_are_refused(options):
    with pytest.raises(errors.InvalidArgumentError):
        Context(**options)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, np.int32),
        ([1, 2**40], np.int64),
        ([1, 0.5], np.float32),
        ([], np.float32),
        (True, bool),
        ("é", object),
        (np.float64(1), np.float64),
        ([np.int8([1])], np.int8),
        (np.ones(1, ">f4"), np.float32),
    ],
)
def test_dtype_of_a_new_tensor(value, dtype):
    tensor = Context().tensor(value)
    assert tensor.dtype == tensor.numpy().dtype == dtype


def test_tensor_never_changes():
    ctx, source = Context(), np.float32([1, 2])
    tensors = [ctx.tensor(source), *ctx.execute("Identity", [source])]
    tensors += ctx.execute("Const", [], {"value": source, **FLOAT})
    tensors += ctx.execute("Mul", [source, 1])
    source[:] = 9
    for tensor in tensors:
        with pytest.raises(ValueError, match="WRITEABLE"):
            tensor.numpy().setflags(write=True)
        np.array(tensor)[:] = 9
        assert np.asarray(tensor).tolist() == [1, 2]


def test_adopt_does_not_copy():
    array = np.ones(3)
    assert np.shares_memory(Context().adopt(array).numpy(), array)
    assert not array.flags.writeable


def test_only_one_element_is_a_python_number():
    ctx = Context()
    assert (float(ctx.tensor([2.5])), int(ctx.tensor(3)), bool(ctx.tensor(0))) == (2.5, 3, False)
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \(2,\)"):
        bool(ctx.tensor([1, 2]))


@pytest.mark.parametrize(
    "misuse",
    [
        pickle.dumps,
        lambda tensor: pickle.dumps(tensor.context),
        lambda tensor: Context().tensor(tensor),
        lambda tensor: Context().copy(tensor, "CPU:0"),
        lambda tensor: Context().execute("Identity", [tensor]),
        lambda tensor: Context().execute("IdentityN", [[tensor]]),
    ],
)
def test_tensor_stays_in_its_context(misuse):
    tensor = Context().tensor(1)
    assert copy.deepcopy([tensor])[0] is tensor
    with pytest.raises(errors.InvalidArgumentError, match=r"\.numpy\(\)"):
        misuse(tensor)


def test_closed_context_runs_nothing_but_its_tensors_stay_readable():
    ctx = boxed()
    tensor = ctx.tensor(4, device="BOX:0")
    ctx.close()
    assert int(tensor) == 4
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        ctx.execute("Identity", [1])


def test_policy_concerns_only_tensors_on_other_cpus():
    ctx = boxed(cpus=2, placement="explicit")
    held = ctx.tensor(1.0, device=BOX)
    outputs = ctx.execute("IdentityN", [held, np.float32(2), 3], device="CPU:1")
    assert [output.device for output in outputs] == [ctx.devices[1]] * 3
    with pytest.raises(errors.InvalidArgumentError, match=r"Context\.copy"):
        ctx.execute("IdentityN", [[ctx.tensor(1)]], device="CPU:1")


@pytest.mark.parametrize("policy", ["explicit", "silent_for_int32"])
def test_inputs_leave_a_custom_device_before_the_policy_refuses(policy):
    copies = []

    class Counting(Box):
        def copy_from_device(self, tensor, target_name):
            copies.append((float(tensor.payload), target_name))
            return tensor.payload

    ctx = boxed(Counting(), cpus=2, placement=policy)
    inputs = [ctx.tensor(0.0), ctx.tensor(1.0, device=BOX), ctx.tensor(2.0, device=BOX)]
    with pytest.raises(errors.InvalidArgumentError, match=policy):
        ctx.execute("AddN", inputs, device="CPU:1")
    assert copies == [(1, ctx.devices[1]), (2, ctx.devices[1])]


def test_policy_warning_points_at_the_caller():
    ctx = Context(2, "warn")
    with pytest.warns(UserWarning, match="Identity") as caught:
        ctx.execute("Identity", [ctx.tensor(1)], device="CPU:1")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("asynchronous", [False, True])
def test_custom_device_calls_back_into_its_context(asynchronous):
    ctx = boxed(asynchronous=asynchronous)
    [total] = ctx.execute("Const", [], {"value": 0, **FLOAT}, "/device:BOX:0")
    for _ in range(2 * MAX_QUEUED_OPS):
        [total] = ctx.execute("AddV2", [1, total])
    assert (total.device, float(total)) == (BOX, 2 * MAX_QUEUED_OPS)


def test_resource_on_a_custom_device_pins_its_ops():
    ctx = boxed(cpus=2)
    handle = variable(ctx, "BOX:0")
    ctx.execute("AssignVariableOp", [handle, 5], FLOAT)
    [value] = ctx.execute("ReadVariableOp", [handle], FLOAT, "CPU:1")
    assert (value.device, float(value)) == (BOX, 5)


def test_two_custom_devices_do_not_mix():
    ctx = boxed()
    ctx.register_custom_device(BOX.replace("BOX:0", "BOX:1"), Box())
    with pytest.raises(errors.InvalidArgumentError, match="two custom devices"):
        ctx.execute("Mul", [ctx.tensor(1, device=f"BOX:{index}") for index in (0, 1)])


def test_repr_and_layout_ask_nothing_of_the_device():
    class Sharded:
        layout = "by rows"

    device = CustomDevice()
    ctx = boxed(device)
    tensor = device.wrap(Sharded(), shape=[4, 2], dtype="int8")
    assert repr(tensor) == f"Tensor(shape=(4, 2), dtype=int8, device={BOX!r}, layout=by rows)"
    assert (tensor.layout, tensor.ndim, ctx.tensor(1).layout) == ("by rows", 2, None)
    with pytest.raises(errors.UnimplementedError, match="copy_from_device"):
        tensor.numpy()


def test_cleared_device_is_gone_but_its_tensors_can_be_saved():
    ctx = boxed()
    old = ctx.tensor(7, device="BOX:0")
    ctx.clear_custom_devices()
    assert ctx.find_custom_device("BOX:0") is None
    with pytest.raises(errors.InvalidArgumentError, match="no device matches"):
        ctx.tensor(1, device="BOX:0")
    ctx.register_custom_device(BOX, successor := Box())
    assert ctx.find_custom_device("BOX:0") is successor
    with pytest.raises(errors.FailedPreconditionError, match="cleared"):
        ctx.execute("Identity", [old])
    assert int(old) == 7


def test_device_serves_one_context():
    boxed(device := Box())
    with pytest.raises(errors.AlreadyExistsError):
        boxed(device)


@pytest.mark.parametrize(
    ("method", "result"),
    [
        ("copy_to_device", lambda tensor: tensor.numpy()),
        ("copy_from_device", lambda tensor, target: tensor),
        ("execute", lambda op: op.inputs[0]),
        ("execute", lambda op: []),
    ],
)
def test_wrong_result_of_a_custom_device_names_the_method(method, result):
    ctx = boxed(device := Box())
    setattr(device, method, result)
    with pytest.raises(errors.InternalError, match=f"Box.{method}"):
        ctx.execute("Identity", [ctx.tensor(1, device=BOX)])[0].numpy()


def test_life_of_a_variable():
    ctx = Context(2)
    handle = variable(ctx, "CPU:1", container="c", shared_name="v")
    assert not ctx.execute("VarIsInitializedOp", [handle])[0]
    ctx.execute("AssignVariableOp", [handle, 1], FLOAT)
    [before] = ctx.execute("ReadVariableOp", [ctx.copy(handle, "CPU:0")], FLOAT)
    ctx.execute("AssignVariableOp", [variable(ctx, container="c", shared_name="v"), 2], FLOAT)
    for value, attrs in [(np.int32(3), {}), ([3.0], {"validate_shape": True})]:
        with pytest.raises(errors.InvalidArgumentError, match="variable 'v'"):
            ctx.execute("AssignVariableOp", [handle, value], attrs)
    [after] = ctx.execute("ReadVariableOp", [handle], FLOAT)
    assert (before.device, float(before), float(after)) == (ctx.devices[1], 1, 2)
    assert ctx.execute("VarIsInitializedOp", [handle])[0]
    ctx.execute("DestroyResourceOp", [handle])
    with pytest.raises(errors.FailedPreconditionError, match="assign to it first"):
        ctx.execute("ReadVariableOp", [handle], FLOAT)
    with pytest.raises(errors.NotFoundError):
        ctx.execute("DestroyResourceOp", [handle], {"ignore_lookup_error": False})


def test_unnamed_variable_is_its_own_and_goes_with_its_handle():
    ctx = Context()
    handle = variable(ctx)
    ctx.execute("AssignVariableOp", [handle, 1], FLOAT)
    assert not ctx.execute("VarIsInitializedOp", [variable(ctx)])[0]
    value = weakref.ref(ctx.execute("ReadVariableOp", [handle], FLOAT)[0].payload)
    assert value() is not None
    del handle
    assert value() is None


def test_containers_keep_resources_apart():
    resources = ResourceManager()
    resources.create("a", "x", 1)
    resources.create("", "x", 2)
    with pytest.raises(errors.AlreadyExistsError):
        resources.create("a", "x", 3)
    resources.clear("")
    assert resources.lookup("a", "x") == 1
    with pytest.raises(errors.NotFoundError):
        resources.lookup("", "x")
    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: resources.lookup_or_create("", "x", object), range(16)))
    assert len(found) == 1
