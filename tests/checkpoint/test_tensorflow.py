"""TensorFlow is the reference, both ways."""

import importlib

import ml_dtypes
import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.directory.state_file import StateFile, read_state, write_state
from cluster.checkpoint.formats.bundle.names import data_file, index_file
from cluster.checkpoint.formats.bundle.writer import Destination, write_parts

NUMBERS = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "c16"]
WORDS = np.array([[b"", b"a\0"], [b"\xff" * 200, "é".encode()]], object)


@pytest.fixture(scope="module")
def tf():
    return importlib.import_module("tensorflow")


def random_bits(dtype, shape=(4, 6)):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


def assorted():
    kinds = [*NUMBERS, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    return {np.dtype(kind).name: random_bits(kind) for kind in kinds} | {
        "bool": np.array([True, False]),
        "scalar": np.array(1.5),
        "empty": np.zeros((3, 0), np.int32),
        "wörds": WORDS,
        "no words": WORDS[:0],
    }


def read_with(tf, prefix, name):
    return np.asarray(tf.train.load_checkpoint(str(prefix)).get_tensor(name))


def test_files_equal_tensorflows(tf, tmp_path, tiny_chunks, assert_same):
    tensors = assorted()
    checkpoint.write(tmp_path / "ours", tensors)
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "theirs"),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[
            tf.constant(a, tf.string if a.dtype == object else None) for a in tensors.values()
        ],
    )
    ours, theirs = (tmp_path / f"{name}.data-00000-of-00001" for name in ("ours", "theirs"))
    assert ours.read_bytes() == theirs.read_bytes()
    with checkpoint.open(theirs) as reader:
        assert reader.keys() == sorted(tensors)
        for name, want in tensors.items():
            assert_same(reader.read(name), want)
            assert_same(read_with(tf, tmp_path / "ours", name), want)


def test_tensorflow_reads_a_merge_over_an_old_checkpoint(tf, tmp_path, pieces_of, assert_same):
    array = random_bits("f4", (9000, 3))
    cuts = [((0, 64), (0, 3)), ((64, 8192), (0, 3)), ((8192, 9000), (0, 1)), ((8192, 9000), (1, 3))]
    for values in (np.zeros_like(array), array):
        parts = {str(tmp_path / f"p{i}"): pieces_of("w\0", values, c) for i, c in enumerate(cuts)}
        parts[str(tmp_path / "nothing")] = []
        for prefix, pieces in parts.items():
            write_parts({Destination(data_file(prefix, 0, 1), index_file(prefix)): pieces})
        checkpoint.merge(list(parts), tmp_path / "ckpt")
    (got,) = tf.raw_ops.RestoreV2(
        prefix=str(tmp_path / "ckpt"),
        tensor_names=["w\0"],
        shape_and_slices=[""],
        dtypes=["float32"],
    )
    assert_same(got.numpy(), array)


def test_index_of_many_blocks(tf, tmp_path):
    tensors = {f"{i:04d}" + "x" * 200: np.array(i) for i in range(3000)}
    checkpoint.write(tmp_path / "ckpt", tensors)
    reader = tf.train.load_checkpoint(str(tmp_path / "ckpt"))
    assert {name: reader.get_tensor(name) for name in tensors} == tensors


def test_merge_of_tensorflows_slices(tf, tmp_path, assert_same):
    array = random_bits("f2")
    for part, text, values in [("a", "4 6 0,1:-", array[:1]), ("b", "4 6 1,3:0,6", array[1:])]:
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / part),
            tensor_names=["w"],
            shape_and_slices=[text],
            tensors=[values],
        )
    checkpoint.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "ckpt")
    assert_same(checkpoint.open(tmp_path / "ckpt").read("w"), array)


def test_empty_merge(tf, tmp_path):
    checkpoint.merge([], tmp_path / "ckpt")
    assert tf.train.list_variables(str(tmp_path / "ckpt")) == []
    assert checkpoint.open(tmp_path / "ckpt").keys() == []


def test_v1_shards(tf, tmp_path, assert_same):
    tensors = {kind: random_bits(kind) for kind in ("f2", "f8", "i1", "i4", "i8", "u1", "c8")}
    tensors["words"] = WORDS
    tensors["signalling"] = np.array([0x7F800001, 1], np.uint32).view(np.float32)
    for shard in range(2):
        halves = [a[len(a) // 2 * shard :][: len(a) // 2] for a in tensors.values()]
        tf.raw_ops.SaveSlices(
            filename=str(tmp_path / f"m[1]-0000{shard}-of-00002"),
            tensor_names=list(tensors),
            shapes_and_slices=[
                f"{' '.join(map(str, a.shape))} {len(a) // 2 * shard},{len(a) // 2}"
                + ":-" * (a.ndim - 1)
                for a in tensors.values()
            ],
            data=halves,
        )
    wildcard = tmp_path / "m[1]-?????-of-00002"
    with checkpoint.open(checkpoint.open(wildcard).path) as reader:
        for name, want in tensors.items():
            assert_same(reader.read(name), want)
        assert reader.pieces("i4") == [((0, 2), (0, 6)), ((2, 4), (0, 6))]
    (tmp_path / "m[1]-00001-of-00002").unlink()
    with pytest.raises(errors.NotFoundError, match="00001-of-00002"):
        checkpoint.open(wildcard)


def test_state_file(tf, tmp_path):
    name = 'è "1"'
    checkpoint.write(tmp_path / name, {})
    write_state(tmp_path, str(tmp_path / name), ["old", name])
    assert read_state(tmp_path) == StateFile(name, ("old", name))
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / name)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path / "tf"), 2)
    manager.save()
    assert manager.save() == checkpoint.open(tmp_path / "tf").path


@pytest.mark.parametrize(
    "path",
    [
        *(f"core.framework.{n}" for n in ("tensor", "tensor_shape", "tensor_slice", "versions")),
        "core.protobuf.tensor_bundle",
        "core.util.saved_tensor_slice",
        "python.training.checkpoint_state",
    ],
)
def test_protos_have_tensorflows_fields(tf, path):
    def fields(message):
        found = {}
        for field in message.fields:
            values = field.enum_type and {v.name: v.number for v in field.enum_type.values}
            found[field.name] = (field.number, field.type, field.is_repeated, values)
        return found, {nested.name: fields(nested) for nested in message.nested_types}

    theirs = importlib.import_module(f"tensorflow.{path}_pb2").DESCRIPTOR
    ours = importlib.import_module(f"cluster.core.protos.{path.split('.')[-1]}_pb2").DESCRIPTOR
    for name, message in theirs.message_types_by_name.items():
        assert fields(ours.message_types_by_name[name]) == fields(message)
