"""Tensor lists, TensorArrays, stacks and optionals during a trace."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from cluster.core.dtypes import VARIANT
from cluster.core.errors import InvalidArgumentError
from cluster.eager.call import Call
from cluster.eager.kernels._elements import PartialShape, is_known, merge_shapes, require_dtype
from cluster.eager.kernels._indexing import read_int, require_rank
from cluster.graph.tracing.special import TracedNode
from cluster.graph.tracing.values import (
    Buffer,
    Maybe,
    Pile,
    Refused,
    ResourceKey,
    UntraceableError,
    agree,
    blank,
    is_array,
    is_traced,
    known,
    namespace,
    require_holdable,
)

MAX_CONDITIONAL_PUSHES = 256  # each costs as much as all those before it
_FLOW = np.zeros((), np.float32)


def _shape(value: Any) -> PartialShape:
    """An element shape is only a hint, so one that is not known says nothing."""
    return None if is_traced(value) or not value.ndim else tuple(value.tolist())


def _reserved(size: Any, dtype: Any, shape: PartialShape) -> Buffer:
    require_holdable(dtype)
    if (length := read_int(known(size, "size"), "size")) < 0:
        raise InvalidArgumentError(f"the size cannot be negative, but is {length}")
    return Buffer(None, length, dtype, shape)


def _stacked(held: Any, hint: PartialShape = None) -> Any:
    if isinstance(held, Pile) and held.items:
        known(held.count, "length")
        if not all(hasattr(each, "ndim") for each in held.items):
            raise UntraceableError("its list holds values that are not arrays")
        reduce(merge_shapes, (each.shape for each in held.items), hint)
        return namespace(*held.items).stack(held.items)
    shape = merge_shapes(_buffer(held).element_shape, hint)
    if held.data is not None:
        return held.data
    if shape is None or not is_known(shape):
        raise UntraceableError("no element has a shape yet. Give all of element_shape")
    return blank((held.length, *shape), held.dtype)


def _buffer(held: Any) -> Buffer:
    if not isinstance(held, Buffer):
        raise UntraceableError("its list has no fixed length. Reserve one")
    return held


def _length(held: Any) -> Any:
    return held.count if isinstance(held, Pile) else np.array(_buffer(held).length, np.int32)


def _read(traced: TracedNode, held: Any, indices: Any, hint: PartialShape = None) -> Any:
    data = _stacked(held, hint)
    traced.check_range(indices, 0, len(data))
    if not len(data):
        return blank((*indices.shape, *data.shape[1:]), data.dtype)
    xp = namespace(data, indices)
    return xp.asarray(xp.asarray(data)[indices])


def _write(
    traced: TracedNode, held: Any, indices: Any, rows: Any, grows: bool, adds: bool = False
) -> Any:
    """`indices` is a scalar with one element, or a vector with one for each row."""
    require_dtype(_buffer(held).dtype, rows.dtype)
    if rows.shape[: indices.ndim] != indices.shape:
        raise InvalidArgumentError(f"{indices.size} indices do not fit the shape {rows.shape}")
    shape = rows.shape[indices.ndim :]
    if held.data is not None and held.element_shape != shape:
        raise UntraceableError(f"its elements have the shapes {held.element_shape} and {shape}")
    data = _stacked(held, shape)
    if grows and (more := int(known(indices, "index").max(initial=-1)) + 1 - len(data)) > 0:
        data = namespace(data).concatenate([data, blank((more, *shape), data.dtype)])
    traced.check_range(indices, 0, len(data))
    if not len(data):
        return held.holding(data)
    if namespace(data, indices, rows) is jnp:
        places = jnp.asarray(data).at[indices]
        return held.holding(places.add(rows) if adds else places.set(rows))
    data = data.copy()
    if adds:
        np.add.at(data, indices, rows)
    else:
        data[indices] = rows
    return held.holding(data)


def _from_tensor(traced: TracedNode, tensor: Any, shape: Any) -> Any:
    require_rank(tensor, "tensor", 1)
    return Buffer(tensor, len(tensor), tensor.dtype, merge_shapes(_shape(shape), tensor.shape[1:]))


def _scatter(traced: TracedNode, tensor: Any, indices: Any, shape: Any, size: Any = None) -> Any:
    grows = size is None or known(size, "num_elements") == -1
    held = _reserved(np.array(0) if grows else size, tensor.dtype, _shape(shape))
    return _write(traced, held, indices, tensor, grows)


def _set_item(traced: TracedNode, held: Any, index: Any, item: Any) -> Any:
    grows = traced.call.attrs["resize_if_index_out_of_bounds"]
    return _write(traced, held, index.reshape(()), item, grows)


def _joined(data: Any) -> list[Any]:
    require_rank(data, "the stacked elements", 2)
    count, rows, *rest = data.shape
    return [data.reshape(count * rows, *rest), np.full(count, rows, np.int64)]


def _push(traced: TracedNode, held: Any, item: Any) -> Any:
    if isinstance(held, Refused):
        return held
    pile = _pile(held)
    if not is_traced(pile.count):
        return Pile.of(*pile.items, item)
    items = pile.items
    if not _are_alike(*items, item):
        items = tuple(jnp.where(pile.count == at, item, old) for at, old in enumerate(items))
    return Pile((*items, item), pile.count + 1)


def _are_alike(*items: Any) -> bool:
    """Whether the items of a pile whose count is traced are one known value, as shapes are."""
    if len(items) > MAX_CONDITIONAL_PUSHES:
        raise UntraceableError(f"branches push over {MAX_CONDITIONAL_PUSHES} values on its stack")
    if agree(items):
        return True
    if not all(map(is_array, items)) or len({each.shape for each in items}) > 1:
        raise UntraceableError("branches push values of different shapes on its stack")
    require_holdable(items[0].dtype)
    return False


def _pile(held: Any) -> Pile:
    if isinstance(held, Pile):
        return held
    data = _stacked(held)
    return Pile.of(*(data[at, ...] for at in range(len(data))))


def _pop(traced: TracedNode, held: Any, *shape: Any) -> list[Any]:
    pile = _pile(held)
    if not (items := pile.items):
        raise InvalidArgumentError("there is nothing to pop")
    if not is_traced(pile.count):
        return [Pile.of(*items[:-1]), items[-1]]
    traced.check(pile.count > 0, "there is nothing to pop")
    top = pile.count - 1
    return [Pile(items, top), items[0] if _are_alike(*items) else jnp.stack(items)[top]]


def _get_value(traced: TracedNode, optional: Any) -> list[Any]:
    if not isinstance(optional, Maybe) or optional.components is None:
        raise UntraceableError("its optional has no value")
    return list(optional.components)


def _add(traced: TracedNode, *lists: Any) -> Any:
    if len({_buffer(each).length for each in lists}) > 1:
        raise InvalidArgumentError("cannot add lists of different lengths")
    written = [each.data for each in lists if each.data is not None]
    return lists[0].holding(sum(written[1:], written[0])) if written else lists[0]


def _element_shape(traced: TracedNode, held: Any) -> Any:
    shape = _buffer(held).element_shape
    return np.array(-1 if shape is None else shape, traced.call.attrs["shape_type"])


# A rule gives its one output, or a list of several.
_VARIANTS: dict[str, Callable[..., Any]] = {
    "AddN": _add,
    "EmptyTensorList": lambda traced, shape, capacity: Pile.of(),
    "OptionalFromValue": lambda traced, *components: Maybe(components),
    "OptionalGetValue": _get_value,
    "OptionalNone": lambda traced: Maybe(None),
    "TensorListConcat": lambda traced, held: _joined(_stacked(held)),
    "TensorListConcatV2": lambda traced, held, shape, leading: _joined(_stacked(held)),
    "TensorListElementShape": _element_shape,
    "TensorListFromTensor": _from_tensor,
    "TensorListGather": lambda traced, held, at, shape: _read(traced, held, at, _shape(shape)),
    "TensorListGetItem": lambda traced, held, at, shape: _read(
        traced, held, at.reshape(()), _shape(shape)
    ),
    "TensorListLength": lambda traced, held: _length(held),
    "TensorListPopBack": _pop,
    "TensorListPushBack": _push,
    "TensorListReserve": lambda traced, shape, size: _reserved(
        size, traced.call.attrs["element_dtype"], _shape(shape)
    ),
    "TensorListScatter": _scatter,
    "TensorListScatterIntoExistingList": lambda traced, held, rows, at: _write(
        traced, held, at, rows, grows=not is_traced(at)
    ),
    "TensorListScatterV2": _scatter,
    "TensorListSetItem": _set_item,
    "TensorListStack": lambda traced, held, shape: _stacked(held, _shape(shape)),
    "ZerosLike": lambda traced, held: replace(_buffer(held), data=None),
}
CARRIERS = ("OptionalFromValue", "TensorListPushBack")  # they hold a refused value, unread


def takes(call: Call) -> bool:
    return any(dtype is VARIANT for dtype in (*call.input_dtypes, *call.output_dtypes))


def run(traced: TracedNode, inputs: list[Any]) -> list[Any]:
    if traced.call.name not in _VARIANTS:
        raise UntraceableError("it has no form for lists of fixed shape. Use graph.Session")
    result = _VARIANTS[traced.call.name](traced, *inputs)
    return result if isinstance(result, list) else [result]


def _new_array(traced: TracedNode, size: Any) -> list[Any]:
    attrs = traced.call.attrs
    empty = _reserved(size, attrs["dtype"], attrs["element_shape"])
    return [_new(traced, ResourceKey(object(), empty, attrs["dynamic_size"])), _FLOW]


def _new(traced: TracedNode, key: ResourceKey) -> ResourceKey:
    traced.tracer.state.setdefault(key, key.blank)
    return key


def _gradient(traced: TracedNode, key: ResourceKey, held: Any, flow: Any) -> list[Any]:
    sources = (*key.sources, traced.call.attrs["source"])
    return [
        _new(traced, ResourceKey(key.identity, replace(held, data=None), sources=sources)),
        _FLOW,
    ]


def _write_array(
    traced: TracedNode, key: ResourceKey, held: Any, indices: Any, rows: Any, flow: Any
) -> list[Any]:
    traced.tracer.state[key] = _write(traced, held, indices, rows, key.grows, bool(key.sources))
    return [_FLOW]


def _read_array(
    traced: TracedNode, key: ResourceKey, held: Any, indices: Any, flow: Any
) -> list[Any]:
    return [_read(traced, held, indices, traced.call.attrs.get("element_shape"))]


def _push_stack(traced: TracedNode, key: ResourceKey, held: Any, item: Any) -> list[Any]:
    traced.tracer.state[key] = _push(traced, held, item)
    return [item]


def _pop_stack(traced: TracedNode, key: ResourceKey, held: Any) -> list[Any]:
    traced.tracer.state[key], item = _pop(traced, held)
    return [item]


_MAKERS: dict[str, Callable[..., list[Any]]] = {
    "StackV2": lambda traced, size: [_new(traced, ResourceKey(object(), Pile.of()))],
    "TensorArrayV3": _new_array,
}
_USERS: dict[str, Callable[..., list[Any]]] = {
    "StackCloseV2": lambda traced, key, held: [],
    "StackPopV2": _pop_stack,
    "StackPushV2": _push_stack,
    "TensorArrayCloseV3": lambda traced, key, held: [],
    "TensorArrayConcatV3": lambda traced, key, held, flow: _joined(_stacked(held)),
    "TensorArrayGatherV3": _read_array,
    "TensorArrayGradV3": _gradient,
    "TensorArrayReadV3": _read_array,
    "TensorArrayScatterV3": _write_array,
    "TensorArraySizeV3": lambda traced, key, held, flow: [_length(held)],
    "TensorArrayWriteV3": _write_array,
}
STATEFUL = {*_MAKERS, *_USERS, "TensorArrayGradWithShape", "TensorArraySplitV3"}


def run_stateful(traced: TracedNode, inputs: list[Any]) -> list[Any]:
    """The contents of TensorArrays and stacks lie in the tracer's state, by their handles."""
    name, state = traced.call.name, traced.tracer.state
    key, *rest = inputs
    if isinstance(key, Refused):
        raise UntraceableError(str(key.error))
    if name in _MAKERS:
        return _MAKERS[name](traced, key)
    if name not in _USERS or key not in state:
        raise UntraceableError("it has no form for arrays of fixed shape. Use graph.Session")
    held = state[key]
    lost = next((each for each in (held, *rest) if isinstance(each, Refused)), None)
    if lost is None or name == "StackPushV2":
        return _USERS[name](traced, key, held, *rest)
    if name == "TensorArrayGradV3":
        raise UntraceableError(str(lost.error))
    state[key] = lost
    return [lost] * len(traced.call.output_dtypes)
