"""Gradients of softmax, its losses, convolution, batch norm and pooling."""

from cluster.core.errors import UnimplementedError
from cluster.eager.functions.arguments import ints, run
from cluster.eager.functions.elementwise import exp, rsqrt, square, zeros_like
from cluster.eager.functions.networks import log_softmax, softmax
from cluster.eager.functions.shapes import broadcast_to, expand_dims
from cluster.eager.gradients.rules import Keeps, RecordedOp, gradient, unbroadcast
from cluster.eager.tensor import Tensor

_WINDOW = ("strides", "padding", "data_format")


@gradient("Softmax", keeps=Keeps.OUTPUTS)
def _softmax(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    y: Tensor = step.outputs[0]
    return y * (g - (g * y).sum(-1, keepdims=True))


@gradient("LogSoftmax", keeps=Keeps.OUTPUTS)
def _log_softmax(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return g - exp(step.outputs[0]) * g.sum(-1, keepdims=True)


def _of_loss(step: RecordedOp, cotangents: list[Tensor | None]) -> Tensor:
    g, of_backprop = cotangents
    if g is None or of_backprop is not None:
        raise UnimplementedError(
            f"the second output of {step.name} has no gradient: for second derivatives, "
            "give ops.cross_entropy probabilities from ops.one_hot"
        )
    return expand_dims(g, -1)


@gradient("SparseSoftmaxCrossEntropyWithLogits", keeps=Keeps.OUTPUTS)
def _sparse_cross_entropy(step: RecordedOp, g: list[Tensor | None], index: int) -> Tensor:
    gradient: Tensor = _of_loss(step, g) * step.outputs[1]
    return gradient


@gradient("SoftmaxCrossEntropyWithLogits", keeps=Keeps.INPUTS)
def _cross_entropy(step: RecordedOp, g: list[Tensor | None], index: int) -> Tensor:
    """The op's own second output is right only for labels that sum to 1."""
    logits, labels = (broadcast_to(each, step.output_shapes[1]) for each in step.inputs)
    if index == 0:
        slope = softmax(logits) * labels.sum(-1, keepdims=True) - labels
    else:
        slope = -log_softmax(logits)
    return unbroadcast(_of_loss(step, g) * slope, step.shapes[index])


@gradient("BiasAdd")
def _bias_add(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    channels = 1 if step.attrs["data_format"] == "NCHW" else g.ndim - 1
    return g.sum([axis for axis in range(g.ndim) if axis != channels]) if index else g


@gradient("Conv2D", "DepthwiseConv2dNative", keeps=Keeps.OTHER_INPUTS)
def _conv2d(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    attrs = step.pick(*_WINDOW, "explicit_paddings", "dilations")
    (x, filters), sizes = step.inputs, ints(g, step.shapes[index])
    if index == 0:
        return run(f"{step.name}BackpropInput", sizes, filters, g, **attrs)
    return run(f"{step.name}BackpropFilter", x, sizes, g, **attrs)


@gradient("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", keeps=Keeps.INPUTS)
def _batch_norm(step: RecordedOp, cotangents: list[Tensor | None], index: int) -> Tensor:
    g, *of_statistics = cotangents
    if g is None or any(each is not None for each in of_statistics):
        raise UnimplementedError(
            f"the statistics that {step.name} gives have no gradient: "
            "use ops.stop_gradient, or compute them with ops.mean and ops.var"
        )
    channels = 1 if step.attrs["data_format"].startswith("NC") else g.ndim - 1
    axes = [axis for axis in range(g.ndim) if axis != channels]
    dtype, is_training = step.inputs[1].dtype, step.attrs["is_training"]
    x, g = step.inputs[0].astype(dtype), g.astype(dtype)
    scale, _, mean, variance = (expand_dims(each, axes) for each in step.inputs[1:])
    if is_training:
        if index > 2:
            return zeros_like(step.inputs[index])
        mean = x.mean(axes, keepdims=True)
        variance = square(x - mean).mean(axes, keepdims=True)
    inverse = rsqrt(variance + float(step.attrs["epsilon"]))
    normal, gain = (x - mean) * inverse, scale * inverse
    if index == 0:
        if is_training:  # the batch's statistics depend on x too
            g = g - g.mean(axes, keepdims=True) - normal * (g * normal).mean(axes, keepdims=True)
        return (g * gain).astype(step.inputs[0].dtype)
    if index == 2:
        return g.sum(axes)
    slope = normal if index == 1 else -gain if index == 3 else normal * gain * inverse * -0.5
    return (g * slope).sum(axes)


@gradient("MaxPool", keeps=Keeps.INPUTS | Keeps.OUTPUTS)
def _max_pool(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    attrs = step.pick(*_WINDOW, "ksize", "explicit_paddings")
    return run("MaxPoolGrad", step.inputs[0], step.outputs[0], g, **attrs)


@gradient("AvgPool")
def _avg_pool(step: RecordedOp, g: Tensor, index: int) -> Tensor:
    return run("AvgPoolGrad", ints(g, step.shapes[0]), g, **step.pick(*_WINDOW, "ksize"))
