"""The table ops of early TensorFlow, whose handle is two strings: a container and a name."""

import uuid
from functools import wraps
from typing import Any

import numpy as np

from cluster.core.dtypes import STRING, Array
from cluster.eager.kernels import tables
from cluster.eager.kernels.nn_inputs import require_shape
from cluster.eager.resources import Handle
from cluster.eager.table import Kernel, Namespace, add_kernels


def _giving_strings(create: Kernel) -> Kernel:
    @wraps(create)
    def wrapper(xp: Namespace, *, shared_name: str, **attrs: Any) -> Array:
        # Strings cannot keep an anonymous table alive, so every table gets a name.
        handle = create(xp, shared_name=shared_name or f"table-{uuid.uuid4().hex}", **attrs)
        parts = handle.container, handle.name
        return np.array([each.encode(errors="surrogateescape") for each in parts], STRING)

    return wrapper


def _taking_strings(use: Kernel) -> Kernel:
    @wraps(use)
    def wrapper(xp: Namespace, handle: Array, *inputs: Array, **attrs: Any) -> Any:
        require_shape((2,), table_handle=handle)
        parts = (each.decode(errors="surrogateescape") for each in handle)
        return use(xp, Handle(*parts), *inputs, **attrs)

    return wrapper


add_kernels(
    {
        "HashTable": _giving_strings(tables.creating(is_mutable=False)),
        "MutableHashTable": _giving_strings(tables.creating(is_mutable=True)),
        "MutableHashTableOfTensors": _giving_strings(tables.table_of_tensors),
        "InitializeTable": _taking_strings(tables.initialize),
        "InitializeTableFromTextFile": _taking_strings(tables.initialize_from_file),
        "LookupTableExport": _taking_strings(tables.export_entries),
        "LookupTableFind": _taking_strings(tables.find),
        "LookupTableImport": _taking_strings(tables.import_entries),
        "LookupTableInsert": _taking_strings(tables.insert),
        "LookupTableSize": _taking_strings(tables.size_of),
    },
    host_only=True,
)
