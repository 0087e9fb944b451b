"""A graph that runs, and the variables and tables that it keeps between runs."""

import os
import reprlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import numpy as np

from cluster.core.device_name import DeviceName
from cluster.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from cluster.eager.context import Context
from cluster.eager.tensor import Tensor
from cluster.eager.tpu import TpuSystem
from cluster.graph.codec import decode
from cluster.graph.ir import Module
from cluster.graph.model import Graph
from cluster.graph.running.control import on_host
from cluster.graph.running.coverage import label
from cluster.graph.running.executor import Program, execute
from cluster.graph.running.feeds import Feed, find_feed, find_node, find_tensor
from cluster.graph.running.linking import Linker, SessionState, custom_device
from cluster.graph.running.plan import Plan, Planner
from cluster.graph.running.recording import as_result, is_followed, taping_context
from cluster.graph.shared_names import share_names
from cluster.graph.tpu.clusters import clusters_of, outline_clusters
from cluster.graph.verify import verify

_MAX_PLANS = 256


@dataclass(slots=True)
class _Prepared:
    """For one set of fetches and feeds, both in sorted order."""

    feeds: list[Feed]
    tensors: list[str]
    plan: Plan
    programs: dict[tuple[str | None, bool], Program] = field(default_factory=dict)


class Session:
    """Runs `graph` on `context`, or on a context of its own. `device` names a custom device."""

    def __init__(
        self, graph: Graph, context: Context | None = None, device: str | DeviceName | None = None
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(
                f"a session runs a Graph, not {reprlib.repr(graph)}: get one from graph.load"
            )
        if context is not None and not isinstance(context, Context):
            raise InvalidArgumentError(f"{reprlib.repr(context)} is not a Context")
        system = context.resources.tpu.system if context else TpuSystem()
        module = _module_of(graph, for_xla=system.has_xla)
        self._signatures = graph.signatures
        self._context, self._owns_context = context or Context(), context is None
        self._device = device
        self._planner = Planner(module)
        self._state = SessionState(module, system)
        self._lock = threading.RLock()
        self._prepared: dict[tuple[tuple[str, ...], tuple[str, ...]], _Prepared] = {}
        self._linkers: dict[bool, Linker] = {}  # by whether they record for a gradient
        self._revision: object = None
        self._closed = False
        try:
            self._choose_device([])
            self._initialize(graph)
        except BaseException:
            self.close()
            raise

    def run(
        self,
        fetches: str | Sequence[str] | Mapping[Any, str],
        feeds: Mapping[str, Any] | None = None,
    ) -> Any:
        """An array for each `node:k`, and None for each bare `node`, in the form of `fetches`.

        Under `ops.value_and_grad`, if a feed depends on a parameter, tensors replace the arrays.
        """
        if isinstance(fetches, Mapping):
            return dict(zip(fetches, self._run(list(fetches.values()), feeds), strict=True))
        if isinstance(fetches, list | tuple):
            return self._run(fetches, feeds)
        return self._run([fetches], feeds)[0]

    def call(self, signature: str, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The outputs of one of the model's signatures, by their keys."""
        fetches, feeds = signature_names(self._signatures, signature, inputs)
        absent = sorted(self._signatures[signature].inputs.keys() - _mapping(inputs).keys())
        try:
            return dict(self.run(fetches, feeds))
        except InvalidArgumentError as error:
            if not absent:
                raise
            raise InvalidArgumentError(f"{error} (the call left out the inputs {absent})") from None

    def close(self) -> None:
        """Drop all variables and tables. A context that was passed in stays open."""
        with self._lock:
            self._closed = True
            self._state.resources.clear()
            self._state.tpu.close()
            self._prepared.clear()
            self._linkers.clear()
        if self._owns_context:
            self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            "a Session cannot be pickled or leave its process: open one where it is needed"
        )

    def _initialize(self, graph: Graph) -> None:
        assets = {name: os.fsencode(path) for name, path in graph.assets.items()}
        if graph.restore is not None:
            op, filename, prefix = graph.restore
            self._run([op.partition(":")[0]], {**assets, filename: os.fsencode(prefix)})
        for name in graph.init_ops:
            self._run([name.partition(":")[0]], assets)

    def _run(self, fetches: Sequence[Any], feeds: Mapping[str, Any] | None) -> list[Any]:
        feeds = _mapping(feeds)
        for name in (*fetches, *feeds):
            if not isinstance(name, str):
                raise InvalidArgumentError(
                    f"fetches and feeds go by name, as in 'logits:0', not {reprlib.repr(name)}"
                )
        fed = tuple(sorted(feeds))
        prepared = self._prepare(tuple(sorted(set(fetches))), fed)
        arguments = [
            _take(feed, feeds[name]) for feed, name in zip(prepared.feeds, fed, strict=True)
        ]
        taping = taping_context(arguments)
        program = self._link(prepared, self._choose_device(arguments), taping is not None)
        results = dict(zip(prepared.tensors, execute(program, arguments), strict=True))
        if taping is not None:
            return [as_result(taping, results.get(name)) for name in fetches]
        return [_own(results.get(name)) for name in fetches]

    def _prepare(self, fetches: tuple[str, ...], fed: tuple[str, ...]) -> _Prepared:
        with self._lock:
            if self._closed or self._context._closed:
                what = "session" if self._closed else "session's context"
                raise FailedPreconditionError(f"the {what} is closed: open a new one")
            prepared = self._prepared.pop((fetches, fed), None) or self._plan(fetches, fed)
            self._prepared[fetches, fed] = prepared  # the least recently used comes first
            if len(self._prepared) > _MAX_PLANS:
                del self._prepared[next(iter(self._prepared))]
            return prepared

    def _plan(self, fetches: tuple[str, ...], fed: tuple[str, ...]) -> _Prepared:
        module = self._planner.module
        feeds = [find_feed(module, name) for name in fed]
        ports = [feed.port for feed in feeds]
        if len(set(ports)) < len(ports):
            twice = next(port for port in ports if ports.count(port) > 1)
            raise InvalidArgumentError(f"'{twice}' is fed twice, under two spellings")
        tensors = [name for name in fetches if ":" in name]
        runs = [find_node(module, name).name for name in fetches if ":" not in name]
        plan = self._planner.plan(ports, [find_tensor(module, name) for name in tensors], runs)
        return _Prepared(feeds, tensors, plan)

    def _link(self, prepared: _Prepared, device: str | None, records: bool) -> Program:
        with self._lock:
            if (revision := self._context.revision) != self._revision:
                self._revision = revision
                self._linkers.clear()
                for each in self._prepared.values():
                    each.programs.clear()
            if (device, records) not in prepared.programs:
                if records not in self._linkers:
                    self._linkers[records] = Linker(
                        self._planner, self._context, self._state, records
                    )
                program = self._linkers[records].link(prepared.plan, device)
                prepared.programs[device, records] = program
            return prepared.programs[device, records]

    def _choose_device(self, arguments: Sequence[Any]) -> str | None:
        """The session's device, or else that of a fed tensor."""
        tensors = [each for each in arguments if type(each) is Tensor and each._owner is not None]
        for tensor in tensors:
            self._context._check_own(tensor)
        name = self._device or (tensors[0].device if tensors else None)
        return None if name is None else custom_device(self._context, name)


def signature_names(
    signatures: Mapping[str, Any], signature: str, inputs: Mapping[str, Any] | None
) -> tuple[dict[str, str], dict[str, Any]]:
    """The tensor of each of a signature's outputs, and `inputs` by the names of their tensors."""
    if not isinstance(signature, str) or signature not in signatures:
        raise NotFoundError(
            f"the model has no signature {reprlib.repr(signature)}: "
            f"it has {sorted(signatures) or 'none, so use Session.run'}"
        )
    found, inputs = signatures[signature], _mapping(inputs)
    if unknown := [key for key in inputs if key not in list(found.inputs)]:
        raise InvalidArgumentError(
            f"signature {signature!r} has no input {unknown[0]!r}: it takes {sorted(found.inputs)}"
        )
    fetches = {key: _tensor_name(key, found.outputs[key]) for key in sorted(found.outputs)}
    feeds = {_tensor_name(key, found.inputs[key]): value for key, value in inputs.items()}
    return fetches, feeds


def _module_of(graph: Graph, for_xla: bool) -> Module:
    module = decode(graph.graph_def)
    verify(module)
    if for_xla and any(map(clusters_of, module.bodies())):
        from cluster.graph.upgrading import upgrade

        with suppress(UnimplementedError):  # the cluster then runs on NumPy, which says so
            module = decode(upgrade(graph, tpu_only=True).graph_def)
    _name_resources(module)
    outline_clusters(module)
    return module


def _name_resources(module: Module) -> None:
    share_names(module)
    for body in module.bodies():
        for node in body.nodes.values():
            # Eagerly a nameless variable goes with its handle. Here it must outlast the run.
            if node.op == "VarHandleOp" and not node.get("shared_name"):
                node.set("shared_name", label(body, node))


def _mapping(feeds: Any) -> Mapping[str, Any]:
    if feeds is not None and not isinstance(feeds, Mapping):
        raise InvalidArgumentError(f"give the inputs as a dict by name, not {reprlib.repr(feeds)}")
    return feeds or {}


def _tensor_name(key: str, info: Any) -> str:
    if not info.name:
        raise UnimplementedError(
            f"{key!r} of the signature is a sparse or composite tensor: "
            "use Session.run with the names of its parts"
        )
    return str(info.name) if ":" in info.name else f"{info.name}:0"


def _take(feed: Feed, value: Any) -> Any:
    taken = feed.take(value)
    if not is_followed(value):
        return taken
    return value if value.dtype == feed.dtype else value.astype(feed.dtype)


def _own(value: Any) -> Any:
    value = on_host(value)
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value
