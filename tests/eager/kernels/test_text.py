"""N-grams, hashes, decoding, printing and summaries."""

import re

import ml_dtypes
import numpy as np
import pytest

from cluster import graph
from cluster.core import errors
from cluster.core.protos.graph_pb2 import GraphDef
from cluster.eager.context import Context

tf = pytest.importorskip("tensorflow")


def texts(values):
    return np.array(values, object)


WORDS = texts([[b"", b"Stra\xc3\x9fe"], [b"exactly8", b'a word of "more" than\n16 bytes']])
LENGTHS = texts([bytes(range(200, 200 + size)) for size in range(18)])
ROWS = np.float32([[1, 0.1, -2.5e-7], [3e10, 0, 5], [-7, 1234567, 0]])


def test_n_grams(check_op):
    def call(draw):
        splits = draw.ints([0, *draw.below(4, draw.size()).cumsum()])
        attrs = {
            "separator": draw.choice(["", " "]),
            "ngram_widths": [draw.randint(1, 4) for _ in range(draw.randint(0, 2))],
            "left_pad": "<",
            "right_pad": draw.choice(["", ">"]),
            "pad_width": draw.randint(-1, 2),
            "preserve_short_sequences": draw.flag(),
        }
        return [draw.array([splits[-1]], object), splits], attrs

    def skip(inputs, attrs):
        return any(each.ndim != 1 for each in inputs) or not inputs[1].size

    check_op("StringNGrams", call, skip=skip)


@pytest.mark.filterwarnings("ignore:invalid value")  # random bytes hold signalling NaNs
@pytest.mark.parametrize("op", ["DecodeRaw", "DecodePaddedRaw"])
def test_decode_raw(check_op, op):
    def call(draw):
        shape, size = draw.shape(0, 2), draw.choice([0, 3, 8, 16])
        sizes = [size if op == "DecodeRaw" else draw.randint(0, 20) for _ in np.ndindex(shape)]
        inputs = [texts([draw.randbytes(each) for each in sizes]).reshape(shape)]
        dtypes = [np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64]
        if op == "DecodeRaw":
            dtypes += [np.complex64, ml_dtypes.bfloat16]
        else:
            inputs.append(np.array(size, np.int32))
        return inputs, {"out_type": draw.choice(dtypes), "little_endian": draw.flag()}

    check_op(op, call)


def test_decode_csv(check_op):
    def call(draw):
        kinds = [draw.choice([object, np.int64, np.float32]) for _ in range(draw.randint(1, 3))]
        fields = [b"1", b"-20", b"7", b'"3"', b" 4", b"", b"NA"] * 4 + [b'"a,""b"', b'a"', b'"']
        shape = draw.shape(0, 1)
        records = [b",".join(draw.choices(fields, k=len(kinds))) for _ in np.ndindex(shape)]
        chosen = sorted(draw.sample(range(len(kinds)), draw.randint(0, len(kinds))))
        defaults = [draw.array([draw.choice([0, 1, 1, 1])], kind) for kind in kinds]
        attrs = {"na_value": "NA", "use_quote_delim": draw.random() < 0.8, "select_cols": chosen}
        return [texts(records).reshape(shape), [defaults[at] for at in chosen] or defaults], attrs

    check_op("DecodeCSV", call)


@pytest.mark.parametrize("op", ["UnicodeDecode", "UnicodeDecodeWithOffsets", "UnicodeTranscode"])
def test_unicode_decoding(check_op, op):
    def call(draw):
        encoding, shape = draw.choice(["UTF-8", "utf8", "UTF-16-BE", "UTF-32-LE"]), draw.shape(0, 2)
        pieces = [each.encode(encoding) for each in "a\t\x7fé€\ufffd\uffff😀"]
        if "8" in encoding:
            pieces += [b"\xff", b"\xe2\x82", b"\xed\xa0\x80"]
        strings = [b"".join(draw.choices(pieces, k=draw.size())) for _ in np.ndindex(shape)]
        attrs = {
            "input_encoding": encoding,
            "errors": draw.choice(["strict", "replace", "ignore"]),
            "replacement_char": draw.choice([0xFFFD, 63]),
            "replace_control_characters": draw.flag(),
        }
        if op == "UnicodeTranscode":
            attrs["output_encoding"] = draw.choice(["UTF-8", "UTF-16-BE", "UTF-32-BE"])
        return [texts(strings).reshape(shape)], attrs

    check_op(op, call)


def test_unicode_encode(check_op):
    def call(draw):
        splits = draw.ints([0, *draw.below(4, draw.size()).cumsum()])
        points = [0, 97, 0x20AC, 0x1F600, 0xFFFE, 0xFDD0, 0xD800, -1, 0x110000]
        attrs = {
            "errors": draw.choice(["strict", "replace", "ignore"]),
            "output_encoding": draw.choice(["UTF-8", "UTF-16-BE", "UTF-32-BE"]),
        }
        return [np.int32(draw.choices(points, k=splits[-1])), splits], attrs

    check_op("UnicodeEncode", call, skip=lambda inputs, attrs: any(x.ndim != 1 for x in inputs))


def test_string_format(check_op):
    def call(draw):
        dtype = draw.choice([*draw.FLOATS, np.int8, np.uint8, np.int64, bool, object])
        x = draw.array(draw.shape(0, 3), dtype)
        return [[x, ROWS, WORDS]], {"template": "%s, %s%s.", "summarize": draw.choice([-1, 1, 2])}

    def has_empty_rows(inputs, attrs):
        return any(each.ndim > 1 and not each.size for each in inputs[0])

    check_op("StringFormat", call, skip=has_empty_rows)


EXAMPLE = tf.train.Example()
EXAMPLE.features.feature["f"].float_list.value.extend([1, 2])
EXAMPLE.features.feature["s"].bytes_list.value.extend([b"a", b"b", b"c"])
TAG = texts(b"tag")
SCALAR = tf.compat.v1.Summary(value=[{"tag": "a", "simple_value": 1}]).SerializeToString()
CALLS = [
    *(("StringUpper", [WORDS], {"encoding": each}) for each in ("", "utf-8", "ascii")),
    ("RegexReplace", [WORDS, texts(b"(a)."), texts(rb"\1\1")], {"replace_global": False}),
    *(("RegexFullMatch", [WORDS, texts(each)], {}) for each in (rb"\w*", b"(")),
    ("StringToHashBucket", [LENGTHS], {"num_buckets": 2**62}),
    ("StringToHashBucketStrong", [LENGTHS], {"num_buckets": 2**62, "key": [3, -4]}),
    *(("Fingerprint", [x, texts(b"farmhash64")], {}) for x in (WORDS, LENGTHS, ROWS, ROWS[:0])),
    *(("EncodeBase64", [LENGTHS], {"pad": pad}) for pad in (False, True)),
    *(
        ("DecodeBase64", [texts(each)], {})
        for each in ([b"", b"-_8", b"YQ", b"YQ==", b"YWI=", b"YWJj"], b"Y", b"+/8=", b"YQ=")
    ),
    ("DecodeRaw", [WORDS], {"out_type": np.uint8}),
    ("DecodeRaw", [texts([b"\0\1"])], {"out_type": bool}),
    *(
        ("UnsortedSegmentJoin", [WORDS, np.int32(ids), np.int32(3)], {"separator": "-"})
        for ids in ([2, 2], [[1, 0], [1, 1]], [0, 3])
    ),
    (
        "ParseSingleExample",
        [texts(EXAMPLE.SerializeToString()), [np.float32([]), np.int64(7)]],
        {
            "num_sparse": 1,
            "sparse_keys": ["s"],
            "dense_keys": ["f", "absent"],
            "sparse_types": [object],
            "dense_shapes": [[2], []],
        },
    ),
    *(
        ("StringFormat", [[np.array([0.1, 1 / 3], each)]], {})
        for each in ("f2", ml_dtypes.bfloat16)
    ),
    ("StringFormat", [[ROWS]], {"template": "{}{}", "placeholder": "{}"}),
    (
        "StringFormat",
        [[np.float64([np.nan, -np.inf, 1 / 3, 1e-5]), np.float32([1 / 3, 16777217])]],
        {"template": "%s%s"},
    ),
    ("ScalarSummary", [WORDS, np.float64([[0, 0.1], [np.inf, -3]])], {}),
    ("ScalarSummary", [TAG, ROWS], {}),
    *(
        ("HistogramSummary", [TAG, x], {})
        for x in (np.int32([[0, 5, 5], [-3, 1000, 1]]), np.float32([]), np.float32([np.nan]))
    ),
    *(("MergeSummary", [[texts(x), texts(SCALAR)]], {}) for x in ([b""], SCALAR, b"\xff")),
    *(("TensorSummaryV2", [TAG, x, texts(b"\x12\1n")], {}) for x in (ROWS, WORDS, np.int32(1))),
    ("AudioSummaryV2", [TAG, ROWS, np.float32(8000)], {"max_outputs": 2}),
    ("AudioSummaryV2", [TAG, ROWS[None] / 7, np.float32(0.5)], {"max_outputs": 1}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_op(compare, op, inputs, attrs):
    compare(op, inputs, **attrs)


def test_an_unknown_encoding_is_refused():
    with pytest.raises(errors.UnimplementedError, match=r"'SJIS'.*UTF-8"):
        Context().execute("UnicodeDecode", [WORDS], {"input_encoding": "SJIS"})


@pytest.mark.parametrize(("low", "dtype", "depth"), [(0, "u1", 1), (0, "f4", 3), (-9, "f4", 4)])
def test_image_summary(low, dtype, depth):
    images = np.random.default_rng(0).uniform(low, 20, (4, 2, 3, depth)).astype(dtype)
    if dtype != "u1":
        images[0, 1, 1, 0] = np.nan
    [ours] = Context().execute("ImageSummary", [TAG, images])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # it cannot run eagerly
        theirs = session.run(tf.raw_ops.ImageSummary(tag=b"tag", tensor=images))
    summaries = [tf.compat.v1.Summary.FromString(x) for x in (ours.numpy().item(), theirs)]
    for value in (*summaries[0].value, *summaries[1].value):
        pixels = tf.io.decode_png(value.image.encoded_image_string).numpy()
        value.image.encoded_image_string = pixels.tobytes()
    assert summaries[0] == summaries[1]


@pytest.mark.parametrize("summarize", [-1, 0, 2, 3, 4])
def test_print(capfd, summarize):
    data = [ROWS, WORDS, np.int32(3), np.arange(8).reshape(2, 2, 2), np.zeros((2, 0))]
    attrs = {"message": "seen ", "summarize": summarize}
    tf.raw_ops.Print(input=1, data=[tf.constant(each) for each in data], **attrs)
    expected, context = re.search("seen .*\n", capfd.readouterr().err)[0], Context()
    for _ in range(3):
        assert context.execute("Print", [7, data], attrs | {"first_n": 2})[0].numpy() == 7
    assert capfd.readouterr().err == 2 * expected


def test_print_v2(capsys, caplog, tmp_path):
    context, file = Context(), tmp_path / "out"
    for stream in ("stdout", "stderr", "log(error)", f"file://{file}", f"file://{file}"):
        context.execute("PrintV2", ["é"], {"output_stream": stream, "end": "!"})
    assert (*capsys.readouterr(), *caplog.messages) == ("é!", "é!", "é")
    assert file.read_text("utf-8") == "é!é!"
    with pytest.raises(errors.InvalidArgumentError, match="stdout, stderr"):
        context.execute("PrintV2", ["a"], {"output_stream": "printer"})


def test_summary_writer_gives_tensorflows_events(tmp_path):
    context, step = Context(), np.int64(-3)
    [ours] = context.execute("SummaryWriter", [], {"shared_name": "writer"})
    theirs = tf.raw_ops.SummaryWriter(shared_name=str(tmp_path))
    calls = {
        "WriteScalarSummary": {"step": step, "tag": b"s", "value": 1.5},
        "WriteHistogramSummary": {"step": step, "tag": b"h", "values": np.int32([1, 2, 2])},
        "WriteSummary": {"step": step, "tensor": ROWS, "tag": b"t", "summary_metadata": b"\x12\1n"},
        "WriteRawProtoSummary": {"step": step, "tensor": SCALAR},
        "WriteAudioSummary": {"step": step, "tag": b"a", "tensor": ROWS, "sample_rate": 8.0},
        "ImportEvent": {"event": b"\x10\x07"},
        "FlushSummaryWriter": {},
        "CloseSummaryWriter": {},
    }
    options = {"max_queue": 10, "flush_millis": 10, "filename_suffix": ".v2"}
    tf.raw_ops.CreateSummaryFileWriter(writer=theirs, logdir=str(tmp_path / "tf"), **options)
    context.execute("CreateSummaryFileWriter", [ours, str(tmp_path / "ours"), *options.values()])
    for op, inputs in calls.items():
        getattr(tf.raw_ops, op)(writer=theirs, **inputs)
        context.execute(op, [ours, *inputs.values()])

    def events(folder):
        [file] = (tmp_path / folder).glob("events.out.tfevents.*.v2")
        found = tf.compat.v1.train.summary_iterator(str(file))
        return [(each.step, each.file_version, each.summary) for each in found]

    assert events("ours") == events("tf")
    with pytest.raises(errors.NotFoundError):
        context.execute("FlushSummaryWriter", [ours])
    with pytest.raises(errors.UnimplementedError, match="local or mounted"):
        context.execute("CreateSummaryFileWriter", [ours, "gs://bucket", *options.values()])


def test_tables_with_string_handles():
    with tf.Graph().as_default() as built:
        table = tf.raw_ops.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
        tf.raw_ops.InitializeTable(
            table_handle=table, keys=["a"], values=np.int64([4]), name="init"
        )
        tf.raw_ops.LookupTableFind(
            table_handle=table, keys=["b", "a"], default_value=np.int64(-1), name="find"
        )
    g = graph.Graph(GraphDef.FromString(built.as_graph_def().SerializeToString()))
    for each in (g, graph.optimize(graph.upgrade(g), ["init", "find"])):
        with graph.Session(each) as session:
            session.run(["init"], {})
            assert session.run("find:0").tolist() == [-1, 4]
