"""The eager context: it makes tensors, places ops and runs them."""

import logging
import reprlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from cluster.core.device_name import DeviceName
from cluster.core.dtypes import RESOURCE, Array, as_array, as_dtype
from cluster.core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
)
from cluster.eager.binding import bind
from cluster.eager.call import Call, Runner
from cluster.eager.custom_device import CustomDevice, returned
from cluster.eager.handlers import Handler, Handlers
from cluster.eager.host_in_job import HostInJob
from cluster.eager.op_queue import OpQueue
from cluster.eager.placement import Devices
from cluster.eager.pool import WORTH_A_THREAD, Pool
from cluster.eager.recorder import OpRecorder
from cluster.eager.resources import ResourceManager
from cluster.eager.routes import Route, RouteKey, find_route
from cluster.eager.tensor import Tensor
from cluster.eager.threads import BLAS, Threads
from cluster.eager.tpu import TpuAccess
from cluster.eager.user_ops import UserRow, signature_for
from cluster.eager.values import own_array
from cluster.eager.watcher import Watchers

# The collector may interrupt a thread that holds a lock the queue needs, so it cannot wait long.
_COLLECTION_WAIT_SECONDS = 1.0
_log = logging.getLogger("podslice")


class Context:
    """One host's virtual CPUs, custom devices and resources."""

    def __init__(
        self,
        cpus: int = 1,
        placement: str = "silent",
        asynchronous: bool = False,
        *,
        intra_op_threads: int = 0,
        inter_op_threads: int = 0,
        fallback: str | None = None,
        job: str = "localhost",
        task: int = 0,
        _in_job: HostInJob | None = None,
    ) -> None:
        self._devices = Devices(job, task, cpus, placement)
        self._routes: dict[RouteKey, Route] = {}
        self._closed = False
        self.revision = 0  # internal: counts changes to the handlers and the custom devices
        self.host_cpu = next(iter(self._devices.physical))
        self._in_job = _in_job or HostInJob(task)
        self.resources = ResourceManager(TpuAccess(self._in_job.tpu))
        self.recorder: OpRecorder | None = None
        self._watching: Watchers | None = None
        self._rows: dict[str, UserRow] = {}
        threads = Threads.choose(
            intra_op_threads, inter_op_threads, width=cpus if asynchronous else 1
        )
        self._intra = Pool(threads.intra, "podslice-intra-op")
        self._inter = Pool(threads.inter, "podslice-inter-op")
        self._handlers = Handlers(self.resources, self._intra, fallback)
        self._release_blas = None
        if intra_op_threads or inter_op_threads:
            BLAS.claim(threads.intra)
            self._release_blas = weakref.finalize(self, BLAS.release, threads.intra)
        if _in_job is None:  # a job's driver speaks for all hosts
            _log.info("the context has %s", threads)
        self._queue = OpQueue(self._inter) if asynchronous else None
        if self._queue is not None:
            weakref.finalize(self, self._queue.close, _COLLECTION_WAIT_SECONDS)

    @property
    def devices(self) -> list[str]:
        """The full names of the CPUs. Custom devices are found with `find_custom_device`."""
        return list(self._devices.physical)

    @property
    def intra_op_threads(self) -> int:
        return self._intra.size

    @property
    def inter_op_threads(self) -> int:
        return self._inter.size

    @property
    def handlers(self) -> list[str]:
        """The names of the op handlers, in the order in which they are tried."""
        return self._handlers.names

    def tensor(
        self, value: Any, dtype: Any = None, device: str | DeviceName | None = None
    ) -> Tensor:
        """A tensor with a copy of `value`. Python floats become float32, and ints int32."""
        dtype = None if dtype is None else as_dtype(dtype)
        if type(value) is Tensor:
            self._check_own(value)
            if dtype is None or dtype == value.dtype:
                return value if device is None else self.copy(value, device)
            device = device or value.device
        return self.adopt(own_array(value, dtype), device)

    def adopt(self, array: Array, device: str | DeviceName | None = None) -> Tensor:
        """Internal: a tensor that takes `array` uncopied. Nobody may write to its memory again."""
        array = as_array(array)
        array.setflags(write=False)
        tensor = self._on_host(array)
        return tensor if device is None else self.copy(tensor, device)

    def execute(
        self,
        name: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        device: str | DeviceName | None = None,
    ) -> list[Tensor]:
        """Run one of TensorFlow's ops, and give its outputs as a flat list."""
        if (recorder := self.recorder) is not None and recorder.is_listening():
            return recorder.execute(name, inputs, attrs, device)
        if self._watching is not None and self._watching.is_listening():
            return self._watching.execute(name, inputs, attrs, device)
        if self._closed:
            raise FailedPreconditionError(f"cannot run {name}: the context is closed")
        if type(inputs) is not list and not isinstance(inputs, (tuple, list)):
            raise InvalidArgumentError(f"{name} takes its inputs as a list, as in [x, y]")
        if attrs is not None and type(attrs) is not dict and not isinstance(attrs, Mapping):
            raise InvalidArgumentError(f"{name} takes its attributes as a dict, not {attrs!r}")

        route = values = None
        if len(inputs) == 2 and not attrs and device is None:  # the commonest form, spelled out
            x, y = inputs
            if type(x) is Tensor and type(y) is Tensor and x.context is self and y.context is self:
                route = self._routes.get((name, None, None, x.dtype, x.device, y.dtype, y.device))
                values = [x._value, y._value]
        if route is None or values is None:
            route, inputs = find_route(self, name, inputs, attrs, device)
            values = [each._value for each in inputs]

        dtypes, _, target, run = route
        if target is None:
            return run(list(inputs))
        if len(dtypes) == 1:
            return [Tensor(self, target, dtypes[0], run(values)[0])]
        return list(map(partial(Tensor, self, target), dtypes, run(values)))

    def copy(self, tensor: Tensor, device: str | DeviceName) -> Tensor:
        """`tensor` on another device. Between CPUs, a resource's handle stays where it is."""
        if (recorder := self.recorder) is not None and recorder.is_listening():
            return recorder.copy(tensor, device)
        self._check_own(tensor)
        target = self._devices.resolve(device)
        if (custom := self._devices.custom.get(target)) is not None:
            return returned(custom, "copy_to_device", custom.copy_to_device(tensor))
        if (owner := tensor._owner) is not None:
            copied = owner.copy_from_device(tensor, target)
            tensor = returned(owner, "copy_from_device", copied)
            if tensor._owner is not None:
                raise InternalError(
                    f"{type(owner).__name__}.copy_from_device gave a tensor on {tensor.device}: "
                    f"it must give one on {target}"
                )
        if tensor.device == target or tensor.dtype is RESOURCE:
            return tensor
        return Tensor(self, target, tensor.dtype, tensor._value)  # CPUs share their memory

    def add_handler(self, handler: Handler) -> None:
        """Try `handler(name, attrs)` before all others. It gives a function of arrays, or None."""
        _check_callable("a handler", handler)
        self._handlers.add(getattr(handler, "__name__", type(handler).__name__), handler)
        self._revise()

    def add_op(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        inputs: int | Sequence[Any] | None = None,
        outputs: int | Sequence[Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        gradient: Callable[..., Any] | None = None,
        stateful: bool = False,
    ) -> None:
        """Run the op `name` with `function(*arrays, **attrs)`. A new op needs `inputs`."""
        signature = signature_for(name, inputs, outputs, attrs, stateful)
        _check_callable(f"the kernel of {name}", function)
        if gradient is not None:
            _check_callable(f"the gradient of {name}", gradient)
        self._handlers.add_op(signature, function)
        if inputs is None and gradient is None:
            self._rows.pop(name, None)
        else:
            self._rows[name] = UserRow(signature, gradient)
        self._revise()

    def bind(
        self, name: str, inputs: Sequence[Any], attrs: Mapping[str, Any] | None
    ) -> tuple[Call, list[Tensor]]:
        """Internal: an op's call and its flat inputs, for the user's own ops too."""
        return bind(name, inputs, attrs, self._on_host, self._rows.get(name))

    def runner(self, call: Call, resources: ResourceManager | None = None) -> Runner:
        """Internal: a function from flat arrays to flat arrays, by the first handler to take it.

        With `resources`, it keeps its state there and not in the context.
        """
        if resources is not None:
            return self._handlers.resolve(call, resources)
        return self._handlers.find(call)

    def map_blocks(
        self, function: Callable[[Any], Any], items: Sequence[Any], nbytes: int
    ) -> list[Any]:
        """Internal: `function` of each item, side by side if `nbytes` of work each makes it pay."""
        if nbytes < WORTH_A_THREAD or len(items) < 2 or self._inter.size < 2:
            return list(map(function, items))
        return self._inter.map(function, items)

    def sync(self) -> None:
        """Wait for every queued op, and raise the first error since the last `sync`."""
        if self._queue is not None and not self._closed:
            self._queue.sync()

    def close(self) -> None:
        """Finish queued ops, log unread errors and drop all resources. Tensors stay readable."""
        self._closed = True
        if self._queue is not None:
            self._queue.close()
        self.resources.clear()
        for device in self._devices.custom.values():
            device._detach()
        self._intra.close()
        self._inter.close()
        if self._release_blas is not None:
            self._release_blas()

    def register_custom_device(self, name: str | DeviceName, device: CustomDevice) -> None:
        if not isinstance(device, CustomDevice):
            raise InvalidArgumentError(
                f"{device!r} is not a custom device: pass an instance of a CustomDevice subclass"
            )
        context = getattr(device, "context", None)
        if context is not None and (context is not self or device.name != str(name)):
            raise AlreadyExistsError(
                f"this {type(device).__name__} was already registered as {device.name}: "
                "make a new one for each name and context"
            )
        device.name, device.context = self._devices.register(name, device), self
        try:
            device._attach()
        except BaseException:
            del self._devices.custom[device.name], device.name, device.context
            raise
        self._revise()

    def find_custom_device(self, name: str | DeviceName) -> CustomDevice | None:
        full = self._devices.find_custom(name)
        return None if full is None else self._devices.custom[full]

    def clear_custom_devices(self) -> None:
        """Forget every custom device. Their tensors can still be copied out, but not used."""
        for device in self._devices.custom.values():
            device._detach()
        self._watching = None
        self._devices.clear_custom()
        self._revise()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            "a Context cannot be pickled or leave its process: pass its tensors' .numpy() instead"
        )

    def _revise(self) -> None:
        self.revision += 1
        self._routes = {}

    def _on_host(self, array: Array) -> Tensor:
        return Tensor(self, self.host_cpu, array.dtype, array)

    def _check_own(self, tensor: Tensor) -> None:
        if type(tensor) is not Tensor:
            raise InvalidArgumentError(
                f"expected a Tensor, not {type(tensor).__name__}: make one with Context.tensor"
            )
        if tensor.context is not self:
            raise InvalidArgumentError(
                f"this tensor on {tensor.device} belongs to another context: "
                "pass its .numpy() instead"
            )


def _check_callable(what: str, function: Any) -> None:
    if not callable(function):
        raise InvalidArgumentError(f"{what} must be a function, not {reprlib.repr(function)}")
