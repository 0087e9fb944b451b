"""Mutates what Orbax wrote, by its structure, and repairs the checksums, so parsers see the lie.

Whatever the bytes, a reader gives values or one of podslice's errors, and allocates little.
FUZZ_ROUNDS sets how many seeds each parser gets.
"""

import json
import os
import random
import shutil
import subprocess
import tracemalloc
from contextlib import suppress

import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.pieces.checksum import crc32c
from cluster.checkpoint.tools.verifying import verify

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
ODD = [
    *(0, 1, 2, 3, -1, 127, 2**31, 2**40, 2**62, 2**64, 1.5, None, True, False),
    *("", ".", "..", "/", "/etc", "\0", "\ud800", "x" * 300, "checkpoint", "default"),
    *("string", "scalar", "None", "O", "S3", "V8", ">f8", "f4,f4", "variant", "zstd", "bytes"),
    *([], [0], [1, 1], [2**40, 2**20], [1] * 70, {}, {"name": "bytes"}, {"key": "w"}),
]


@pytest.fixture(scope="module")
def originals(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    subprocess.run([*programs, "write", folder, "tiny2", "tiny3"], check=True, timeout=300)
    return folder


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = rng.randint(0, len(data))
        fresh = [b"", rng.randbytes(1), rng.randbytes(1), b"\xff" * 8, data[at // 2 :]]
        data[at : at + rng.choice([0, 1, 1, 1, 8, 1000])] = rng.choice(fresh)
    return bytes(data)


def mutate_json(rng, text):
    if rng.random() < 0.1:
        return mutate_bytes(rng, text)
    holder = root = [json.loads(text)]
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.9):
            break
        holder = holder[key]
    how = rng.random()
    if how < 0.15 and holder is not root:
        del holder[key]
    elif how < 0.25 and isinstance(holder, dict):
        holder[str(rng.choice(ODD))] = holder.pop(key)
    else:
        holder[key] = rng.choice(ODD)
    return json.dumps(root[0]).encode()


def change(rng, folder, mutate, *patterns):
    file = rng.choice(sorted(file for each in patterns for file in folder.rglob(each)))
    file.write_bytes(mutate(rng, file.read_bytes()))


def as_database(item):
    """Moves an item's arrays to OCDBT, uncompressed, with one node in a file of its own."""
    import tensorstore

    base = {"driver": "file", "path": f"{item}/", "file_io_sync": False}
    config = {"compression": None, "max_inline_value_bytes": 40}
    spec = {"driver": "ocdbt", "base": base, "config": config, "btree_node_data_prefix": "nodes/"}
    database = tensorstore.KvStore.open(spec).result()
    with tensorstore.Transaction() as transaction:
        for file in filter(os.path.isfile, [*item.glob("w/**/*"), *item.glob("n.0/**/*")]):
            key = str(file.relative_to(item))
            database.with_transaction(transaction)[key] = file.read_bytes()
    with suppress(ValueError):
        tree = json.loads((item / "_METADATA").read_text()) | {"use_ocdbt": True}
        (item / "_METADATA").write_text(json.dumps(tree))


def fuzz_tree(rng, step):
    change(rng, step, mutate_json, "_METADATA")


def fuzz_step(rng, step):
    (step / "commit_success.txt").unlink()
    change(rng, step, mutate_json, "_CHECKPOINT_METADATA", "_strings.json", "metadata")


def fuzz_zarr(rng, step):
    change(rng, step, mutate_json, ".zarray", "zarr.json")
    if rng.random() < 0.5:
        as_database(step / "state")


def fuzz_chunk(rng, step):
    def mutate(rng, chunk):
        if not (step / "state/w/zarr.json").exists():
            return mutate_bytes(rng, chunk)
        body, index = chunk[:-20], chunk[-20:-4]
        if rng.random() < 0.5:
            body = mutate_bytes(rng, body)
        else:
            index = mutate_bytes(rng, index).ljust(16, b"\xff")[:16]
        return body + index + crc32c(index).to_bytes(4, "little")

    change(rng, step / "state/w", mutate, "[01].0", "c/[01]/0")


def fuzz_ocdbt(rng, step):
    def mutate(rng, stored):
        body = bytearray(stored[:-4])
        body[rng.randrange(12, len(body))] = rng.choice([0, 1, 2, 46, 47, 127, 128, 255])
        return bytes(body) + crc32c(bytes(body)).to_bytes(4, "little")

    as_database(step / "state")
    change(rng, step, mutate, "manifest.ocdbt", "nodes/*")


def exercise(path):
    reader = checkpoint.open(path)
    verdict = verify(reader)
    faulty = {fault.tensor for fault in verdict.damaged + verdict.unchecked}
    reader.files()
    for name in reader.keys():  # noqa: SIM118
        try:
            array = checkpoint.restore(path, {"it": None}, rename={"it": name}) and reader.read(
                name
            )
        except errors.InvalidArgumentError:  # None does not say whether a string is text
            array = reader.read(name)
        except errors.Error:
            assert name in faulty
            raise
        assert array.shape == reader.info(name).shape


@pytest.mark.parametrize("fuzz", [fuzz_tree, fuzz_step, fuzz_zarr, fuzz_chunk, fuzz_ocdbt])
def test_any_input_gives_values_or_a_clear_error(originals, tmp_path, fuzz):
    accepted, step = 0, tmp_path / "1"
    for seed in range(ROUNDS):
        shutil.copytree(originals / f"tiny{2 + seed % 2}/1", step)
        try:
            fuzz(random.Random(seed), step)
            exercise(tmp_path)
            accepted += 1
        except errors.Error as error:
            if isinstance(error, errors.ResourceExhaustedError | errors.InternalError):
                raise AssertionError(f"seed {seed} reached an allocation") from error
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        shutil.rmtree(step)
    assert 0 < accepted < ROUNDS  # or the mutations never get past the outermost check


@pytest.mark.parametrize("in_database", [False, True])
@pytest.mark.parametrize(
    "claim",
    [
        pytest.param({"shape": [2**40, 6]}, id="endless-chunks"),
        pytest.param({"shape": [2**40, 6], "chunks": [2**39, 6]}, id="huge-chunks"),
        pytest.param({"chunks": [2**40, 6]}, id="a-huge-chunk-of-a-small-array"),
    ],
)
def test_absurd_sizes_are_damage_and_cost_no_memory(originals, tmp_path, claim, in_database):
    item = shutil.copytree(originals / "tiny2/1/state", tmp_path / "item")
    file = item / "w/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | claim))
    if in_database:
        as_database(item)
    reader = checkpoint.open(item)
    tracemalloc.start()
    try:
        with pytest.raises(errors.DataLossError):
            reader.read("w", (slice(1), ...))
        assert "w" in {fault.tensor for fault in verify(reader).damaged}
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", ["../state/w", "/etc", "a\0", "\ud800"])
def test_a_leaf_cannot_name_a_file_outside_its_item(originals, tmp_path, key):
    item = shutil.copytree(originals / "tiny2/1", tmp_path / "1") / "state"
    text = (item / "_METADATA").read_text()
    (item / "_METADATA").write_text(text.replace('"key": "w"', f'"key": {json.dumps(key)}'))
    with pytest.raises(errors.DataLossError, match="not a file in it"):
        checkpoint.open(item)
