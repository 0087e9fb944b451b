import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

from cluster import checkpoint, errors
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.formats.bundle import tensor_slices
from cluster.checkpoint.formats.bundle.reader import encode_index
from cluster.checkpoint.formats.bundle.tensor_slices import encode_shape
from cluster.checkpoint.formats.bundle.writer import write_parts
from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto
from cluster.storage import posix

CUBE = np.arange(7 * 9 * 5, dtype=np.int32).reshape(7, 9, 5)
CUTS = [
    ((0, 3), (0, 9), (0, 5)),
    ((3, 7), (0, 1), (0, 2)),
    ((3, 7), (0, 1), (2, 5)),
    *(((row, row + 1), (c, c + 2), (0, 5)) for row in range(3, 7) for c in range(1, 9, 2)),
]


def save(folder, pieces):
    with begin(str(folder / "ckpt"), ["part"]) as transaction:
        write_parts({transaction.destinations[0]: pieces})
        transaction.commit()


@pytest.fixture
def cube(tmp_path, pieces_of, tiny_chunks):
    save(tmp_path, pieces_of("cube", CUBE, *CUTS))
    return checkpoint.open(tmp_path / "ckpt")


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=60)
@given(arrays.basic_indices(CUBE.shape))
def test_any_basic_index_reads_as_in_numpy(cube, assert_same, index):
    assert_same(cube.read("cube", index), np.asarray(CUBE[index]))


@pytest.mark.parametrize("index", [7, (0, 0, 0, 0), [0, 1], "x", slice(0, 1, 0), True, (..., ...)])
def test_bad_index(cube, index):
    with pytest.raises(errors.InvalidArgumentError, match="'cube'"):
        cube.read("cube", index)


def test_requests_share_one_read_of_each_piece(cube, monkeypatch):
    counts, read_into = [], posix.DiskSource.read_into

    def counted(source, offset, buffer):
        counts.append(len(buffer))
        read_into(source, offset, buffer)

    monkeypatch.setattr(posix.DiskSource, "read_into", counted)
    strided, whole = np.zeros_like(CUBE), np.zeros_like(CUBE)
    columns = [("cube", ((0, 7), (0, 9), (i, i + 1)), strided[..., i : i + 1]) for i in range(5)]
    cube.read_into([*columns, ("cube", ((0, 7), (0, 9), (0, 5)), whole)])
    assert strided.tolist() == whole.tolist() == CUBE.tolist()
    assert sum(counts) == CUBE.nbytes
    assert cube.pieces("cube") == CUTS


@pytest.mark.parametrize(
    ("box", "array"),
    [
        pytest.param(((0, 1), (0, 1), (0, 1)), np.zeros((1, 1, 1), "f4"), id="dtype"),
        pytest.param(((0, 1), (0, 1), (0, 1)), np.zeros((1, 1, 2), "i4"), id="shape"),
        pytest.param(((7, 8), (0, 1), (0, 1)), np.zeros((1, 1, 1), "i4"), id="outside"),
    ],
)
def test_wrong_destination(cube, box, array):
    with pytest.raises(errors.InvalidArgumentError, match="'cube'"):
        cube.read_into([("cube", box, array)])


def test_a_gap_is_an_error(tmp_path, pieces_of):
    save(tmp_path, pieces_of("cube", CUBE, *CUTS[:-1]))
    with pytest.raises(errors.DataLossError, match="lacks 10 elements"):
        checkpoint.open(tmp_path / "ckpt").read("cube")


def test_damage_to_any_byte_is_reported(tmp_path, tiny_chunks):
    tensors = {"t_big": np.arange(21.0), "t_small": np.int8(3), "t_words": [b"ab", b""]}
    checkpoint.write(tmp_path / "ckpt", tensors)

    def read_corners():
        reader = checkpoint.open(tmp_path / "ckpt")
        return [reader.read(name, (0,) * np.ndim(value)) for name, value in tensors.items()]

    for file in list(tmp_path.iterdir()):
        good = file.read_bytes()
        named = file.name if file.suffix == ".index" else f"tensor 't_.*{file.name}"
        for at in range(len(good)):
            for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
                file.write_bytes(bad)
                with pytest.raises(errors.DataLossError, match=named):
                    read_corners()
        file.write_bytes(good)
    (tmp_path / "ckpt.data-00000-of-00001").unlink()
    with pytest.raises(errors.NotFoundError, match=r"'t_big'.*ckpt\.data"):
        read_corners()


def forge(tmp_path, data, shape, big_endian=False, **fields):
    entry = BundleEntryProto(
        shape=tensor_slices.encode_shape(shape), crc32c=mask(crc32c(data)), **fields
    )
    index = encode_index({b"w": entry.SerializeToString()}, 1, big_endian)
    (tmp_path / "ckpt.index").write_bytes(index)
    (tmp_path / "ckpt.data-00000-of-00001").write_bytes(data)
    return checkpoint.open(tmp_path / "ckpt")


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        pytest.param((1 << 50,), {"dtype": 1, "size": 4}, id="shape-beyond-size"),
        pytest.param((1 << 50,), {"dtype": 1, "size": 4 << 50}, id="size-beyond-file"),
        pytest.param((1 << 50,), {"dtype": 7, "size": 4}, id="strings"),
        pytest.param((0, 1 << 62), {"dtype": 1}, id="empty-but-vast"),
        pytest.param((-1,), {"dtype": 1, "size": 4}, id="negative-dimension"),
        pytest.param((1,), {"dtype": 1, "size": 4, "offset": -1}, id="negative-offset"),
        pytest.param((1,), {"dtype": 1, "size": 4, "shard_id": 1}, id="no-such-shard"),
    ],
)
def test_absurd_entry(tmp_path, shape, fields):
    with pytest.raises(errors.DataLossError, match="'w'"):
        forge(tmp_path, bytes(4), shape, **fields).read("w")


@pytest.mark.parametrize("count", [2, 50])
def test_big_endian_bundle(tmp_path, tiny_chunks, assert_same, count):
    values = (np.arange(count) + 2j).astype("c8")
    data = values.astype(">c8").tobytes()
    assert_same(forge(tmp_path, data, (count,), True, dtype=8, size=len(data)).read("w"), values)


def test_sharded_safetensors_behind_links(tmp_path, tiny_chunks, assert_same):
    snapshot = tmp_path / "snap [*]"
    snapshot.mkdir()
    tensors = {"cube": CUBE, "flag": np.array(True)}
    weight_map = {name: f"m-{i + 1}-of-2.safetensors" for i, name in enumerate(tensors)}
    for name, file in weight_map.items():
        save_file({name: tensors[name]}, tmp_path / name, {"format": "np"})
        (snapshot / file).symlink_to(f"../{name}")
    with pytest.raises(errors.NotFoundError, match=r"index\.json"):
        checkpoint.open(snapshot)
    index = snapshot / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8-sig")
    with checkpoint.open(snapshot) as reader:
        assert (reader.path, reader.keys()) == (str(index), ["cube", "flag"])
        assert_same(reader.read("flag"), tensors["flag"])
        assert_same(reader.read("cube", np.s_[2:5, 1:]), CUBE[2:5, 1:])
        save_file({"cube": CUBE[:1], "x": CUBE}, tmp_path / "cube")
        with pytest.raises(errors.FailedPreconditionError, match="changed"):
            reader.read("cube")
    (tmp_path / "flag").unlink()
    with pytest.raises(errors.NotFoundError, match=r"'flag'.*m-2-of-2"):
        checkpoint.open(index).read("flag")


def test_truncated_safetensors(tmp_path):
    file = tmp_path / "m.safetensors"
    save_file({"w": np.arange(3)}, file)
    good = file.read_bytes()
    for length in range(len(good)):
        file.write_bytes(good[:length])
        with pytest.raises(errors.DataLossError, match=r"m\.safetensors"):
            checkpoint.open(tmp_path).read("w")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param('\ufeffmodel_checkpoint_path: "è*"\r\n', id="bom-and-crlf"),
        pytest.param('model_checkpoint_path: "\\303\\250*"', id="octal"),
        pytest.param('model_checkpoint_path: "/moved/away/è*"', id="moved"),
    ],
)
def test_state_file_as_people_save_it(tmp_path, text):
    checkpoint.write(tmp_path / "è*", {"w": 1})
    (tmp_path / "checkpoint").write_bytes(text.encode())
    assert checkpoint.open(tmp_path).path == str(tmp_path / "è*")


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b'model_checkpoint_path: "ck'])
def test_damaged_state_file(tmp_path, content):
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises(errors.DataLossError, match="checkpoint is damaged"):
        checkpoint.open(tmp_path)


def test_import_is_light():
    heavy = {"ray", "jax", "tensorflow", "cramjam", "safetensors", "fsspec", "pydantic"}
    code = f"import sys, cluster.checkpoint; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_piece_whose_entry_only_starts_with_the_right_shape_is_refused(tmp_path):
    checkpoint.write(tmp_path / "ckpt", {"w": np.ones((2, 3), np.float32)})
    reader = checkpoint.open(tmp_path / "ckpt")
    assert reader.info("w").shape == (2, 3)
    reader._index.entries[b"w"] += BundleEntryProto(shape=encode_shape((1,))).SerializeToString()
    with pytest.raises(errors.DataLossError, match="stored bytes are not"):
        reader.read("w")
