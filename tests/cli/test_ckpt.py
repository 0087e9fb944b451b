import json
import os
import pty
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from cluster import checkpoint
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.directory.state_file import write_state
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.checkpoint.formats.safetensors.reader import DTYPES
from cluster.cli.app import app
from cluster.core import boxes
from cluster.core.dtypes import as_dtype

pytestmark = pytest.mark.slow

W = np.arange(24, dtype=np.float16).reshape(4, 6)
ROWS = [((0, 2), (0, 6)), ((2, 4), (0, 6))]
COLUMNS = [((0, 4), (0, 3)), ((0, 4), (3, 6))]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ckpt(*args, status=0):
    result = CliRunner().invoke(app, ["ckpt", *args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def save_cut(prefix, cuts, **arrays):
    """Each cut goes to a data file of its own."""
    with begin(prefix, [f"part-{n}" for n in range(len(cuts))]) as transaction:
        for destination, box in zip(transaction.destinations, cuts, strict=True):
            pieces = [Piece(name, a.shape, box, a[boxes.index(box)]) for name, a in arrays.items()]
            write_parts({destination: pieces})
        transaction.commit()


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_ls_of_a_directory_lists_the_latest_and_names_the_others(tmp_path):
    for step in (9, 10, 11):
        save_cut(f"run/ckpt-{step}", ROWS, w=W)
    paths = [str(tmp_path / f"run/ckpt-{step}") for step in (9, 10, 11)]
    assert ckpt("ls", "run", "--json")["other_checkpoints"] == paths
    write_state("run", "ckpt-11", ["ckpt-11"])
    report = ckpt("ls", "run", "--json")
    assert (report["path"], report["other_checkpoints"]) == (paths[2], paths[:2])
    assert report["tensors"] == [
        {"name": "w", "dtype": "float16", "shape": [4, 6], "bytes": 48, "pieces": 2}
    ]
    assert "w     float16  [4, 6]  48 B  2" in ckpt("ls", "run")
    (tmp_path / "run/ckpt-11.index").unlink()
    assert paths[0] in ckpt("ls", "run", status=1)


def test_names_are_never_markup_or_terminal_codes():
    checkpoint.write("[b]*", {"[/red]\x1b[2J\nx": 1})
    checkpoint.write("other", {"y": 1})
    for output in (ckpt("ls", "[b]*"), ckpt("diff", "[b]*", "other", status=1)):
        assert r"[/red]\x1b[2J\nx" in output
        assert "[b]*" in output


@pytest.mark.parametrize("command", ["ls", "verify"])
def test_a_missing_checkpoint_is_explained(command):
    assert ckpt(command, "absent", status=1).startswith("error: there is no checkpoint at")


def test_verify_lists_every_damaged_tensor_and_file(tmp_path):
    save_cut("c", [((n, n + 1), (0, 6)) for n in range(4)], a=W, b=W, c=W)
    assert "3 tensors, every checksum passes" in ckpt("verify", "c")
    files = sorted(tmp_path.glob("c.data-*"))
    flip(files[0], 0)
    flip(files[2], -1)
    report = ckpt("verify", "c", "--json", status=1)
    found = [(fault["tensor"], fault["file"]) for fault in report["damaged"]]
    assert found == [("a", str(files[0])), ("c", str(files[2]))]
    files[1].unlink()
    files[3].write_bytes(files[3].read_bytes()[:-1])
    assert ckpt("verify", "c", "--json", status=1)["damaged_files"] == list(map(str, files))
    assert "3 of 3 tensors damaged" in ckpt("verify", "c", status=1)
    flip(tmp_path / "c.index", 9)
    assert ckpt("verify", "c", "--json", status=1)["damaged_files"] == [str(tmp_path / "c.index")]


def test_every_command_notices_a_gap(tmp_path):
    save_cut("c", ROWS[:1], w=W)
    for call in (["verify", "c"], ["diff", "c", "c"], ["convert", "c", "out"]):
        assert "lacks 12 elements" in ckpt(*call, status=1)
    assert not list(tmp_path.glob("out*"))


def test_verify_says_that_safetensors_has_no_checksums(tmp_path):
    save_file({"w": W}, "m.safetensors")
    assert "no checksums" in ckpt("verify", "m.safetensors")
    assert ckpt("verify", "m.safetensors", "--json")["checksums"] is False
    os.truncate("m.safetensors", os.path.getsize("m.safetensors") - 1)
    assert "truncated" in ckpt("verify", "m.safetensors", status=1)


def test_diff_sees_through_slicing_and_format():
    odd = np.where(W == 5, np.float16("nan"), W)
    save_cut("rows", ROWS, w=odd)
    save_cut("columns", COLUMNS, w=odd)
    save_file({"w": odd}, "m.safetensors")
    assert "The same" in ckpt("diff", "rows", "columns")
    assert ckpt("diff", "m.safetensors", "columns", "--json")["same"]


def test_diff_reports_names_shapes_and_dtypes():
    checkpoint.write("a", {"old": 1, "shape": W, "dtype": W, "same": "text"})
    checkpoint.write("b", {"new": 1, "shape": W.T, "dtype": W.view("i2"), "same": "text"})
    assert ckpt("diff", "a", "b", status=1).splitlines()[2:] == [
        "only in A: old",
        "only in B: new",
        "dtype: float16 [4, 6] in A, int16 [4, 6] in B",
        "shape: float16 [4, 6] in A, float16 [6, 4] in B",
        "1 tensor identical, 4 not.",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "a", "b", "expected"),
    [
        pytest.param("f4", [1, 2, 3], [1, 4, 2.5], (2, 0, 2.0, [1]), id="largest"),
        pytest.param("f4", [0.0], [-0.0], (1, 0, 0.0, [0]), id="signed-zero"),
        pytest.param("f4", [np.nan, 1], [-np.nan, np.nan], (2, 2, None, None), id="other-nans"),
        pytest.param("f8", [1.0], [np.inf], (1, 0, "Infinity", [0]), id="infinite"),
        pytest.param("i8", [2**62], [2**62 + 1], (1, 0, 1, [0]), id="beyond-float64"),
        pytest.param("i8", [-(2**63)], [2**63 - 1], (1, 0, 2**64 - 1, [0]), id="no-overflow"),
        pytest.param("c16", [1, np.inf], [1, complex(np.inf, 2)], (1, 0, 2.0, [1]), id="complex"),
        pytest.param(ml_dtypes.bfloat16, 1, 1.5, (1, 0, 0.5, []), id="scalar"),
        pytest.param(ml_dtypes.int4, [-8], [7], (1, 0, 15, [0]), id="int4"),
        pytest.param(bool, [True], [False], (1, 0, 1, [0]), id="bool"),
        pytest.param(object, [b"a", b"b"], [b"a", b"b\0"], (1, 0, None, None), id="strings"),
    ],
)
def test_diff_counts_and_measures(dtype, a, b, expected):
    checkpoint.write("a", {"w": np.array(a, dtype)})
    checkpoint.write("b", {"w": np.array(b, dtype)})
    (change,) = ckpt("diff", "a", "b", "--json", status=1)["changed"]
    assert tuple(change[key] for key in ("elements", "nans", "largest", "largest_at")) == expected
    assert f"w: differs in {expected[0]} of" in ckpt("diff", "a", "b", status=1)


def test_convert_both_ways_keeps_every_bit_of_every_dtype(tmp_path):
    noise = np.random.default_rng(0).bytes(24)
    arrays = {code: np.frombuffer(noise, as_dtype(name), 3) for code, name in DTYPES.items()}
    arrays |= {"BOOL": np.array([True, False, True]), "é": np.array(7), "none": np.ones((0, 2))}
    checkpoint.write("a", arrays)
    ckpt("convert", "a", "new/m.safetensors")
    loaded = dict(safetensors.deserialize((tmp_path / "new/m.safetensors").read_bytes()))
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (loaded[name]["shape"], loaded[name]["data"]) == (list(array.shape), array.tobytes())
    assert all(loaded[code]["dtype"] == code for code in DTYPES)
    assert ckpt("convert", "new", "b", "--json")["format"] == "bundle"
    ckpt("diff", "a", "b")


def test_convert_joins_sharded_safetensors_and_keeps_their_notes(tmp_path):
    homes = {"a": "m-00001-of-00002.safetensors", "b": "m-00002-of-00002.safetensors"}
    for name, file in homes.items():
        save_file({name: W}, file, {"format": "pt"})
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert "would replace the source" in ckpt("convert", ".", homes["b"], status=2)
    ckpt("convert", ".", "one.safetensors")
    np.testing.assert_equal(load_file("one.safetensors"), {"a": W, "b": W})
    assert safetensors.safe_open("one.safetensors", "np").metadata() == {"format": "pt"}


def test_convert_names_up_front_what_the_target_cannot_hold(tmp_path):
    odd = {"words": "text", "wide": np.complex128(1), "__metadata__": 1}
    checkpoint.write("a", {"w": W, **odd})
    output = ckpt("convert", "a", "m.safetensors", status=2)
    assert all(word in output for word in [*odd, "--skip-unsupported"])
    assert not list(tmp_path.glob("m.*"))
    report = ckpt("convert", "a", "m.safetensors", "--skip-unsupported", "--json")
    assert {each["name"] for each in report["skipped"]} == odd.keys()
    assert list(load_file("m.safetensors")) == ["w"]


@pytest.mark.parametrize("target", ["b", "b.safetensors"])
def test_a_failed_conversion_changes_no_file(tmp_path, target):
    save_cut("a", COLUMNS, v=W, w=W)
    ckpt("convert", "a", target)
    flip(max(tmp_path.glob("a.data-*")), -1)
    before = contents(tmp_path)
    assert "checksum" in ckpt("convert", "a", target, status=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", ["a", "a.index", "link/a", "link", "m.safetensors.index.json"])
def test_convert_refuses_its_source_and_unusable_targets(tmp_path, target):
    checkpoint.write("a", {"w": W})
    (tmp_path / "link").symlink_to(tmp_path)
    ckpt("convert", "a", target, status=2)


MODEL = {
    "opt/m/w": W.astype("f4"),
    "params/h/0/kernel": W.astype("f4") / 7,
    "params/h/1/kernel": W.astype("f8") / 9,
    "params/[norm]": W,
    "step": np.array(7),
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--select params/h/*", "params/h/0/kernel params/h/1/kernel"),
        ("--select step --select *[norm]", "params/[norm] step"),
        ("--exclude opt/* --exclude *kernel", "params/[norm] step"),
        ("--select params/* --exclude */0/*", "params/[norm] params/h/1/kernel"),
        ("--select step --rename step=a\\=b", "a=b"),
        ("--select *l --rename params/*=* --rename h/*/kernel=h*.w", "h0.w h1.w"),
        ("--select *l --rename */*/kernel=*:*", "params:h/0 params:h/1"),
        ("--select *l --rename params/*=* --replace /=. --replace kernel=w", "h.0.w h.1.w"),
    ],
)
def test_convert_selects_and_renames(options, expected):
    checkpoint.write("a", MODEL)
    report = ckpt("convert", "a", "m.safetensors", *options.split(), "--json")
    loaded = load_file("m.safetensors")
    assert sorted(loaded) == expected.split()
    sources = {each["to"]: each["from"] for each in report["renamed"]}
    np.testing.assert_equal(loaded, {name: MODEL[sources.get(name, name)] for name in loaded})
    assert len(report["unselected"]) == len(MODEL) - len(loaded)


def test_a_pattern_that_is_a_name_means_only_that_name():
    checkpoint.write("a", {"w*": 1, "w1": 2, "?": 3, "a\nb": 4})
    ckpt("convert", "a", "b", "--select=w*", "--select=?", "--select=a*", "--rename=w*=*v")
    assert checkpoint.open("b").keys() == ["*v", "?", "a\nb"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--select params", "matches no tensor: a pattern matches whole names, so try 'params*'"),
        ("--select step --select stpe", "'stpe' matches no tensor: the closest name is 'step'"),
        ("--exclude ste?", "--exclude 'ste?' matches no tensor"),
        ("--exclude *", "leaves no tensor"),
        ("--select step --rename opt/*=*", "--rename 'opt/*' matches no tensor"),
        ("--replace .=/", "--replace '.' matches no tensor"),
        ("--replace =/", "--replace '' matches no tensor"),
        ("--rename *kernel=w", "both 'params/h/0/kernel' and 'params/h/1/kernel' would be named"),
        ("--rename opt/m/w=step", "both 'opt/m/w' and 'step' would be named 'step'"),
        ("--rename step=", "leaves 'step' with no name"),
        ("--rename step=__metadata__", "cannot hold this name"),
        ("--rename */h/*=*", "2 stars in '*/h/*' and 1 in '*'"),
        ("--rename step", "takes OLD=NEW"),
        ("--dtype int8", "not int8: use one of bfloat16, "),
        ("--dtype bf16", "not 'bf16': use one of bfloat16, "),
        ("--dtype step=float32", "--dtype 'step' matches no float tensor"),
        ("--select step --dtype float32", "there are none"),
        ("--max-shard-size 5GB", "names a file"),
        ("--max-shard-size 0", "such as 5GB"),
        ("--max-shard-size large", "such as 5GB"),
        ("--whole", "No such option"),
    ],
)
def test_convert_refuses_a_rule_before_it_writes(tmp_path, options, message):
    checkpoint.write("a", MODEL)
    assert message in ckpt("convert", "a", "new/m.safetensors", *options.split(), status=2)
    assert not (tmp_path / "new").exists()


def test_convert_casts_floats_and_says_which():
    checkpoint.write("a", MODEL)
    options = ["--dtype", "bfloat16", "--dtype", "*[norm]=float32", "--dtype", "opt/*=float32"]
    assert ckpt("convert", "a", "b", *options).splitlines()[:-1] == [
        "Cast 1 tensor from float16 to float32: 'params/[norm]'",
        "Cast 1 tensor from float32 to bfloat16: 'params/h/0/kernel'",
        "Cast 1 tensor from float64 to bfloat16: 'params/h/1/kernel'",
    ]
    dtypes = ["float32", "bfloat16", "bfloat16", "float32", "int64"]
    for (name, array), dtype in zip(MODEL.items(), dtypes, strict=True):
        found = checkpoint.open("b").read(name)
        assert (found.dtype, found.tobytes()) == (dtype, array.astype(as_dtype(dtype)).tobytes())


@pytest.mark.filterwarnings("error")
def test_every_float_type_casts_to_every_other():
    floats = [name for name in DTYPES.values() if "float" in name]
    values = np.array([0, -1.5, 96, np.nan])
    checkpoint.write("a", {name: values.astype(as_dtype(name)) for name in floats})
    for dtype in floats:
        ckpt("convert", "a", "b", "--dtype", dtype)
        for name in floats:
            found = checkpoint.open("b").read(name)
            assert found.dtype == dtype
            np.testing.assert_array_equal(found.astype("f8"), values)


@pytest.mark.parametrize(
    ("value", "dtype", "lost"),
    [(-1e9, "float16", "-inf"), (1e3, "float8_e4m3fn", "nan"), (np.inf, "float8_e4m3fn", "nan")],
)
def test_a_cast_that_overflows_changes_no_file(tmp_path, value, dtype, lost):
    checkpoint.write("a", {"mask": np.float32([-np.inf, np.nan]), "w": np.float32([1, value])})
    ckpt("convert", "a", "b", "--exclude=w", "--dtype=float16")
    before = contents(tmp_path)
    output = ckpt("convert", "a", "b", "--select=w", "--dtype", dtype, status=2)
    assert f"'w' holds {value:g}, which as {dtype} would be {lost}" in output
    assert contents(tmp_path) == before


def test_convert_shards_as_hugging_face_does(tmp_path):
    save_file(MODEL, "a.safetensors", {"by": "me"})
    report = ckpt("convert", "a.safetensors", "hf", "--max-shard-size", "0.2kB", "--json")
    assert report["shards"] == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in MODEL.values())
    found = {name: load_file(f"hf/{file}")[name] for name, file in index["weight_map"].items()}
    np.testing.assert_equal(found, MODEL)
    notes = safetensors.safe_open(f"hf/{report['shards'][0]}", "np").metadata()
    assert notes == {"format": "pt", "by": "me"}
    (tmp_path / "link").symlink_to("hf")
    assert "replace the source" in ckpt("convert", "hf", "link", "--max-shard-size=1GB", status=2)
    assert "1 file" in ckpt("convert", "a.safetensors", "hf/", "--max-shard-size", "1GiB")
    assert os.listdir("hf") == ["model.safetensors"]


def test_convert_rescues_what_is_whole_from_a_damaged_checkpoint(tmp_path):
    save_cut("a", COLUMNS, v=W, w=W)
    ckpt("convert", "a", "hf", "--max-shard-size=1")
    flip(max(tmp_path.glob("a.data-*")), -1)
    before = contents(tmp_path)
    assert "tensor 'w'" in ckpt("convert", "a", "hf", "--max-shard-size=1", status=1)
    assert contents(tmp_path) == before
    ckpt("convert", "a", "b", "--exclude", "w")
    np.testing.assert_array_equal(checkpoint.open("b").read("v"), W)


def test_tensorflow_reads_sliced_float16_and_strings_once_they_are_whole():
    tf = pytest.importorskip("tensorflow")
    words = np.array([b"%d" % n for n in range(24)], object).reshape(4, 6)
    save_cut("a", COLUMNS, w=W, words=words)
    ckpt("convert", "a", "b")
    reader = tf.train.load_checkpoint("./b")
    np.testing.assert_array_equal(reader.get_tensor("w"), W)
    assert reader.get_tensor("words").tolist() == words.tolist()


def test_variants_are_verified_and_compared_but_not_converted(tmp_path):
    tf = pytest.importorskip("tensorflow")
    iterator = iter(tf.data.Dataset.range(9))
    for prefix in "ab":
        next(iterator)
        tf.train.Checkpoint(iterator=iterator, w=tf.Variable(W)).write(f"./{prefix}")
    ckpt("verify", "a")
    ckpt("diff", "a", "a")
    changed = ckpt("diff", "a", "b", "--json", status=1)["changed"]
    assert [each["dtype"] for each in changed] == ["variant"]
    assert "only TensorFlow can write a variant" in ckpt("convert", "a", "c", status=2)
    file = next(tmp_path.glob("a.data-*"))
    flip(file, file.read_bytes().index(b"tensorflow::Iterator"))
    assert "iterator" in ckpt("verify", "a", status=1)


def test_urls_work_as_paths(tmp_path):
    save_cut("a", COLUMNS, w=W)
    bucket = f"memory://{tmp_path.name}"
    ckpt("convert", "a", f"{bucket}/b")
    ckpt("convert", f"{bucket}/b", f"{bucket}/m.safetensors")
    ckpt("verify", f"{bucket}/b")
    ckpt("diff", "a", f"{bucket}/m.safetensors")
    assert ckpt("ls", bucket, "--json")["other_checkpoints"] == [f"{bucket}/b"]


def test_a_progress_bar_shows_on_a_terminal_only(podslice, user_env):
    checkpoint.write("a", {"w": W})
    assert podslice("ckpt", "verify", "a", env={"FORCE_COLOR": "1"}).stderr == ""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown:
        command = [sys.executable, "-m", "podslice", "ckpt", "verify", "a", "--json"]
        env = user_env | {"TERM": "xterm", "COLUMNS": "100"}
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=env)
        os.close(terminal)
        assert b"verifying" in shown.read(4096)
    assert json.loads(result.stdout)["ok"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
@pytest.mark.parametrize("tensors", [1, 64])
def test_a_large_checkpoint_takes_little_memory_and_no_heavy_import(run_python, tmp_path, tensors):
    shape = (2048 // tensors, 24 << 10)  # 192 MiB in all
    values = np.broadcast_to(np.arange(shape[1], dtype=np.float32), shape)
    columns = [((0, shape[0]), (at, at + 3072)) for at in range(0, shape[1], 3072)]
    save_cut("a", columns, **{f"w{number}": values for number in range(tensors)})
    result = run_python(r"""
        import re, sys
        import cluster.checkpoint.tools.converting
        from cluster.cli.app import app

        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) << 10

        before = peak()
        for call in ["ls a", "convert a b", "verify b", "convert a c.safetensors"]:
            assert not app(["ckpt", *call.split()], standalone_mode=False)
        with open("c.safetensors", "r+b") as file:
            file.seek(-4, 2)
            file.write(bytes(4))
        assert app(["ckpt", "diff", "a", "c.safetensors"], standalone_mode=False) == 1
        assert peak() - before < 96 << 20, peak() - before
        assert not {"ray", "tensorflow", "jax", "cluster.eager"} & set(sys.modules)
    """)
    expected = f"1 of {values.size:,} elements, largest difference 24575 at [{shape[0] - 1}, 24575]"
    assert expected in result.stdout
    for file in tmp_path.glob("[abc].*"):
        file.unlink()
