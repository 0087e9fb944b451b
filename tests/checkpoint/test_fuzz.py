"""Mutates valid files by their structure, then repairs the checksums, so that parsers see the lie.

Whatever the bytes, a reader gives values or one of podslice's errors, and allocates little.
FUZZ_ROUNDS sets how many seeds each parser gets.
"""

import json
import os
import random
import struct
import tracemalloc
from contextlib import suppress

import cramjam
import numpy as np
import pytest

from cluster import Layout, Mesh, checkpoint, errors
from cluster.checkpoint.directory.state_file import read_state
from cluster.checkpoint.formats.bundle import table, tensor_slices
from cluster.checkpoint.formats.bundle.reader import encode_index
from cluster.checkpoint.pieces import varint
from cluster.checkpoint.pieces.checksum import crc32c, mask
from cluster.checkpoint.tools.comparing import compare
from cluster.checkpoint.tools.converting import plan_conversion
from cluster.checkpoint.tools.verifying import verify
from cluster.core.protos.saved_tensor_slice_pb2 import RawSavedTensorSlices, SavedTensorSlices
from cluster.core.protos.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
NUMBERS = [0, 1, 2, 3, 4, 7, 20, 21, -1, -2, 127, 128, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1]
VALUES = np.arange(8, dtype="<f4").tobytes()
HALVES = [((0, 2), (0, -1)), ((2, 2), (0, -1))]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        fresh = [b"", rng.randbytes(1), varint.encode(rng.choice(NUMBERS) % 2**64), data[at // 2 :]]
        data[at : at + rng.choice([0, 1, 1, 1, 4, 1000])] = rng.choice(fresh)
    return bytes(data)


def mutate_message(rng, message):
    field = rng.choice(message.DESCRIPTOR.fields)
    if rng.random() < 0.6 and message.ListFields():
        field = rng.choice(message.ListFields())[0]
    value = getattr(message, field.name)
    if hasattr(value, "append"):
        if value and field.message_type and rng.random() < 0.8:
            mutate_message(rng, rng.choice(value))
        elif value and rng.random() < 0.5:
            value.append(rng.choice(value))
        elif value:
            del value[rng.randrange(len(value))]
    elif field.message_type:
        mutate_message(rng, value)
    else:
        with suppress(ValueError, TypeError):
            fresh = rng.choice(["", "w", "\0"] if isinstance(value, str) else NUMBERS)
            setattr(message, field.name, fresh)


def mutate_entries(rng, messages):
    for _ in range(rng.randint(1, 3)):
        mutate_message(rng, rng.choice(list(messages.values())))
    entries = {key: message.SerializeToString() for key, message in messages.items()}
    key, how = rng.choice(list(entries)), rng.randrange(10)
    if how == 0:
        entries[key] = mutate_bytes(rng, entries[key])
    elif how == 1:
        entries[mutate_bytes(rng, key)] = entries.pop(key)
    return entries


def mutate_text(rng, text, words):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        fresh = rng.choice([*words, "", "é", "\0", "\n", str(rng.choice(NUMBERS)), text[at // 2 :]])
        text = text[:at] + fresh + text[at + rng.choice([0, 0, 1, 1, 5]) :]
    return text


def entry(dtype, shape, cuts=(), **place):
    listed = map(tensor_slices.encode_slice, cuts)
    return BundleEntryProto(
        dtype=dtype, shape=tensor_slices.encode_shape(shape), slices=listed, **place
    )


def bundle_messages(folder):
    lengths = struct.pack("<2I", 2, 0)
    body = struct.pack("<I", mask(crc32c(lengths))) + b"ab"
    text, crc = bytes([2, 0]) + body, crc32c(lengths + body)
    (folder / "ckpt.data-00000-of-00001").write_bytes(VALUES + text)
    messages = {
        b"": BundleHeaderProto(num_shards=1),
        b"empty": entry(1, (0, 3), crc32c=mask(0)),
        b"sliced": entry(1, (4, 2), HALVES),
        b"text": entry(7, (2,), offset=32, size=len(text), crc32c=mask(crc)),
        b"whole": entry(1, (2, 4), size=32, crc32c=mask(crc32c(VALUES))),
    }
    for at, half in zip((0, 16), HALVES, strict=True):
        place = {"offset": at, "size": 16, "crc32c": mask(crc32c(VALUES[at : at + 16]))}
        messages[tensor_slices.piece_key(b"sliced", half)] = entry(1, (2, 2), **place)
    return messages


def v1_messages(shape=(4, 2), cuts=HALVES):
    messages = {b"": SavedTensorSlices()}
    for name, code in (("w", 1), ("n", 6)):
        listed, sizes = map(tensor_slices.encode_slice, cuts), tensor_slices.encode_shape(shape)
        messages[b""].meta.tensor.add(name=name, shape=sizes, type=code, slice=listed)
        for cut in cuts:
            piece = messages[tensor_slices.piece_key(name.encode(), cut)] = RawSavedTensorSlices()
            if name == "w":
                piece.data.data.float_val.append(VALUES[:16])
            else:
                piece.data.data.int_val.extend([1, -2, 3, 4])
    return messages


def exercise(path):
    reader = checkpoint.open(path)
    verdict = verify(reader)
    faulty = {fault.tensor for fault in verdict.damaged + verdict.unchecked}
    assert set(compare(reader, reader).unreadable) <= faulty
    names = reader.keys()
    for name in names:
        try:
            array = reader.read(name)
        except errors.UnimplementedError:
            continue
        except errors.Error:
            assert name in faulty
            raise
        assert array.shape == reader.info(name).shape
    plan_conversion(reader, path.with_name("out.safetensors"))


def fuzz_table(rng, folder):
    built = bytearray()

    def append(block, damage):
        block, kind = mutate_bytes(rng, block) if damage else bytes(block), rng.randrange(2)
        if kind:
            block = bytes(cramjam.snappy.compress_raw(block))
            block = mutate_bytes(rng, block) if damage and rng.random() < 0.3 else block
        handle = varint.encode(len(built)) + varint.encode(len(block))
        stored = block + bytes([kind])
        built.extend(stored + struct.pack("<I", mask(crc32c(stored))))
        return handle

    values = {key: each.SerializeToString() for key, each in bundle_messages(folder).items()}
    index, victim = {}, rng.randrange(5)
    for number, keys in enumerate([sorted(values)[:3], sorted(values)[3:]]):
        index[keys[-1]] = append(table._encode_block(keys, values)[0], victim == number)
    handles = append(table._encode_block([], {})[0], victim == 2)
    handles += append(table._encode_block(list(index), index, interval=1)[0], victim == 3)
    handles = mutate_bytes(rng, handles) if victim == 4 else handles
    (folder / "ckpt.index").write_bytes(built + handles.ljust(40, b"\0")[:40] + table._MAGIC)
    exercise(folder / "ckpt")


def fuzz_bundle(rng, folder):
    (folder / "ckpt.index").write_bytes(table.encode(mutate_entries(rng, bundle_messages(folder))))
    exercise(folder / "ckpt")


def fuzz_v1(rng, folder):
    (folder / "old").write_bytes(table.encode(mutate_entries(rng, v1_messages())))
    exercise(folder / "old")


def fuzz_safetensors(rng, folder):
    header = {
        "__metadata__": {"format": "pt"},
        "e": {"dtype": "F64", "shape": [0, 2], "data_offsets": [0, 0]},
        "w": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
    }
    index = {"weight_map": {"e": "part.safetensors", "w": "part.safetensors"}}
    odd = [*NUMBERS, None, True, 1.5, "F4", "", ".", "\ud800", "x" * 300, [], {}, [1] * 70, 10**30]
    holder = rng.choice([header, index])
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and rng.random() < 0.9):
            break
        holder = holder[key]
    holder[key] = rng.choice(odd)
    text = json.dumps(header)
    text = mutate_text(rng, text, ["[", '"', "\\ud800"]) if rng.random() < 0.3 else text
    (folder / "part.safetensors").write_bytes(safetensors_bytes(text, VALUES))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    exercise(folder / rng.choice(["part.safetensors", "model.safetensors.index.json"]))


def safetensors_bytes(text, data=b""):
    return struct.pack("<Q", len(text.encode())) + text.encode() + data


def fuzz_state(rng, folder):
    text = 'model_checkpoint_path: "ckpt"\nall_model_checkpoint_paths: "ckpt"\n'
    text += "all_model_checkpoint_timestamps: 1.5\nlast_preserved_timestamp: 1e9\n"
    words = [
        "\\",
        "\\377",
        "\\777",
        "\\ud800",
        "\\U99999999",
        "\\x",
        "x {",
        "[",
        "]",
        '"',
        "*",
        "<",
    ]
    (folder / "checkpoint").write_text(mutate_text(rng, text, [*words, "[a.b]:", "x {" * 2000]))
    assert read_state(folder).latest
    checkpoint.open(folder)


def fuzz_layout(rng, folder):
    device = "/job:a/replica:0/task:0/device:CPU:"
    meshes = [
        "m|x=2,y=3|*CPU",
        f"|x=2|0,1|0|{device}0|{device}0,{device}1|use_xla_spmd",
        device + "0",
    ]
    head = rng.choice(["sharding_specs:x,unsharded,", "parted:any,", "maximal:true,"])
    words = ["|", ",", "=", "*", " mesh:", "scalar,", "match", "/", "use_xla_spmd", "²", "x,"]
    layout = Layout.from_string(mutate_text(rng, f"{head} mesh:{rng.choice(meshes)}", words))
    assert Layout.from_string(layout.to_string()) == layout
    assert Mesh.from_string(layout.mesh.to_string()) == layout.mesh


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")  # from inside protobuf
@pytest.mark.parametrize(
    "fuzz", [fuzz_table, fuzz_bundle, fuzz_v1, fuzz_safetensors, fuzz_state, fuzz_layout]
)
def test_any_input_gives_values_or_a_clear_error(tmp_path, fuzz):
    accepted = 0
    for seed in range(ROUNDS):
        for file in tmp_path.iterdir():
            file.unlink()
        try:
            fuzz(random.Random(seed), tmp_path)
            accepted += 1
        except errors.Error as error:
            if isinstance(error, errors.ResourceExhaustedError | errors.InternalError):
                raise AssertionError(f"seed {seed} reached an allocation") from error
            accepted += fuzz is fuzz_state and isinstance(error, errors.NotFoundError)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert 0 < accepted < ROUNDS  # or the mutations never get past the outermost check


def forged_bundle(folder, messages, data_bytes=32):
    (folder / "ckpt.data-00000-of-00001").write_bytes(bytes(data_bytes))
    entries = {key: message.SerializeToString() for key, message in messages.items()}
    (folder / "ckpt.index").write_bytes(encode_index(entries, 1, False))
    return folder / "ckpt"


def pieces_that_share_bytes(folder):
    size = 1 << 20
    cuts = [((at * size, size),) for at in range(200)]
    piece = entry(4, (size,), size=size, crc32c=mask(crc32c(bytes(size))))
    messages = {tensor_slices.piece_key(b"w", cut): piece for cut in cuts}
    return forged_bundle(folder, {b"w": entry(4, (200 * size,), cuts), **messages}, size)


def v1_pieces_that_each_fit_the_file(folder):
    cuts = [((at * 100_000, 100_000),) for at in range(500)]
    messages = v1_messages((500 * 100_000,), cuts)
    (folder / "old").write_bytes(table.encode({b"": messages[b""].SerializeToString()}))
    return folder / "old"


def huge_safetensors(folder):
    header = {"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}
    (folder / "m.safetensors").write_bytes(safetensors_bytes(json.dumps(header)))
    return folder / "m.safetensors"


def claiming(*args, **place):
    return lambda folder: forged_bundle(folder, {b"w": entry(*args, **place)})


@pytest.mark.parametrize(
    "forge",
    [
        pytest.param(claiming(1, (2**40,), size=2**42), id="past-the-file"),
        pytest.param(claiming(1, (2**40,), size=32), id="shape-beyond-size"),
        pytest.param(claiming(7, (2**40,), size=32), id="strings"),
        pytest.param(claiming(1, (2**40,), [((0, 8),)]), id="nearly-all-gap"),
        pytest.param(claiming(1, (0, 2**62), crc32c=mask(0)), id="empty-but-no-array"),
        pieces_that_share_bytes,
        v1_pieces_that_each_fit_the_file,
        huge_safetensors,
    ],
)
def test_absurd_sizes_are_refused_without_an_allocation(tmp_path, forge):
    reader = checkpoint.open(forge(tmp_path))
    tracemalloc.start()
    try:
        for use in (
            reader.read,
            reader.check_sizes,
            lambda name: next(reader.chunks(name, 1 << 40)),
        ):
            with pytest.raises(errors.DataLossError):
                use("w")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert "w" in {fault.tensor for fault in verify(reader).damaged}


@pytest.mark.parametrize("file", ["\ud800", "\0", ".", "a/.", "x" * 300, "../a", "/a", 7])
def test_a_weight_map_must_name_files(tmp_path, file):
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": file}}))
    with pytest.raises(errors.DataLossError, match="not a file in its directory"):
        checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("|x=1000|*" + "T" * 1000, id="a-type-that-every-device-repeats"),
        pytest.param("|" + ",".join(f"x{n}=1" for n in range(1000)) + "|*CPU", id="endless-axes"),
        pytest.param("|x=99999999,y=99999999|*CPU", id="too-many-devices"),
    ],
)
def test_a_short_mesh_string_cannot_ask_for_much(text):
    with pytest.raises(errors.InvalidArgumentError):
        Mesh.from_string(text)
