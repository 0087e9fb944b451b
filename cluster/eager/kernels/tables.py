"""Lookup tables: fixed ones, which are filled once, and mutable ones."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cluster.core.dtypes import Array, DType, Shape, name_of
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._elements import PartialShape, array_dtype, known
from cluster.eager.kernels._indexing import read_path
from cluster.eager.kernels._vocabulary import Column, read_vocabulary
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel


@dataclass(slots=True, eq=False)
class Table:
    """A fixed table has no `entries` until it is filled."""

    key_dtype: np.dtype[Any]
    value_dtype: np.dtype[Any]
    value_shape: Shape
    is_mutable: bool
    entries: dict[Any, Any] | None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def require_dtypes(self, keys: DType, values: DType) -> None:
        if (keys, values) != (self.key_dtype, self.value_dtype):
            raise InvalidArgumentError(
                f"the table maps {name_of(self.key_dtype)} to {name_of(self.value_dtype)}, "
                f"not {name_of(keys)} to {name_of(values)}"
            )

    def filled(self) -> dict[Any, Any]:
        if self.entries is None:
            raise FailedPreconditionError("the table is not initialized: run its initializer first")
        return self.entries

    def changeable(self) -> dict[Any, Any]:
        if not self.is_mutable:
            raise UnimplementedError("a fixed table cannot change: use a mutable one")
        return self.filled()

    def rows(self, values: Array, count: int) -> list[Any]:
        rows: list[Any] = values.reshape(count, *self.value_shape).tolist()
        return rows

    def pairs(self, keys: Array, values: Array) -> list[tuple[Any, Any]]:
        self.require_dtypes(keys.dtype, values.dtype)
        if values.shape != keys.shape + self.value_shape:
            raise InvalidArgumentError(
                f"the values must have shape {keys.shape + self.value_shape}, not {values.shape}"
            )
        return list(zip(keys.reshape(-1).tolist(), self.rows(values, keys.size), strict=True))

    def fill(self, pairs: list[tuple[Any, Any]]) -> None:
        """As in TensorFlow, filling a table again with as many entries does nothing."""
        if self.is_mutable:
            raise InvalidArgumentError("a mutable table has no initializer: insert into it")
        if not pairs:
            raise InvalidArgumentError("a fixed table needs at least one entry")
        with self.lock:
            if self.entries is None:
                self.entries = _without_conflicts(pairs)
            elif len(self.entries) != len(pairs):
                raise FailedPreconditionError("the table was already initialized with other data")


def _without_conflicts(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    entries: dict[Any, Any] = {}
    for key, value in pairs:
        if (first := entries.setdefault(key, value)) is not value and first != value:
            raise FailedPreconditionError(
                f"key {key!r} has both the values {first!r} and {value!r}: list it once"
            )
    return entries


def _table(resources: ResourceManager, handle: Handle) -> Table:
    table = resources.lookup(handle.container, handle.name)
    if not isinstance(table, Table):
        raise InvalidArgumentError(
            f"resource {handle.name!r} is a {type(table).__name__}, not a table"
        )
    return table


def creating(*, is_mutable: bool, value_shape: Shape = ()) -> Kernel:
    def create(
        xp: Namespace,
        *,
        container: str,
        shared_name: str,
        key_dtype: DType,
        value_dtype: DType,
        resource_manager: ResourceManager,
    ) -> Handle:
        dtypes = array_dtype(key_dtype), array_dtype(value_dtype)
        handle = Handle(container, shared_name)
        if not shared_name:
            handle = resource_manager.anonymous_handle(container)
        resource_manager.lookup_or_create(
            container,
            handle.name,
            lambda: Table(*dtypes, value_shape, is_mutable, {} if is_mutable else None),
        )
        _table(resource_manager, handle).require_dtypes(*dtypes)
        return handle

    return create


add_kernels(
    {"HashTableV2": creating(is_mutable=False), "MutableHashTableV2": creating(is_mutable=True)},
    host_only=True,
)


@kernel("MutableHashTableOfTensorsV2", host_only=True)
def table_of_tensors(
    xp: Namespace,
    *,
    container: str,
    shared_name: str,
    key_dtype: DType,
    value_dtype: DType,
    value_shape: PartialShape,
    resource_manager: ResourceManager,
) -> Any:
    if len(shape := known(value_shape)) != 1:
        raise InvalidArgumentError(f"value_shape must be that of a vector, not {shape}")
    return creating(is_mutable=True, value_shape=shape)(
        xp,
        container=container,
        shared_name=shared_name,
        key_dtype=key_dtype,
        value_dtype=value_dtype,
        resource_manager=resource_manager,
    )


@kernel("LookupTableFindV2", host_only=True)
def find(
    xp: Namespace, handle: Handle, keys: Array, default: Array, *, resource_manager: ResourceManager
) -> Array:
    table = _table(resource_manager, handle)
    table.require_dtypes(keys.dtype, default.dtype)
    shape = keys.shape + table.value_shape
    if default.shape not in (table.value_shape, shape):
        raise InvalidArgumentError(
            f"the default must have shape {table.value_shape} or {shape}, not {default.shape}"
        )
    defaults = table.rows(default, keys.size if default.shape == shape else 1)
    if default.shape != shape or not table.is_mutable:  # TensorFlow's fixed tables use the first
        defaults = defaults[:1] * keys.size
    with table.lock:
        found = list(map(table.filled().get, keys.reshape(-1).tolist(), defaults))
    return np.array(found, table.value_dtype).reshape(shape)


@kernel("LookupTableInsertV2", host_only=True)
def insert(
    xp: Namespace, handle: Handle, keys: Array, values: Array, *, resource_manager: ResourceManager
) -> None:
    table = _table(resource_manager, handle)
    pairs = table.pairs(keys, values)
    with table.lock:
        table.changeable().update(pairs)


@kernel("LookupTableRemoveV2", host_only=True)
def remove(
    xp: Namespace, handle: Handle, keys: Array, *, resource_manager: ResourceManager
) -> None:
    table = _table(resource_manager, handle)
    table.require_dtypes(keys.dtype, table.value_dtype)
    with table.lock:
        entries = table.changeable()
        for key in keys.reshape(-1).tolist():
            entries.pop(key, None)


@kernel("LookupTableImportV2", host_only=True)
def import_entries(
    xp: Namespace, handle: Handle, keys: Array, values: Array, *, resource_manager: ResourceManager
) -> None:
    table = _table(resource_manager, handle)
    pairs = table.pairs(keys, values)
    if not table.is_mutable:
        table.fill(pairs)
        return
    with table.lock:
        table.entries = dict(pairs)


@kernel("LookupTableExportV2", host_only=True)
def export_entries(
    xp: Namespace,
    handle: Handle,
    *,
    Tkeys: DType,
    Tvalues: DType,
    resource_manager: ResourceManager,
) -> tuple[Array, Array]:
    table = _table(resource_manager, handle)
    table.require_dtypes(Tkeys, Tvalues)
    with table.lock:
        entries = table.filled().copy()
    values = np.array(list(entries.values()), table.value_dtype)
    keys = np.array(list(entries), table.key_dtype)
    return keys, values.reshape(len(entries), *table.value_shape)


@kernel("LookupTableSizeV2", host_only=True)
def size_of(xp: Namespace, handle: Handle, *, resource_manager: ResourceManager) -> Any:
    return np.int64(len(_table(resource_manager, handle).entries or ()))


@kernel("InitializeTableV2", host_only=True)
def initialize(
    xp: Namespace, handle: Handle, keys: Array, values: Array, *, resource_manager: ResourceManager
) -> None:
    if keys.ndim != 1:
        raise InvalidArgumentError(f"the keys must be a vector, but have shape {keys.shape}")
    table = _table(resource_manager, handle)
    table.fill(table.pairs(keys, values))


@kernel("InitializeTableFromTextFileV2", host_only=True)
def initialize_from_file(
    xp: Namespace,
    handle: Handle,
    filename: Array,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: str,
    offset: int,
    resource_manager: ResourceManager,
) -> None:
    table = _table(resource_manager, handle)
    columns = Column(key_index, table.key_dtype), Column(value_index, table.value_dtype)
    pairs = read_vocabulary(read_path(filename, "filename"), columns, vocab_size, delimiter, offset)
    if table.is_mutable or table.entries is None:  # TensorFlow lets a second file pass unused
        table.fill(pairs)
