"""`podslice ckpt` on a store makes about as many requests as a restore."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import checkpoint
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.checkpoint.tools import batching
from cluster.cli.app import app
from cluster.core import boxes

pytestmark = pytest.mark.slow

FILES = 2


def ckpt(*args, status=0):
    result = CliRunner().invoke(app, ["ckpt", *map(str, args), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def save(s3, folder, arrays, axis, cuts):
    """Each data file gets a run of the cuts of every tensor."""
    with begin(f"{folder}/a", [f"part-{n}" for n in range(FILES)]) as transaction:
        parts = {destination: [] for destination in transaction.destinations}
        for name, array in arrays.items():
            box, step = list(boxes.whole(array.shape)), array.shape[axis] // cuts
            for cut in range(cuts):
                box[axis] = (cut * step, (cut + 1) * step)
                piece = Piece(name, array.shape, tuple(box), array[boxes.index(box)])
                parts[transaction.destinations[cut * FILES // cuts]].append(piece)
        write_parts(parts)
        transaction.commit()
    for file in folder.iterdir():
        s3.put(file.name, file.read_bytes())


def model(tensors, shape):
    """In an order that is not that of the names."""
    rng = np.random.default_rng(0)
    return {f"layer{n}": rng.random(shape, np.float32) for n in rng.permutation(tensors)}


def requests_of(proxy, call):
    proxy.requests.clear()
    call()
    return len(proxy.requests)


@pytest.mark.parametrize(
    ("tensors", "shape", "axis", "cuts", "batch_bytes"),
    [
        pytest.param(300, (16, 16), 1, 4, None, id="small-tensors"),
        pytest.param(300, (16, 16), 1, 4, 1 << 20, id="several-batches"),
        pytest.param(1, (100, 1200), 1, 1200, None, id="one-tensor-in-columns"),
        pytest.param(1, (100, 1200), 1, 1200, 1 << 20, id="columns-of-more-than-a-batch"),
        pytest.param(1, (1200, 100), 0, 1200, 1 << 20, id="rows-of-more-than-a-batch"),
    ],
)
def test_1200_small_pieces_take_the_requests_of_a_restore(
    s3, proxy, tmp_path, monkeypatch, tensors, shape, axis, cuts, batch_bytes
):
    if batch_bytes:
        monkeypatch.setattr(batching, "BATCH_BYTES", batch_bytes)
        monkeypatch.setattr(batching, "STREAM_BYTES", 1 << 17)
    arrays, url = model(tensors, shape), f"{s3.url}/a"
    save(s3, tmp_path, arrays, axis, cuts)
    checkpoint.write(tmp_path / "whole", arrays)
    restore = requests_of(proxy, lambda: checkpoint.restore(url, arrays))
    for call in (
        ["verify", url],
        ["diff", tmp_path / "whole", url],
        ["convert", url, tmp_path / "b"],
        ["convert", url, tmp_path / "c.safetensors"],
        ["convert", url, tmp_path / "hf", "--max-shard-size=5GB"],
    ):
        assert requests_of(proxy, lambda call=call: ckpt(*call)) <= 2 * restore < 200, call
    assert requests_of(proxy, lambda: ckpt("diff", url, url)) <= 2 * 2 * restore
    for copy in ("b", "c.safetensors", "hf"):
        reader = checkpoint.open(tmp_path / copy)
        np.testing.assert_equal({name: reader.read(name) for name in arrays}, arrays)


def test_damage_among_1200_pieces_is_found_without_a_request_for_each(s3, proxy, tmp_path):
    arrays, url = model(300, (16, 16)), f"{s3.url}/a"
    save(s3, tmp_path, arrays, 0, 4)
    checkpoint.write(tmp_path / "whole", arrays)
    file, names = "a.data-00001-of-00002", list(arrays)
    content = bytearray(s3.get(file))
    for tensor in (7, 200):
        content[tensor * 512] ^= 1
    s3.put(file, bytes(content))
    proxy.requests.clear()
    found = [(each["tensor"], each["file"]) for each in ckpt("verify", url, status=1)["damaged"]]
    assert found == sorted((names[tensor], f"{s3.url}/{file}") for tensor in (7, 200))
    assert len(proxy.requests) < 200
    report = ckpt("diff", url, tmp_path / "whole", status=1)
    assert [each["name"] for each in report["unreadable"]] == [name for name, _ in found]
    assert report["identical"] == 298
