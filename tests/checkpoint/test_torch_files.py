"""Files that torch.save wrote, in both of its formats."""

import argparse
import collections
import io
import json
import os
import pickle
import random
import re
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from cluster import checkpoint, errors
from cluster.checkpoint.formats.torch import reader as torch_reader
from cluster.checkpoint.formats.torch import views
from cluster.checkpoint.pieces.tiling import split
from cluster.checkpoint.tools.comparing import compare
from cluster.checkpoint.tools.verifying import verify
from cluster.cli.app import app
from cluster.core import boxes
from cluster.storage.files import DISK
from cluster.storage.posix import DiskSource

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")

SETUP = Path(__file__).parents[2] / "scripts" / "setup_transformers"
VERSION = re.search(r"^version=(\S+)", SETUP.read_text(), re.M)[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TRANSFORMERS = CACHE / "podslice" / f"transformers-{VERSION}-{sys.implementation.cache_tag}"
DTYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz""".split()  # noqa: SIM905


def save(state, path, kind="zip", **options):
    torch.serialization.set_crc32_options(kind != "no-crc")
    try:
        torch.save(state, path, _use_new_zipfile_serialization=kind != "legacy", **options)
    finally:
        torch.serialization.set_crc32_options(True)
    return path


every_kind = pytest.mark.parametrize("kind", ["zip", "no-crc", "legacy"])


def ckpt(*args):
    result = CliRunner().invoke(app, ["ckpt", *map(str, args), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def rezip(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old:
        records = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", **options) as new:
        for name, data in records.items():
            if data is not None:
                new.writestr(name, data)


def trained(steps):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(
        torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 7)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), 0.1 + steps)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    for _ in range(steps):
        model(torch.arange(7)).square().sum().backward()
        optimizer.step()
        schedule.step()
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    return {name: part.state_dict() for name, part in parts.items()}


def everything():
    base, waves = torch.arange(60.0).reshape(3, 4, 5), torch.tensor([1 + 2j, 3 - 4j])
    noted = torch.ones(2)
    noted.note = argparse.Namespace()
    return {
        **trained(2),
        "dtypes": {name: torch.arange(6).to(getattr(torch, name)) for name in DTYPES},
        "views": [base, base[1], base.permute(2, 0, 1), base[:, ::2, 3], base[0, 0].expand(3, 5)],
        "lazy": (waves.conj(), waves.clone().conj().imag),
        "odd": [torch.tensor(3.5), torch.zeros(0, 3), torch.nn.Parameter(torch.ones(2)), noted],
        "python": [1, -(2**63), 2**64 - 1, -(3**99), 0.1, True, 1j, "é\ud800", b"\xff", b"", None],
        "numpy": [np.arange(6, dtype=">i2").reshape(2, 3), np.eye(2, 3).T, np.float32(2), np.True_],
        "keys": {1: 1, 2.5: 2, None: 3, ("a", 1): 4, False: 5, "a/b é": 6, "empty": {}},
        "containers": [
            collections.deque([1.5, 2.0], 4),
            collections.defaultdict(list, a=[1]),
            bytearray(b"ab"),
            torch.Size([2, 3]),
        ],
        "random": [random.Random(0).getstate(), torch.get_rng_state()],
    }


@every_kind
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_leaves_have_the_names_and_bits_that_podslice_gives_them(tmp_path, kind, protocol):
    state = everything()
    checkpoint.save(tmp_path / "ours", state)
    theirs = checkpoint.open(save(state, tmp_path / "é[1].pt", kind, pickle_protocol=protocol))
    assert compare(checkpoint.open(tmp_path / "ours"), theirs).same
    assert {"model/2.weight", "optimizer/state/0/exp_avg", "keys/('a', 1)"} < set(theirs.keys())
    assert theirs.has_checksums == (kind == "zip")


@every_kind
def test_a_new_model_and_optimizer_restore(tmp_path, kind):
    saved = trained(2)
    restored = checkpoint.restore(save(saved, tmp_path / "last.ckpt", kind), trained(0))
    assert restored["schedule"] == saved["schedule"]
    assert restored["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]
    torch.testing.assert_close(restored["model"], saved["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        restored["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0
    )


def test_a_bare_tensor_has_a_name(tmp_path):
    assert checkpoint.open(save(torch.arange(3), tmp_path / "t")).read("tensor").sum() == 3


def random_view(rng, base):
    view = base[rng.randrange(3) :][:720].view(rng.choice([(720,), (24, 30), (6, 10, 12)]))
    view = view[tuple(slice(rng.randrange(3), None, rng.choice([1, 1, 2, 5])) for _ in view.shape)]
    view = view.permute(rng.sample(range(view.ndim), view.ndim))
    return view.unsqueeze(1).expand(-1, rng.choice([1, 3]), *view.shape[1:])


@every_kind
def test_any_window_of_any_view(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(views, "BLOCK_BYTES", 96)
    monkeypatch.setattr(views, "WINDOW_BYTES", 384)
    monkeypatch.setattr(torch_reader, "BAND_BYTES", 512)
    rng, base = random.Random(0), torch.arange(725, dtype=torch.int32)
    state = {str(number): random_view(rng, base) for number in range(30)}
    reader = checkpoint.open(save(state, tmp_path / "m.pt", kind))
    share = pickle.loads(pickle.dumps(reader.subset(dict.fromkeys(state, (0,))))).through(DISK)
    for name, tensor in state.items():
        expected, whole = tensor.numpy(), boxes.whole(tensor.shape)
        index = tuple(slice(rng.randrange(size), None) for size in tensor.shape)
        np.testing.assert_array_equal(reader.read(name), expected)
        np.testing.assert_array_equal(share.read(name, index), expected[index])
        for chunks in (reader.chunks(name, 200), share.stream(name, whole, 200)):
            for wanted, (box, values) in zip(split(whole, 50), chunks, strict=True):
                assert box == wanted
                np.testing.assert_array_equal(values, expected[boxes.index(box)])


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_into = [], DiskSource.read_into
    monkeypatch.setattr(
        DiskSource, "read_into", lambda *args: sizes.append(len(args[2])) or read_into(*args)
    )
    return sizes


def test_large_views_are_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "WINDOW_BYTES", 256 << 10)
    monkeypatch.setattr(torch_reader, "BAND_BYTES", 2 << 20)
    base = torch.arange(1 << 23, dtype=torch.int32).reshape(4096, 2048)
    state = {"transposed": base.T, "offset": base[1:], "column": base[:, 5]}
    reader = checkpoint.open(save(state, tmp_path / "m.pt"))
    tracemalloc.start()
    try:
        for name, tensor in state.items():
            np.testing.assert_array_equal(reader.read(name, np.s_[3:5]), tensor[3:5])
            total = sum(int(values.sum()) for _, values in reader.chunks(name, 1 << 20))
            assert total == tensor.sum()
        assert tracemalloc.get_traced_memory()[1] < base.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_shared_storage_is_checked_once_and_not_for_each_view(tmp_path, bytes_read):
    state = dict(enumerate(torch.rand(16 << 18).chunk(16)))
    path = save(state, tmp_path / "flat.pt")
    assert not verify(checkpoint.open(path)).damaged
    assert sum(bytes_read) < 2.2 * path.stat().st_size


def test_a_view_is_checked_on_every_read(tmp_path):
    base = torch.arange(1 << 17, dtype=torch.int32)
    path = save({"tail": base[-9:]}, tmp_path / "m.pt")
    reader, status = checkpoint.open(path), path.stat()
    reader.read("tail")
    flip(path, path.read_bytes().index(base[-2:].numpy().tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(errors.DataLossError, match="fail their checksum"):
        reader.read("tail")


@pytest.mark.parametrize(
    ("victim", "names"),
    [("small", {"small"}), ("large", {"large", "tied"}), ("shared", {"head", "turned"})],
)
def test_verify_finds_a_flipped_bit_that_pytorch_loads(tmp_path, victim, names):
    torch.manual_seed(0)
    bases = {"small": torch.rand(4), "large": torch.rand(5 << 19), "shared": torch.rand(300, 300)}
    state = {"small": bases["small"], "large": bases["large"], "tied": bases["large"]}
    state |= {"head": bases["shared"][0], "turned": bases["shared"].T}
    path = save(state, tmp_path / "m.pt")
    assert ckpt("verify", path)[0] == 0
    flip(path, path.read_bytes().index(bases[victim].reshape(-1)[-3:].numpy().tobytes()))
    assert torch.load(path).keys() == state.keys()
    status, report = ckpt("verify", path)
    assert (status, report["damaged_files"]) == (1, [str(path)])
    assert {fault["tensor"] for fault in report["damaged"]} == names
    for name in names:
        with pytest.raises(errors.DataLossError, match=f"'{name}'.*fail their checksum"):
            checkpoint.restore(path, {name: state[name]})


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    state = {"w": torch.arange(6.0).reshape(2, 3).T, "b": torch.ones(2), "step": 7}
    path, caught = save(state, tmp_path / "m.pt"), 0
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            reader = checkpoint.open(path)
            found = {name: reader.read(name).tolist() for name in reader.keys()}  # noqa: SIM118
        except (errors.DataLossError, errors.UnimplementedError):
            caught += 1
        else:
            assert found == {"w": [[0, 3], [1, 4], [2, 5]], "b": [1, 1], "step": 7}, at
    assert 300 < caught < len(sound)


@every_kind
def test_a_truncated_or_replaced_file_is_refused(tmp_path, kind):
    path = save({"w": torch.ones(100)}, tmp_path / "m.pt", kind)
    reader, sound = checkpoint.open(path), path.read_bytes()
    for size in (0, 3, 40, 200, len(sound) - 30):
        path.write_bytes(sound[:size])
        with pytest.raises(errors.DataLossError, match=r"truncated|does not start as"):
            checkpoint.open(path)
    save({"w": torch.zeros(200)}, path, kind)
    with pytest.raises(errors.FailedPreconditionError, match="changed after it was opened"):
        reader.read("w")


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.system, (f"touch {self.path}",)


class Scaled(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_what_is_not_on_the_list_is_named_and_left_unread(tmp_path, kind):
    loop = [1]
    loop.append(loop)
    odd = {
        "system": Command(tmp_path / "ran"),
        "argparse.Namespace": argparse.Namespace(w=torch.ones(3)),
        "linear.Linear": torch.nn.Linear(2, 2),
        "Scaled": torch.ones(2).as_subclass(Scaled),
        "sparse": torch.eye(2).to_sparse(),
        "qtensor": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint32),
        "meta": torch.ones(2, device="meta"),
        "complex32": torch.zeros(2, dtype=torch.complex32),
        "NumPy array": np.array([None]),
        "set": {1},
        "repeats its elements": torch.ones(1).expand(1 << 40),
    }
    state = {**odd, "loop": loop, "a/b": 1, "a": {"b": 2}, "w": torch.arange(3.0)}
    reader = checkpoint.open(path := save(state, tmp_path / "m.pt", kind))
    words = {**{name: name for name in odd}, "loop/1": "holds itself", "a/b": "with one name"}
    for name, word in words.items():
        with pytest.raises(errors.UnimplementedError, match=f"stores it as .*{word}.*unread"):
            reader.read(name)
    assert checkpoint.restore(path, {"w": np.zeros(3, "f")})["w"].tolist() == [0, 1, 2]
    verdict = verify(reader)
    assert ({fault.tensor for fault in verdict.unchecked}, verdict.damaged) == (set(words), [])
    with pytest.raises(errors.UnimplementedError, match=r"linear\.Linear.*state_dict"):
        checkpoint.open(save(odd["linear.Linear"], path, kind))
    assert not (tmp_path / "ran").exists()


class OnDevice:
    """Pickles as a tensor on a TPU does."""

    def __init__(self, rebuild, data, dtype):
        self.reduced = rebuild, (data, dtype, "xla:0", False)

    def __reduce__(self):
        return self.reduced


def test_tensors_from_a_device_with_no_storages(tmp_path):
    values, utils = torch.tensor([1.5, -2], dtype=torch.bfloat16), torch._utils
    state = [
        OnDevice(utils._rebuild_device_tensor_from_cpu_tensor, values, values.dtype),
        OnDevice(utils._rebuild_device_tensor_from_numpy, values.float().numpy(), values.dtype),
    ]
    for found in checkpoint.restore(save(state, tmp_path / "m.pt"), [values * 0] * 2):
        assert torch.equal(found, values)


def test_a_zip_that_another_tool_or_a_big_endian_machine_wrote(tmp_path):
    def big_endian(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else data

    state = {"plain": torch.rand(5), "turned": torch.rand(2, 3, dtype=torch.complex64).T}
    rezip(path := save(state, tmp_path / "m.pt"), big_endian)
    torch.testing.assert_close(torch.load(path), state, rtol=0, atol=0)
    torch.testing.assert_close(checkpoint.restore(path, state), state, rtol=0, atol=0)
    rezip(path, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(errors.UnimplementedError, match="compressed"):
        checkpoint.open(path)


def test_a_legacy_pickle_of_any_length(tmp_path):
    state = {"first": "x" * (1 << 20), "w": torch.arange(3)}
    assert checkpoint.open(save(state, tmp_path / "m.pt", "legacy")).read("w").sum() == 3


def test_an_index_names_the_files_and_a_missing_one_costs_only_its_tensors(tmp_path):
    homes = {name: f"pytorch_model-0000{n}-of-00003.bin" for n, name in enumerate("abc", 1)}
    save({"a": torch.ones(2)}, tmp_path / homes["a"])
    save({"other": torch.ones(2)}, tmp_path / homes["b"], "legacy")
    with pytest.raises(errors.NotFoundError, match=r"shards .* but no \*.bin.index.json"):
        checkpoint.open(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    reader = checkpoint.open(tmp_path)
    assert (reader.keys(), reader.read("a").tolist()) == (["a", "b", "c"], [1, 1])
    assert {f.tensor: Path(f.file).name for f in verify(reader).damaged} == {
        name: homes[name] for name in "bc"
    }


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        pytest.param(["optimizer.pt", "pytorch_model.bin"], "pytorch_model.bin", id="trainer"),
        pytest.param(["pytorch_model.bin", "model.safetensors"], "model.safetensors", id="both"),
        pytest.param(["adapter_model.bin", "training_args.bin"], "adapter_model.bin", id="adapter"),
        pytest.param(["consolidated.00.pth", ".hidden.pt"], "consolidated.00.pth", id="only-one"),
    ],
)
def test_a_directory_opens_its_weights(tmp_path, files, chosen):
    for file in files:
        if file.endswith(".safetensors"):
            checkpoint.write(tmp_path / file, {"w": 1})
        else:
            save({"w": 1}, tmp_path / file)
    assert checkpoint.open(tmp_path).path == str(tmp_path / chosen)


@pytest.mark.parametrize(
    ("files", "error", "words"),
    [
        ({"a.pt": b"", "b.pt": b""}, errors.InvalidArgumentError, "a.pt, b.pt: open one by name"),
        ({"pytorch_model.bin": b"version https://"}, errors.DataLossError, "git lfs pull"),
        ({"model.pt": pickle.dumps({})}, errors.DataLossError, "does not start as torch.save's"),
        ({"__0_0.distcp": b""}, errors.NotFoundError, "the save did not finish"),
        ({"step-7/.metadata": b""}, errors.InvalidArgumentError, r"holds .*: open .*/step-7$"),
        ({"__0.metadata": b""}, errors.UnimplementedError, "use_collectives"),
    ],
)
def test_a_directory_that_does_not_open_says_why(tmp_path, files, error, words):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=words):
        checkpoint.open(tmp_path)


@pytest.mark.skipif(not TRANSFORMERS.is_dir(), reason="run scripts/setup_transformers first")
def test_a_hugging_face_models_bin_equals_its_safetensors(run_python, tmp_path):
    script = """
        import huggingface_hub, torch, transformers
        config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99)
        model = transformers.GPT2LMHeadModel(config).to(torch.bfloat16)
        model.save_pretrained("safe")
        for folder, size in ("whole", 10**9), ("sharded", 10**4):
            config.save_pretrained(folder)
            huggingface_hub.save_torch_state_dict(
                model.state_dict(), folder, max_shard_size=size, safe_serialization=False
            )
            _, faults = type(model).from_pretrained(folder, output_loading_info=True)
            assert not any(faults.values()), faults
    """
    run_python(script, env={"PYTHONPATH": str(TRANSFORMERS), "HF_HUB_OFFLINE": "1"})
    for folder, file in ("whole", "pytorch_model.bin"), ("sharded", "pytorch_model.bin.index.json"):
        _, report = ckpt("diff", tmp_path / folder, tmp_path / "safe")
        assert report["a"] == str(tmp_path / folder / file)
        assert report["only_in_a"] == ["lm_head.weight"]  # tied, so safetensors leaves it out
        assert report["identical"] == len(checkpoint.open(tmp_path / "safe").keys()) == 28
