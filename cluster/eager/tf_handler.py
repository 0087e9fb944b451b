"""The op handler `tf`: one op at a time through TensorFlow's eager CPU kernels."""

import keyword
import re
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from cluster.core import errors
from cluster.core.dtypes import STRING, Opaque, to_code
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from cluster.eager.attrs import Attr
from cluster.eager.call import Call, Runner

_OTHER_ERRORS = {
    "OutOfRangeError": InvalidArgumentError,
    "PermissionDeniedError": FailedPreconditionError,
    "UnauthenticatedError": FailedPreconditionError,
}
_NO_KERNEL = re.compile("Could not find device for node|No registered .* OpKernel|No OpKernel")
_NOISE = re.compile(r"\{\{function_node .*?\}\} ?| ?\[Op:\w+\]( name: *)?")


def runner_for(call: Call) -> Runner:
    _refuse_state(call)
    tf = _import(call.name)
    op = getattr(tf.raw_ops, call.name, None)
    if op is None:
        raise UnimplementedError(
            f"podslice has no kernel for {call.name}, and TensorFlow {tf.__version__} does not "
            "offer it in tf.raw_ops: give it a kernel with Context.add_op"
        )
    signature = call.signature
    inferred = {
        name for arg in signature.inputs for name in (arg.type_attr, arg.length_attr) if name
    }
    attrs = {
        name: _attribute(tf, attr, call.attrs[name])
        for name, attr in signature.attrs.items()
        if name not in inferred and call.attrs[name] is not attr.default
    }
    accepted = op.__signature__.parameters if hasattr(op, "__signature__") else ()
    names = [_parameter(arg.name, accepted) for arg in signature.inputs]
    op = partial(op, **{_parameter(name, accepted): value for name, value in attrs.items()})

    def run(inputs: Sequence[Any]) -> list[Any]:
        try:
            # init_scope: eagerly, even if the caller is building a graph of its own.
            with tf.init_scope(), tf.device("/CPU:0"):
                typed = zip(inputs, call.input_dtypes, strict=True)
                tensors = [tf.constant(each, to_code(dtype)) for each, dtype in typed]
                result = op(**dict(zip(names, call.group(tensors), strict=True)))
        except (tf.errors.OpError, ValueError, TypeError) as error:
            raise _ours(call, inputs, error) from None
        outputs = tf.nest.flatten(result) if call.output_dtypes else []
        return [_array(*each) for each in zip(outputs, call.output_dtypes, strict=True)]

    return run


def _import(op: str) -> Any:
    try:
        return import_module("tensorflow")
    except ImportError as error:
        raise FailedPreconditionError(
            f'{op} has no native kernel, and the fallback "tf" cannot import TensorFlow ({error}): '
            "install podslice[tf] on every host"
        ) from None


def _refuse_state(call: Call) -> None:
    signature = call.signature
    if any(type(dtype) is Opaque for dtype in (*call.input_dtypes, *call.output_dtypes)):
        needs = "TensorFlow's own resources or variants"
    elif any(arg.is_ref for arg in (*signature.inputs, *signature.outputs)):
        needs = "TensorFlow's own reference variables"
    elif any("func" in attr.kind and call.attrs[name] for name, attr in signature.attrs.items()):
        needs = "TensorFlow's own functions"
    else:
        return
    raise UnimplementedError(
        f'podslice has no kernel for {call.name}, and the fallback "tf" passes only arrays, while '
        f"this op needs {needs}: use other ops, or give it a kernel with Context.add_op"
    )


def _parameter(name: str, accepted: Any) -> str:
    """tf.raw_ops puts a _ after a name that Python has a use for."""
    return f"{name}_" if keyword.iskeyword(name) or f"{name}_" in accepted else name


def _attribute(tf: Any, attr: Attr, value: Any) -> Any:
    def convert(item: Any) -> Any:
        if "type" in attr.kind:
            return tf.as_dtype(to_code(item))
        if "shape" in attr.kind:
            return tf.TensorShape(item and [None if size < 0 else size for size in item])
        if "tensor" in attr.kind:
            return tf.make_tensor_proto(item)
        return item.encode(errors="surrogateescape") if "string" in attr.kind else item

    return list(map(convert, value)) if attr.kind.startswith("list(") else convert(value)


def _array(tensor: Any, dtype: Any) -> Any:
    array = np.asarray(tensor.numpy(), STRING if dtype == STRING else None)
    if array.dtype != dtype:  # a quantized type, which podslice holds as its plain integer
        array = array.view(dtype)
    array.setflags(write=False)
    return array


def _ours(call: Call, inputs: Sequence[Any], error: Exception) -> errors.Error:
    text, name = _NOISE.sub("", str(error)).strip(), type(error).__name__
    if _NO_KERNEL.search(text):
        return UnimplementedError(
            f"neither podslice nor TensorFlow has a CPU kernel for {call.name} with these dtypes: "
            f"{text.splitlines()[0]}"
        )
    kind: type[errors.Error] = InvalidArgumentError
    if not isinstance(error, ValueError | TypeError):
        kind = _OTHER_ERRORS.get(name) or getattr(errors, name, errors.InternalError)
    return kind(f"{call.describe(inputs)}, in TensorFlow: {text}")
