"""The op handlers of a context, tried in order: the user's, native kernels, then TensorFlow."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cluster.core.dtypes import Opaque, as_array, name_of
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager import splitting
from cluster.eager.call import Call, Runner
from cluster.eager.fallback import obstacle
from cluster.eager.pool import Pool
from cluster.eager.resources import ResourceManager
from cluster.eager.signature import Signature
from cluster.eager.user_ops import own_attrs

Handler: TypeAlias = Callable[[str, Mapping[str, Any]], Callable[..., Any] | None]
_MAX_CACHED_RUNNERS = 4096


class Handlers:
    """A context's op handlers. It refers to no context, so a dropped one is freed at once."""

    def __init__(self, resources: ResourceManager, intra: Pool, fallback: str | None) -> None:
        if fallback not in (None, "tf"):
            raise InvalidArgumentError(f'fallback must be "tf" or None, not {fallback!r}')
        self._runners: dict[Call, Runner] = {}
        self._resources = resources
        self._chain: list[tuple[str, Callable[[Call, ResourceManager], Runner | None]]] = [
            ("native", partial(_native, intra))
        ]
        if fallback:
            self._chain.append(("tf", _tensorflow))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._chain]

    def add(self, name: str, handler: Handler) -> None:
        self._chain = [(name, partial(_users, name, handler)), *self._chain]
        self._runners = {}

    def add_op(self, signature: Signature, function: Callable[..., Any]) -> None:
        """A handler for one op, in place of any earlier one."""

        def handler(name: str, attrs: Mapping[str, Any]) -> Callable[..., Any] | None:
            return with_attrs(function, signature, attrs) if name == signature.name else None

        label = f"op {signature.name}"
        self._chain = [each for each in self._chain if each[0] != label]
        self.add(label, handler)

    def find(self, call: Call) -> Runner:
        runners = self._runners
        if (runner := runners.get(call)) is not None:
            return runner
        runner = self.resolve(call, self._resources)
        if call.holds_arrays:
            return runner
        if len(runners) >= _MAX_CACHED_RUNNERS:
            runners.clear()
        return runners.setdefault(call, runner)

    def resolve(self, call: Call, resources: ResourceManager) -> Runner:
        for _, handler in self._chain:
            if (runner := handler(call, resources)) is not None:
                return runner
        if reason := obstacle(call.name, call):
            raise UnimplementedError(
                f"podslice has no kernel for {call.name}, and cannot run it through TensorFlow, "
                f"since {reason}: use other ops, or give it a kernel with Context.add_op"
            )
        raise UnimplementedError(
            f"podslice has no kernel for {call.name}: to run it through TensorFlow, use "
            'Context(fallback="tf"), or `context: {fallback: tf}` in the launch file; '
            "or give it a kernel with Context.add_op"
        )


def with_attrs(
    function: Callable[..., Any], signature: Signature, attrs: Mapping[str, Any]
) -> Callable[..., Any]:
    """`function`, given the attributes that it has parameters for."""
    if isinstance(function, np.ufunc):
        return function
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # written in C
        return function
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return partial(function, **own_attrs(signature, attrs))
    return partial(function, **{name: attrs[name] for name in attrs if name in parameters})


def is_users(runner: Runner) -> bool:
    """Whether one of the user's handlers took the call."""
    return isinstance(runner, partial) and runner.func is _run_users


def _native(intra: Pool, call: Call, resources: ResourceManager) -> Runner | None:
    if call.row.kernel is None:
        return None
    run = call.on_numpy(resources)
    if intra.size > 1 and splitting.can_split(call):
        split = partial(splitting.run_split, call, run, intra)
        return call.on_numpy(resources, (splitting.min_elements(call), split))
    return run


def _tensorflow(call: Call, resources: ResourceManager) -> Runner:
    from cluster.eager.tf_handler import runner_for

    return runner_for(call)


def _users(name: str, handler: Handler, call: Call, resources: ResourceManager) -> Runner | None:
    function = handler(call.name, call.attrs)
    if function is None:
        return None
    if not callable(function):
        raise InvalidArgumentError(
            f"the handler {name} gave {reprlib.repr(function)} for {call.name}: "
            "it must give a function of the op's inputs, or None to pass"
        )
    return partial(_run_users, name, function, call)


def _run_users(
    name: str, function: Callable[..., Any], call: Call, inputs: Sequence[Any]
) -> list[Any]:
    views = [each.view() if type(each) is np.ndarray else each for each in inputs]
    result = call.guarded(inputs, function, *call.group(views))
    dtypes = call.output_dtypes
    outputs = result if isinstance(result, list | tuple) else [] if result is None else [result]
    if len(outputs) != len(dtypes):
        raise InvalidArgumentError(
            f"{call.name} has {len(dtypes)} outputs, but the handler {name} gave {len(outputs)}: "
            "return an array, or a flat list of them"
        )
    owned = []
    for value, dtype in zip(outputs, dtypes, strict=True):
        if type(dtype) is not Opaque:
            value = as_array(value).copy()  # the user may write to its memory later
            value.setflags(write=False)
            if value.dtype != dtype:
                raise InvalidArgumentError(
                    f"the handler {name} gave {name_of(value.dtype)} where {call.name} has "
                    f"{name_of(dtype)}. Nothing is cast silently: convert the result"
                )
        owned.append(value)
    return owned
