"""Writes one safetensors file, atomically. reader.py has the layout."""

import json
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from cluster.checkpoint.formats.safetensors.reader import DTYPES, MAX_JSON_BYTES, METADATA
from cluster.checkpoint.pieces.data_in import swap_bytes
from cluster.checkpoint.reader import TensorInfo, bytes_of
from cluster.core import errors
from cluster.core.dtypes import Array, Opaque, name_of
from cluster.storage.files import writing

_CODES = {name: code for code, name in DTYPES.items()}
_DEFAULT_METADATA = {"format": "pt"}  # some versions of transformers crash without it


def obstacle(name: object, info: TensorInfo) -> str | None:
    """Why the format cannot hold this tensor, if it cannot."""
    if name_of(info.dtype) not in _CODES:
        return f"safetensors has no {name_of(info.dtype)}"
    is_text = isinstance(name, str) and name.encode(errors="replace").decode() == name
    return None if is_text and name != METADATA else "safetensors cannot hold this name"


def write(
    path: str,
    tensors: Mapping[str, TensorInfo],
    values_of: Callable[[str], Iterator[Array]],
    metadata: Mapping[str, str],
) -> None:
    """`values_of` gives a tensor as contiguous row-major chunks. No tensor has an `obstacle`."""
    # Widest first, after a header padded to 8 bytes: then every tensor is aligned when mapped.
    names = sorted(tensors, key=lambda name: -_itemsize(tensors[name]))
    header: dict[str, object] = {METADATA: {**_DEFAULT_METADATA, **metadata}}
    end = 0
    for name in names:
        info = tensors[name]
        start, end = end, end + (bytes_of(info) or 0)
        code = _CODES[name_of(info.dtype)]
        header[name] = {"dtype": code, "shape": info.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise errors.ResourceExhaustedError(
            f"{len(names):,} tensors need a header of {len(text):,} bytes, and safetensors allows "
            f"{MAX_JSON_BYTES:,}: save them as a bundle"
        )
    with writing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for values in values_of(name):
                if values.size:
                    flat = values.reshape(-1)
                    if not np.little_endian:
                        swap_bytes(flat := flat.copy())
                    file.write(flat.view(np.uint8).data)


def _itemsize(info: TensorInfo) -> int:
    assert not isinstance(info.dtype, Opaque)
    return info.dtype.itemsize
