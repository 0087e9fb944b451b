"""Mutates what PyTorch wrote, then repairs the checksums, so that the parsers see the lie.

Whatever the bytes, a reader gives values or one of podslice's errors, and allocates little.
FUZZ_ROUNDS sets how many seeds each parser gets.
"""

import collections
import io
import os
import pickle
import pickletools
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint.formats.torch import archives, pickles, trees
from cluster.checkpoint.tools.comparing import compare
from cluster.checkpoint.tools.verifying import verify

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
NUMBERS = [0, 1, 2, 3, 7, -1, 255, 2**31 - 1, 2**32 - 1, 2**40, 2**62, 2**63 - 1, 2**64 - 1]
ODD = [*NUMBERS, None, True, 1.5, "", "0", "1", "..", "\ud800", b"\xff", (), [], {}, (1,) * 70]


def zipped(records):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    torch = pytest.importorskip("torch")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    folder, base = tmp_path_factory.mktemp("seeds"), torch.arange(12.0).reshape(3, 4)
    state = {
        "w": [base, base.T[1:], torch.nn.Parameter(torch.ones(2)), torch.zeros(0, 2)],
        "new": (torch.ones(2, dtype=torch.uint16), torch.tensor([1j]).conj()),
        "n": {1: np.eye(2), 2: np.int8(1), 3: b"x", 4: collections.deque([1]), 5: base.shape},
        "c": [collections.Counter("a"), bytearray(1), 1j],
    }
    torch.save(state, folder / "zip")
    torch.save(state, folder / "legacy", _use_new_zipfile_serialization=False)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"a": {"w": base.T, "b": base[0]}, "n": (1, "x")}, checkpoint_id=folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, number = rng.randrange(len(data)), struct.pack("<Q", rng.choice(NUMBERS) % 2**64)
        fresh = rng.choice([rng.randbytes(1), number[:2], number[:4], number])
        data[at : at + rng.choice([len(fresh)] * 9 + [0])] = fresh
    return bytes(data)


def mutate_pickle(rng, data):
    """Mostly swaps a value for another, which keeps the stack in step."""
    found = list(pickletools.genops(data))
    starts = [at for *_, at in found]
    codes = [data[at:end] for at, end in zip(starts, [*starts[1:], len(data)], strict=True)]
    values = [n for n, (op, *_) in enumerate(found) if op.stack_after and not op.stack_before]
    values = [n for n in values if codes[n] != pickle.MARK]
    for _ in range(rng.randint(1, 3)):
        how, at = rng.randrange(10), rng.choice(values)
        if how < 5:
            codes[at] = pickletools.optimize(pickle.dumps(rng.choice(ODD), 3))[2:-1]
        elif how < 9:
            codes[at] = codes[rng.choice(values)]
        else:
            codes[rng.randrange(len(codes))] = rng.choice([b"", rng.randbytes(1), *codes])
    return b"".join(codes)


def exercise(path):
    reader = checkpoint.open(path)
    verdict = verify(reader)
    faulty = {fault.tensor for fault in verdict.damaged + verdict.unchecked}
    assert set(compare(reader, reader).unreadable) <= faulty
    for name in reader.keys():  # noqa: SIM118
        if name in faulty:
            with pytest.raises(errors.Error):
                reader.read(name)
        else:
            assert reader.read(name).shape == reader.info(name).shape
    return not faulty


def fuzz_zip(rng, seeds):
    return {"m.pt": mutate_bytes(rng, seeds["zip"])}


def fuzz_zip_directory(rng, seeds):
    start = seeds["zip"].index(b"PK\x01\x02")
    return {"m.pt": seeds["zip"][:start] + mutate_bytes(rng, seeds["zip"][start:])}


def fuzz_pickle(rng, seeds):
    with zipfile.ZipFile(io.BytesIO(seeds["zip"])) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name = next(iter(records))
    return {"m.pt": zipped(records | {name: mutate_pickle(rng, records[name])})}


def fuzz_legacy(rng, seeds):
    file, parts = io.BytesIO(seeds["legacy"]), []
    for _ in range(5):
        start = file.tell()
        *_, (_, _, last) = pickletools.genops(file)
        parts.append(seeds["legacy"][start : last + 1])
    parts.append(file.read())
    at = rng.choice([3, 3, 3, 4, 5])
    parts[at] = (mutate_bytes if at == 5 else mutate_pickle)(rng, parts[at])
    return {"m.pt": b"".join(parts)}


def fuzz_metadata(rng, seeds):
    return {
        "__0_0.distcp": seeds["__0_0.distcp"],
        ".metadata": mutate_pickle(rng, seeds[".metadata"]),
    }


def fuzz_chunks(rng, seeds):
    return {
        "__0_0.distcp": mutate_bytes(rng, seeds["__0_0.distcp"]),
        ".metadata": seeds[".metadata"],
    }


@pytest.mark.parametrize(
    "fuzz", [fuzz_zip, fuzz_zip_directory, fuzz_pickle, fuzz_legacy, fuzz_metadata, fuzz_chunks]
)
def test_any_input_gives_values_or_a_clear_error(tmp_path, seeds, fuzz):
    accepted = 0
    for seed in range(ROUNDS):
        for name, content in fuzz(random.Random(seed), seeds).items():
            (tmp_path / name).write_bytes(content)
        try:
            accepted += exercise(tmp_path)
        except (errors.DataLossError, errors.UnimplementedError, errors.NotFoundError):
            pass
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert 0 < accepted < ROUNDS  # or the mutations never get past the outermost check


def with_item(codes):
    """A file of {"x": what the opcodes make, "ok": 1}."""
    return zipped({"a/data.pkl": b"\x80\x02}(\x8c\x01x" + codes + b"\x8c\x02okK\x01u."})


def text(size):
    return pickle.BINUNICODE + struct.pack("<I", size) + b"a" * size


DOUBLING = b"K\x01" + b"q\x00h\x00\x86" * 200  # a tuple of 2**200 ones
ENCODE = b"c_codecs\nencode\nq\x01" + text(100_000) + b"\x8c\x06latin1\x86q\x02R"


@pytest.mark.parametrize(
    "codes",
    [
        pytest.param(b"K\x01r\xff\xff\xff\xff", id="huge-memo-index"),
        pytest.param(b"\x96" + struct.pack("<Q", 2**40), id="huge-bytearray"),
        pytest.param(b"\x8e" + struct.pack("<Q", 2**63), id="huge-bytes"),
        pytest.param(b"K\x01" + b"\x85" * 100_000, id="deep-nest"),
        pytest.param(b"}K\x01" + b"\x85" * 100_000 + b"K\x01s", id="deep-key"),
        pytest.param(b"}" + DOUBLING + b"K\x01s", id="doubling-key"),
        pytest.param(DOUBLING, id="doubling-value"),
        pytest.param(b"]q\x00(h\x00h\x00e", id="cycle"),
        pytest.param(b"](" + text(100_000) + b"q\x00" + b"h\x00" * 10_000 + b"e", id="one-text"),
        pytest.param(b"](" + ENCODE + b"h\x01h\x02R" * 2_000 + b"e", id="one-argument"),
    ],
)
def test_a_short_pickle_cannot_ask_for_much(tmp_path, monkeypatch, codes):
    monkeypatch.setattr(trees, "MAX_ITEMS", 20_000)
    (path := tmp_path / "m.pt").write_bytes(with_item(codes))
    tracemalloc.start()
    try:
        try:
            reader = checkpoint.open(path)
        except errors.DataLossError as error:
            assert "truncated" in str(error) or "again and again" in str(error)  # noqa: PT017
        else:
            assert reader.read("ok") == 1
            assert len(reader.keys()) <= 20_000
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [
        (archives, "MAX_PICKLE_BYTES", "pickle .* limit of 30 bytes"),
        (archives, "MAX_OPCODES", "pickle .* limit of 30 opcodes"),
        (archives, "MAX_DIRECTORY_BYTES", "zip directory .* limit of 30 bytes"),
    ],
)
def test_each_limit_is_stated(tmp_path, monkeypatch, module, limit, words):
    monkeypatch.setattr(module, limit, 30)
    (tmp_path / "m.pt").write_bytes(zipped({"a/data.pkl": pickle.dumps(list(range(50)))}))
    with pytest.raises(errors.ResourceExhaustedError, match=words):
        checkpoint.open(tmp_path / "m.pt")


def test_past_the_limit_of_items_the_longest_lists_are_left_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_ITEMS", 30)
    state = {"endless": [0] * 30, "long": [0] * 20, "rest": [0] * 10}
    (tmp_path / "m.pt").write_bytes(zipped({"a/data.pkl": pickle.dumps(state)}))
    reader = checkpoint.open(tmp_path / "m.pt")
    assert reader.keys() == ["endless", "long", *(f"rest/{n}" for n in range(10))]
    with pytest.raises(errors.UnimplementedError, match="limit of 30 items"):
        reader.read("long")


@pytest.mark.parametrize("protocol", range(1, 6))
def test_plain_values_parse_as_the_standard_library_reads_them(protocol):
    value = [*NUMBERS, -(9**99), True, False, None, 0.1, "é" * 300, (), (1,), (1, 2, 3, 4), [[]]]
    value += [[str(number) for number in range(1100)]] * 2
    assert repr(pickles.parse(pickle.dumps(value, protocol), 10_000).root) == repr(value)
