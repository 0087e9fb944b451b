"""The .npy and .npz files of `podslice graph run`. None is ever a pickle."""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from tokenize import TokenError
from typing import Any

import numpy as np

from cluster.core import errors
from cluster.core.dtypes import STRING, Array, as_array, name_of
from cluster.core.wording import some
from cluster.graph.codec import decode
from cluster.graph.model import Graph
from cluster.storage.files import replace_file
from cluster.storage.paths import as_path
from cluster.storage.posix import explained

_UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError, SyntaxError)


def read_inputs(specs: Iterable[str], inputs: Sequence[str]) -> dict[str, Array]:
    """Each spec is `NAME=FILE` or `FILE`. A lone array goes to the only one of `inputs`."""
    arrays: dict[str, Array] = {}
    for spec in specs:
        is_file = "=" not in spec or os.path.exists(os.path.expanduser(spec))
        name, _, path = ("", "", spec) if is_file else spec.partition("=")
        found = _read(path)
        if not isinstance(found, dict):
            if not name and len(inputs) != 1:
                raise errors.InvalidArgumentError(
                    f"say which input {path} is for, as NAME={path}"
                    + (f": there are {some(inputs, 20)}" if inputs else "")
                )
            found = {name or inputs[0]: found}
        elif name:
            if name not in found and len(found) != 1:
                raise errors.InvalidArgumentError(f"{path} has no {name!r}, only {some(found)}")
            found = {name: found[name] if name in found else next(iter(found.values()))}
        if twice := arrays.keys() & found.keys():
            raise errors.InvalidArgumentError(f"{some(sorted(twice))} is fed twice")
        arrays |= found
    return arrays


def _read(path: str) -> Array | dict[str, Array]:
    try:
        with explained("read", path), open(os.path.expanduser(path), "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return as_array(loaded)
            return {name: as_array(loaded[name]) for name in loaded.files}
    except _UNREADABLE:
        raise errors.InvalidArgumentError(
            f"{path} is not a whole .npy or .npz file of numbers or strings. Pickles are never "
            "read: save an array of objects as `array.astype(bytes)`"
        ) from None
    except MemoryError:
        raise errors.ResourceExhaustedError(f"{path} does not fit in memory") from None


def as_tensor_names(g: Graph, names: Sequence[str]) -> dict[str, str]:
    """`node` becomes `node:0`, unless it has no outputs. `^node` is run for its effect alone."""
    module = decode(g.graph_def)
    found = {}
    for name in names:
        node = module.main.nodes.get(name)
        found[name] = f"{name}:0" if node and module.outputs(node) else name.removeprefix("^")
    return found


def check_output(path: str | None, names: Sequence[str]) -> None:
    """Refuses before the run what would fail after it."""
    if path is None or path.endswith(".npz"):
        return
    if not path.endswith(".npy"):
        raise errors.InvalidArgumentError(f"{path} must end in .npy or .npz")
    if len(names) != 1:
        raise errors.InvalidArgumentError(
            f"a .npy file holds one array, and the run gives {some(names)}: write to .npz"
        )


def as_arrays(results: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {}
    for name, value in results.items():
        try:
            if value is not None:
                arrays[name] = as_array(value)
        except errors.InvalidArgumentError:
            raise errors.InvalidArgumentError(
                f"{name!r} is a handle or a list, not an array: fetch a node that reads it"
            ) from None
    return arrays


def write_outputs(path: str, arrays: Mapping[str, Array]) -> None:
    buffer = io.BytesIO()
    if path.endswith(".npz"):
        # np.savez would take a tensor named `file` for its own argument.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(name, array), allow_pickle=False)
    elif arrays:
        np.save(buffer, _storable(*next(iter(arrays.items()))), allow_pickle=False)
    else:
        raise errors.InvalidArgumentError(f"the fetched node has no value to write to {path}")
    replace_file(as_path(path), buffer.getvalue())


def _storable(name: str, array: Array) -> Array:
    if array.dtype == STRING:
        if any(item.endswith(b"\0") for item in array.flat):
            raise errors.UnimplementedError(
                f"a string of {name!r} ends in a zero byte, which NumPy's files would drop: "
                "use --json, or graph.Session in Python"
            )
        return array.astype(bytes)
    # The format cannot name bfloat16 and its kin, but float32 holds each of their values.
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def described(arrays: Mapping[str, Array], *, with_values: bool) -> dict[str, Any]:
    report: dict[str, Any] = {}
    for name, array in arrays.items():
        report[name] = {"dtype": name_of(array.dtype), "shape": list(array.shape)}
        if with_values:
            report[name]["value"] = _plain(array.tolist())
    return report


def _plain(value: Any) -> Any:
    """What strict JSON can hold."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
