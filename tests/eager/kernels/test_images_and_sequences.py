"""Recurrent, CTC, image and quantization kernels against tf.raw_ops, and traced by JAX.

A family yields seeded random calls: `(op, inputs, attrs)`. KERNEL_TRIALS sets how many seeds.
"""

import os

import ml_dtypes
import numpy as np
import pytest

from cluster import Context, errors
from cluster.eager.call import Call
from cluster.eager.signature import signature_of

SEEDS = int(os.environ.get("KERNEL_TRIALS", "16"))
F16, F32, F64, BF16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
TOLERANCES = {"float64": 1e-6, "float32": 2e-5, "float16": 1e-2, "bfloat16": 6e-2}
EXACT = ("Dilation", "Draw", "Extract", "FakeQuant", "MaxPool", "QuantizeAnd", "Combined")
# TensorFlow runs these only in a graph that is older than their successors.
RETIRED = {
    "AdjustContrast",
    "Conv3DBackpropFilter",
    "Conv3DBackpropInput",
    "QuantizeAndDequantize",
}
STATIC = {"filter_sizes", "input_sizes", "output_shape", "size", "scale", "translation"}


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def flags(self, *names):
        return {name: self.pick(True, False) for name in names}

    def sizes(self, count, low, high):
        return self.random.integers(low, high + 1, count).tolist()

    def batch(self):
        return self.pick(0, 1, 2, 2, 3, 3)

    def quarters(self, shape, dtype=F32):
        """Ties are common, and sums are exact."""
        scale = 1 if np.dtype(dtype).kind in "iu" else 4
        return (self.random.integers(-8, 9, shape) / scale).astype(F32).astype(dtype)

    def normal(self, shape, dtype=F32):
        return np.asarray(self.random.standard_normal(shape, F32)).astype(dtype)

    def with_oddities(self, x):
        odd = self.random.choice([np.nan, np.inf, -np.inf], x.shape).astype(x.dtype)
        return np.where(self.random.random(x.shape) < self.pick(0, 0.3), odd, x)

    def steps(self, count, most):
        return [1, *self.sizes(count, 1, most), 1]

    def padding(self):
        return {"padding": self.pick("SAME", "VALID")}


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def run(name, inputs, attrs):
    return [tensor.numpy() for tensor in Context().execute(name, inputs, attrs)]


def reference(name, inputs, attrs):
    import tensorflow as tf

    def call():
        names = [arg.name for arg in signature_of(name).inputs]
        tensors = dict(zip(names, map(tf.constant, inputs), strict=True))
        return tf.nest.flatten(getattr(tf.raw_ops, name)(**tensors, **attrs))

    if name not in RETIRED:
        return [np.asarray(each) for each in call()]
    with tf.Graph().as_default():
        tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 1}))
        with tf.compat.v1.Session() as session:
            return session.run(call())


def assert_same(actual, expected, name, attrs):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (name, attrs)
        tolerance = 0 if name.startswith(EXACT) else TOLERANCES.get(ours.dtype.name, 0)
        ours, theirs = np.asarray(ours).astype(float), np.asarray(theirs).astype(float)
        largest = abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * largest, err_msg=f"{name} {attrs}")


def lstm_weights(draw, batch, features, units, dtype):
    shapes = [(batch, units)] * 2 + [(features + units, 4 * units)] + [units] * 3 + [4 * units]
    return [draw.normal(shape, dtype) / dtype(2) for shape in shapes]


def recurrent_cells(draw):
    dtype, (time, batch, features, units) = draw.pick(F32, F32, F16), draw.sizes(4, 1, 4)
    x = draw.normal((time, batch, features), dtype)
    weights, peephole = (
        lstm_weights(draw, batch, features, units, dtype),
        draw.flags("use_peephole"),
    )
    attrs = peephole | {"cell_clip": draw.pick(-1.0, 0.0, 0.4)}
    biased, grads = attrs | {"forget_bias": 0.7}, draw.normal((2, time, batch, units), dtype)
    inputs = [x[0], *weights]
    yield "LSTMBlockCell", inputs, biased
    saved = run("LSTMBlockCell", inputs, biased)[:-1]
    yield "LSTMBlockCellGrad", [*inputs, *saved, *grads[:, 0]], peephole
    inputs = [ints(draw.pick(time, *range(1, time + 1)), np.int64), x, *weights]
    for version, forward in (("", biased), ("V2", attrs)):
        yield f"BlockLSTM{version}", inputs, forward
        saved = run(f"BlockLSTM{version}", inputs, forward)
        yield f"BlockLSTMGrad{version}", [*inputs, *saved, *grads], peephole
    width = features + units
    shapes = (batch, features), (batch, units), (width, 2 * units), (width, units), 2 * units, units
    inputs = [draw.normal(shape) for shape in shapes]
    yield "GRUBlockCell", inputs, {}
    saved = run("GRUBlockCell", inputs, {})[:3]
    yield "GRUBlockCellGrad", [*inputs, *saved, draw.normal((batch, units))], {}


def sparse_labels(rows):
    indices = [(at, column) for at, row in enumerate(rows) for column in range(len(row))]
    values = [label for row in rows for label in row]
    return ints(indices, np.int64).reshape(-1, 2), ints(values)


def ctc(draw):
    time, batch, classes = draw.pick(3, 6, 12), draw.pick(1, 3), draw.pick(2, 3, 6)
    logits = draw.normal((time, batch, classes), draw.pick(F32, F64))
    attrs = draw.flags(
        "preprocess_collapse_repeated", "ctc_merge_repeated", "ignore_longer_outputs_than_inputs"
    )
    lengths = draw.sizes(batch, 0 if attrs["ignore_longer_outputs_than_inputs"] else 3, time)
    rows = [draw.sizes(draw.pick(1, 2, 3), 0, classes - 2) for _ in range(batch)]
    rows[0][-1] = draw.pick(rows[0][-1], rows[0][-1], classes - 1)  # padding
    yield "CTCLoss", [logits, *sparse_labels(rows), ints(lengths)], attrs
    tied, merge = draw.with_oddities(draw.quarters(logits.shape)), draw.flags("merge_repeated")
    yield "CTCGreedyDecoder", [tied, ints(lengths)], merge | {"blank_index": draw.pick(-1, 0, -2)}
    beam = {"beam_width": draw.pick(2, 3, 5, 20), "top_paths": 2 if min(lengths) else 1}
    yield "CTCBeamSearchDecoder", [logits, ints(lengths)], merge | beam


def colors(draw):
    shape = [draw.batch(), *draw.sizes(draw.pick(1, 2, 3), 1, 4), 3]
    x = draw.pick(draw.quarters, draw.normal)(shape) / 2 + draw.pick(0, 1)
    yield "RGBToHSV", [x.astype(draw.pick(F32, F64))], {}
    yield "RGBToHSV", [draw.quarters(3, draw.pick(F16, BF16))], {}
    yield "HSVToRGB", [x.astype(draw.pick(F32, F64, F16))], {}
    amount = F32(draw.pick(-1.3, -0.2, 0, 0.5, 1, 2.7))
    for name in ("AdjustHue", "AdjustSaturation", "AdjustContrastv2"):
        yield name, [x, amount], {}
    pixels = draw.quarters(shape, draw.pick(F64, np.int16))
    yield "AdjustContrast", [pixels, amount, F32(-1), F32(3)], {}
    x = draw.normal([draw.batch(), *draw.sizes(2, 1, 9), draw.pick(1, 3, 4)])
    boxes = np.sort(draw.quarters([len(x), draw.pick(0, 2, 12), 2, 2]) * 0.4 + 0.5, axis=2)
    boxes = draw.pick(boxes, boxes, boxes[:, :, ::-1]).reshape(*boxes.shape[:2], 4)
    yield "DrawBoundingBoxes", [x, boxes], {}
    yield "DrawBoundingBoxesV2", [x, boxes, draw.normal([draw.pick(0, 3), 4])], {}


def windows(draw):
    dtype = draw.pick(F32, F32, F64, F16, BF16, np.int32, np.int8)
    x = draw.quarters([draw.batch(), *draw.sizes(2, 5, 7), 2], dtype)
    attrs = draw.padding() | {"strides": draw.steps(2, 3)}
    spread = attrs | {"rates": draw.steps(2, 2)}
    yield "ExtractImagePatches", [x], spread | {"ksizes": draw.steps(2, 3)}
    volume = draw.quarters([draw.batch(), *draw.sizes(3, 3, 4), 2], dtype)
    cube = draw.padding() | {"strides": draw.steps(3, 3), "ksizes": draw.steps(3, 3)}
    yield "ExtractVolumePatches", [volume], cube
    x = x if x.dtype.kind == "i" else draw.with_oddities(x)
    inputs = [x, draw.quarters([*draw.sizes(2, 1, 3), 2], dtype)]
    yield "Dilation2D", inputs, spread
    if x.size:  # TensorFlow leaves an empty batch's gradient uninitialized
        grad = draw.quarters(run("Dilation2D", inputs, spread)[0].shape, dtype)
        yield "Dilation2DBackpropInput", [*inputs, grad], spread
        yield "Dilation2DBackpropFilter", [*inputs, grad], spread
    attrs |= draw.flags("include_batch_in_index") | {"ksize": draw.steps(2, 3)}
    if x.size:  # TensorFlow refuses an empty batch
        yield "MaxPoolWithArgmax", [x], attrs
    pooled, argmax = run("MaxPoolWithArgmax", [x], attrs)
    yield "MaxPoolGradWithArgmax", [x, draw.quarters(pooled.shape, dtype), argmax], attrs
    x, attrs = draw.normal([2, 2, 3, 6]), {"depth_radius": draw.pick(0, 1, 7), "alpha": 0.3}
    attrs["beta"] = draw.pick(0.5, 0.75)
    yield "LRNGrad", [draw.normal(x.shape), x, *run("LRN", [x], attrs)], attrs


def transposed_convolutions(draw):
    dtype, (depth, outputs) = draw.pick(F32, F32, F64, F16), draw.sizes(2, 1, 3)
    x = draw.quarters([draw.pick(1, 2), *draw.sizes(3, 3, 5), depth], dtype)
    filters = draw.quarters([*draw.sizes(3, 1, 3), depth, outputs], dtype)
    attrs = draw.padding() | {"strides": draw.steps(3, draw.pick(1, 3))}
    grad = draw.quarters(run("Conv3D", [x, filters], attrs)[0].shape, dtype)
    yield "Conv3DBackpropInputV2", [ints(x.shape), filters, grad], attrs
    yield "Conv3DBackpropFilterV2", [x, ints(filters.shape), grad], attrs
    yield draw.pick("Conv3DBackpropInput", "Conv3DBackpropFilter"), [x, filters, grad], attrs


FILTERS = "lanczos1 lanczos3 lanczos5 gaussian box triangle keyscubic mitchellcubic"


def warps(draw):
    dtype, size = draw.pick(F32, F32, F64, F16, np.int32), ints(draw.sizes(2, 1, 9))
    x = draw.quarters([draw.batch(), *draw.sizes(2, 1, 9), 2], dtype)
    scale = draw.pick(F32(size) / F32(x.shape[1:3]), F32([0.5, 2]))
    for name in draw.random.permutation(FILTERS.split())[:3].tolist():
        attrs = draw.flags("antialias") | {"kernel_type": name}
        yield "ScaleAndTranslate", [x, size, scale, draw.quarters(2) * draw.pick(0, 1)], attrs
    transforms = draw.quarters([draw.pick(1, len(x)), 8])
    transforms[:, 6:] = draw.pick((0, 0), (0, 0), (-0.25, 0), (0.125, 0.0625))
    attrs = {"fill_mode": draw.pick("CONSTANT", "NEAREST", "REFLECT", "WRAP")}
    inputs = [x, transforms, size]
    yield "ImageProjectiveTransformV2", inputs, attrs | {"interpolation": "NEAREST"}
    yield "ImageProjectiveTransformV3", [*inputs, F32(2.5)], attrs | {"interpolation": "BILINEAR"}


def selections(draw):
    count, limit = draw.pick(0, 12, 12, 12), ints(draw.pick(1, 3, 30))
    iou, floor = draw.pick(0.0, 0.25, 0.5, 1.0), F32(draw.pick(-0.5, 0.5))
    scores = draw.quarters(count)
    yield "NonMaxSuppression", [draw.quarters([count, 4]), scores, limit], {"iou_threshold": iou}
    overlaps = draw.quarters([count, count])
    yield "NonMaxSuppressionWithOverlaps", [overlaps, scores, limit, F32(iou * 2), floor], {}
    batch, classes = draw.batch(), draw.pick(1, 3)
    boxes = draw.quarters([batch, count, draw.pick(1, classes), 4])
    inputs = [boxes, draw.normal([batch, count, classes]), limit, ints(draw.pick(2, 11))]
    attrs = draw.flags("pad_per_class", "clip_boxes")
    yield "CombinedNonMaxSuppression", [*inputs, F32(iou), floor], attrs
    yield "InTopK", [draw.quarters([6, 5]), ints(draw.sizes(6, -1, 5))], {"k": draw.pick(0, 2)}


def quantizations(draw):
    x, grad = draw.pick(draw.normal, draw.quarters)([5, 20, 4]) * 2, draw.quarters([5, 20, 4])
    attrs = draw.flags("narrow_range") | {"num_bits": draw.pick(2, 4, 8, 16)}
    low, high = F32([-1.7, 0, 0.5, -3]), F32([2.1, 0, 3, -1])
    at = draw.pick(0, 2, 3)
    fixed = attrs | {"min": float(low[at]), "max": float(high[at])}
    yield "FakeQuantWithMinMaxArgsGradient", [grad, x], fixed
    at = draw.pick(0, 1, 2, 3)
    yield "FakeQuantWithMinMaxVarsGradient", [grad, x, low[at], high[at]], attrs
    yield "FakeQuantWithMinMaxVarsPerChannel", [x, low, high], attrs
    yield "FakeQuantWithMinMaxVarsPerChannelGradient", [grad, x, low, high], attrs
    common = draw.flags("signed_input", "range_given") | {"num_bits": draw.pick(2, 4, 8)}
    yield "QuantizeAndDequantize", [x], common | {"input_min": -1.5, "input_max": 2.0}
    axis, dtype = draw.pick(-1, 2), draw.pick(F32, F64)
    ends = (low[at], high[at]) if axis == -1 else (low, high)
    inputs = [each.astype(dtype) for each in (x * draw.pick(0, 1, 1, 1), *ends)]
    attrs = common | draw.flags("narrow_range") | {"axis": axis}
    if axis == -1 or not attrs["range_given"]:  # TensorFlow takes given channel ranges only in V3
        for name in ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"):
            yield name, inputs, attrs | {"round_mode": draw.pick("HALF_UP", "HALF_TO_EVEN")}
    num_bits = ints(attrs.pop("num_bits"))
    yield "QuantizeAndDequantizeV3", [*inputs, num_bits], attrs
    yield "QuantizeAndDequantizeV4Grad", [grad.astype(dtype), *inputs], {"axis": axis}


TRACED = [recurrent_cells, colors, windows, transposed_convolutions, warps]
FAMILIES = [*TRACED, ctc, selections, quantizations]


def expected_of(name, inputs, attrs):
    expected = [each.copy() for each in reference(name, inputs, attrs)]
    if name in ("BlockLSTM", "BlockLSTMV2"):
        for gate in (0, 2, 3, 4, 5):  # TensorFlow leaves these uninitialized past the last step
            expected[gate][inputs[0] :] = 0
    return expected


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_match_tensorflow(family):
    for seed in range(SEEDS):
        for name, inputs, attrs in family(Draw(seed)):
            assert_same(run(name, inputs, attrs), expected_of(name, inputs, attrs), name, attrs)


def traced_call(name, inputs, attrs):
    """The kernel as a function for JAX, or None if it runs only on the host."""
    import jax

    args = signature_of(name).inputs
    types = {arg.type_attr: x.dtype for arg, x in zip(args, inputs, strict=True) if arg.type_attr}
    call = Call(name, attrs | types)
    static = {at: inputs[at] for at, arg in enumerate(args) if arg.name in STATIC}

    def traced(*values):
        return call.run(jax.numpy, [static.get(at, x) for at, x in enumerate(values)])

    return None if call.row.host_only else traced


def compiled(function):
    import jax

    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@pytest.mark.parametrize("family", TRACED)
def test_kernels_trace_under_jax(family):
    import jax

    calls = {call[0]: call for call in family(Draw(4))}
    for name, inputs, attrs in calls.values():
        assert inputs[0].size
        if (traced := traced_call(name, inputs, attrs)) is not None:
            with jax.enable_x64():
                assert_same(compiled(traced)(*inputs), run(name, inputs, attrs), name, attrs)


def test_a_traced_lstm_has_the_gradient_of_its_gradient_op():
    import jax

    draw, attrs = Draw(0), {"use_peephole": True}
    inputs = [ints(2, np.int64), draw.normal((4, 2, 3)), *lstm_weights(draw, 2, 3, 2, F32)]
    inputs[1][0, 0], inputs[1][3] = -1000, np.nan  # a saturated gate, and a step that is not run
    saved, grads = run("BlockLSTMV2", inputs, attrs), draw.normal((2, 4, 2, 2))
    traced = traced_call("BlockLSTMV2", inputs, attrs)

    def loss(values, steps):
        outputs = traced(steps, *values)
        return (outputs[1] * grads[0] + outputs[6] * grads[1]).sum()

    with jax.enable_x64():
        actual = compiled(jax.grad(loss))(inputs[1:], inputs[0])
    assert_same(actual, run("BlockLSTMGradV2", [*inputs, *saved, *grads], attrs), "LSTM", attrs)


@pytest.mark.parametrize("seed", range(6))
def test_dilated_grouped_and_channels_first_3d_gradients_are_adjoints(seed):
    """TensorFlow's CPU lacks these forms."""
    draw = Draw(seed)
    x = draw.quarters([2, 4, 5, 6, 5], F64)
    filters = draw.quarters([*draw.sizes(3, 1, 3), draw.pick(1, 2, 4), draw.pick(4, 8)], F64)
    attrs = draw.padding() | {"data_format": "NCDHW", "dilations": [1, 1, *draw.sizes(3, 1, 2)]}
    attrs["strides"] = [1, 1, *draw.sizes(3, 1, 1 + seed % 2)]
    [y] = run("Conv3D", [x, filters], attrs)
    grad = draw.quarters(y.shape, F64)
    [x_grad] = run("Conv3DBackpropInputV2", [ints(x.shape), filters, grad], attrs)
    [filter_grad] = run("Conv3DBackpropFilterV2", [x, ints(filters.shape), grad], attrs)
    assert np.vdot(x, x_grad) == np.vdot(y, grad) == np.vdot(filters, filter_grad)


def test_ctc_loss_v2_is_the_loss_with_its_blank_first():
    """TensorFlow has the op only on a GPU, but computes the same loss from other ops."""
    import tensorflow as tf

    logits, rows, lengths = Draw(0).normal((6, 2, 4)), [[1, 3, 3], [2, 1, 3]], ints([6, 4])
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.constant(logits))
        labels = tf.SparseTensor(*sparse_labels(rows), (2, 3))
        loss = tf.nn.ctc_loss(labels, watched, None, lengths, blank_index=0)
    expected = [loss.numpy(), tape.gradient(loss, watched).numpy()]
    assert_same(run("CTCLossV2", [logits, *sparse_labels(rows), lengths], {}), expected, "CTC", {})


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_nan_never_wins_a_3d_max_pool(dtype, axis):
    shape, size = [1] * 5, [1] * 5
    shape[axis], size[axis] = 10, 2
    x = np.array([np.nan, 2, 3, np.nan, np.nan, np.nan, -np.inf, -np.inf, np.nan, np.inf], dtype)
    inputs, attrs = [x.reshape(shape)], {"ksize": size, "strides": size, "padding": "VALID"}
    lowest = float(ml_dtypes.finfo(dtype).min)
    results = run("MaxPool3D", inputs, attrs)
    if axis == 1:
        results += compiled(traced_call("MaxPool3D", inputs, attrs))(*inputs)
    for y in results:
        assert np.asarray(y, float).ravel().tolist() == [2, 3, lowest, lowest, np.inf]


def test_a_nan_wins_a_pool_over_channels_only_as_the_first():
    x = F32([np.nan, 2, 3, np.nan, -np.inf, -np.inf, 1, 4]).reshape(1, 1, 1, 8)
    attrs = {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"}
    np.testing.assert_array_equal(run("MaxPool", [x], attrs)[0].ravel(), [np.nan, 3, -np.inf, 4])


def test_the_ctc_loss_of_no_labels_is_that_of_all_blanks():
    loss, _ = run("CTCLoss", [np.zeros((2, 1, 3), F32), *sparse_labels([[]]), ints([2])], {})
    np.testing.assert_allclose(loss, [2 * np.log(3)], 1e-6)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_half_type_is_quantized_in_float32_and_by_given_channel_ranges(dtype):
    inputs = [Draw(0).quarters([9, 2]), F32([0, 0]), F32([1, 1.5])]
    attrs = {"signed_input": False, "range_given": True, "axis": 1}
    [expected] = reference("QuantizeAndDequantizeV3", [*inputs, ints(16)], attrs)
    halves = [each.astype(dtype) for each in inputs]
    [actual] = run("QuantizeAndDequantizeV2", halves, attrs | {"num_bits": 16})
    np.testing.assert_array_equal(actual, expected.astype(dtype), strict=True)


IMAGE, LOGITS, ONE = np.ones((2, 2, 2, 3), F32), np.zeros((2, 1, 3), F32), F32(1)
LSTM = [LOGITS, *lstm_weights(Draw(0), 1, 3, 2, F32)]
POOL = {"ksize": [1] * 4, "strides": [1] * 4, "padding": "SAME"}
DILATE = {"rates": [1] * 4, "strides": [1] * 4, "padding": "SAME"}
BEAM = {"beam_width": 1, "top_paths": 2}
SCALED = [IMAGE, ints([2, 2]), F32([1, 0]), F32([0, 0])]
WARPED = [IMAGE, np.ones((3, 8), F32), ints([2, 2])]
BOXES = [np.ones((2, 1, 2, 4), F32), LOGITS, ints(1), ints(1), ONE, ONE]


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("BlockLSTM", [ints(3, np.int64), *LSTM], {}, "seq_len_max"),
        ("LSTMBlockCell", [LOGITS[0, :, :2], *LSTM[1:]], {}, "'w'"),
        ("CTCLoss", [LOGITS, *sparse_labels([[0, 1, 0]]), ints([2])], {}, "only 2 time steps"),
        ("CTCLoss", [LOGITS, *sparse_labels([[2, 0]]), ints([2])], {}, "padding at the end"),
        ("CTCLoss", [LOGITS, *sparse_labels([[0], [0]]), ints([2])], {}, "below 1"),
        ("CTCGreedyDecoder", [LOGITS, ints([3])], {}, "at most 2"),
        ("CTCBeamSearchDecoder", [LOGITS, ints([2])], BEAM, "raise 'beam_width'"),
        ("AdjustHue", [IMAGE[..., :2], ONE], {}, "3 channels"),
        ("DrawBoundingBoxes", [IMAGE[..., :2], np.ones((2, 1, 4), F32)], {}, "1, 3 or 4"),
        ("Dilation2D", [IMAGE, IMAGE[0, ..., :2]], DILATE, "'filter'"),
        ("ExtractImagePatches", [IMAGE], DILATE | {"ksizes": [1, 1, 1, 2]}, "the channels"),
        ("ScaleAndTranslate", SCALED, {}, "positive"),
        ("ImageProjectiveTransformV2", WARPED, {"interpolation": "NEAREST"}, "'transforms'"),
        ("CombinedNonMaxSuppression", BOXES, {}, "'boxes'"),
        ("QuantizeAndDequantizeV2", [IMAGE, ONE, -ONE], {"range_given": True}, "exceeds"),
        ("FakeQuantWithMinMaxVarsPerChannel", [IMAGE, -ONE[None], ONE[None]], {}, "'min'"),
    ],
)
def test_bad_calls_are_refused_as_tensorflow_does(name, inputs, attrs, message):
    import tensorflow as tf

    with pytest.raises(errors.Error, match=message) as ours:
        run(name, inputs, attrs)
    with pytest.raises(getattr(tf.errors, ours.typename)):
        reference(name, inputs, attrs)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("CTCBeamSearchDecoder", [LOGITS * np.nan, ints([2])], BEAM, "NaN"),
        ("Dilation2D", [IMAGE, IMAGE[0, :0]], DILATE, "1 by 1"),
        ("QuantizeAndDequantizeV3", [IMAGE, ONE, ONE, ints(1)], {"narrow_range": True}, "only 0"),
        ("CTCLossV2", [LOGITS, *sparse_labels([[0]]), ints([2])], {}, "the blank"),
        ("MaxPoolGradWithArgmax", [IMAGE, IMAGE, np.full(IMAGE.shape, 12)], POOL, "holds 12"),
        ("ImageProjectiveTransformV2", WARPED, {"interpolation": "CUBIC"}, "BILINEAR"),
    ],
)
def test_calls_without_a_meaning_are_refused(name, inputs, attrs, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        run(name, inputs, attrs)
