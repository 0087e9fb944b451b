"""Sparse files, whose size backs a claim that no memory could meet."""

import json

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.formats.bundle import table
from cluster.checkpoint.formats.bundle.entries import head, place
from cluster.checkpoint.formats.bundle.reader import encode_index
from cluster.checkpoint.pieces import varint
from cluster.checkpoint.tools.verifying import verify
from cluster.core.dtypes import STRING, to_code

HUGE = 1 << 42


def sparse(path, start=b"", end=b"", hole=HUGE):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(len(start) + hole)
        file.seek(0, 2)
        file.write(end)
    return path


@pytest.mark.parametrize("name", ["ckpt.index", "v1.ckpt"])
@pytest.mark.parametrize("size", [1 << 29, HUGE - 5])
def test_a_tables_block(tmp_path, name, size):
    handle = varint.encode(0) + varint.encode(size)
    footer = (handle * 2).ljust(40, b"\0") + table.encode({})[-8:]
    with pytest.raises(errors.DataLossError, match=f"claims {size:,} bytes"):
        checkpoint.open(sparse(tmp_path / name, end=footer))


def test_a_safetensors_header(tmp_path):
    with pytest.raises(errors.DataLossError, match=f"claims {HUGE:,} bytes"):
        checkpoint.open(sparse(tmp_path / "m.safetensors", HUGE.to_bytes(8, "little")))


def test_a_tensor_is_still_read_in_windows(tmp_path):
    text = json.dumps({"w": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}).encode()
    file = sparse(tmp_path / "m.safetensors", len(text).to_bytes(8, "little") + text)
    with pytest.raises(errors.ResourceExhaustedError, match="read it in windows"):
        checkpoint.open(file).read("w")
    assert next(checkpoint.open(file).chunks("w", 4))[1].tolist() == [0] * 4


@pytest.mark.parametrize("count", [1, HUGE])
def test_a_string_tensor(tmp_path, count):
    entry = head(to_code(STRING), (count,)) + place(0, HUGE, 0)
    (tmp_path / "ckpt.index").write_bytes(encode_index({b"s": entry}, 1, not np.little_endian))
    sparse(tmp_path / "ckpt.data-00000-of-00001")
    reader = checkpoint.open(tmp_path / "ckpt")
    for use in (lambda: reader.read("s"), lambda: verify(reader), lambda: [*reader.chunks("s", 8)]):
        with pytest.raises(errors.ResourceExhaustedError, match="'s' does not fit in memory"):
            use()
