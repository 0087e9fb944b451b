"""What the driver asks of a host. Each of these is called there as `work(host, worker)`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cluster.core import boxes, wording
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from cluster.layout import Layout, Sharding
from cluster.runtime.host import Host
from cluster.runtime.worker import Worker

Work: TypeAlias = Callable[[Host, Worker], Any]
Parts: TypeAlias = dict[Box, Array]


def call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    host: Host,
    worker: Worker,
) -> Any:
    return function(worker, *args, **kwargs)


def program(host: Host, worker: Worker) -> Any:
    reference, args = host.config.program, host.config.args
    assert reference is not None
    main = host.load(reference)
    if not callable(main):
        raise InvalidArgumentError(f"the program {reference} is not a function")
    try:
        inspect.signature(main).bind(worker, **args)
    except TypeError as error:
        raise InvalidArgumentError(
            f"the launch file's args do not fit {reference}{inspect.signature(main)}: {error}"
        ) from None
    return main(worker, **args)


def checked_first(work: Callable[..., Any], *arguments: Any) -> Any:
    """Other `work`, once the checkpoints' storage has passed its check."""
    worker: Worker = arguments[-1]
    worker.checkpoints._check_at_start()
    return work(*arguments)


def put(
    name: str,
    shape: Shape,
    dtype: Any,
    sharding: Sharding,
    parts: Parts,
    host: Host,
    worker: Worker,
) -> None:
    def part(at: tuple[slice, ...]) -> Array:
        return parts[boxes.of_slices(at)]

    worker._put(name, part, shape, dtype, sharding)


def save(prefix: str, host: Host, worker: Worker) -> Any:
    if not worker.variables:
        raise FailedPreconditionError(
            f"the job has no variables, so {prefix} was left as it is. If its workers have been "
            "replaced, restore or put the variables again"
        )
    return worker.save(prefix)


def get(name: str, host: Host, worker: Worker) -> tuple[Shape, Any, Parts]:
    """The blocks whose lowest device is on this host."""
    if name not in worker.variables:
        known = wording.some(worker.variables, 10) or "none"
        raise NotFoundError(f"there is no variable {name!r}; the job has {known}")
    shards = worker.variables[name].value.payload
    parts = {
        shards.box(block): array
        for block, array in shards.blocks.items()
        if shards.layout.holder(block) in worker.mesh.local_ids
    }
    return shards.shape, shards.dtype, parts


def positions(host: Host, worker: Worker) -> Sequence[int]:
    """Those of the mesh that this host holds."""
    return worker.mesh.local_ids


def cut(array: Array, layout: Layout, devices: Sequence[int]) -> Parts:
    held = (layout.box(array.shape, block) for block in layout.blocks_on(devices))
    return {box: array[boxes.index(box)] for box in held}


def join(answers: list[tuple[Shape, Any, Parts]]) -> Array:
    shape, dtype, _ = answers[0]
    array: Array = np.empty(shape, dtype)
    filled = 0
    for *kind, parts in answers:
        if kind != [shape, dtype]:
            raise InvalidArgumentError(
                "the hosts made this variable with different shapes or dtypes"
            )
        for box, part in parts.items():
            array[boxes.index(box)] = part
            filled += part.size
    if filled != array.size:
        raise InvalidArgumentError("the hosts made this variable with different shardings")
    return array
