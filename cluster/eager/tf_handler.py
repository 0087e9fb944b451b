"""The op handler `tf`: one op at a time through TensorFlow's eager CPU kernels."""

import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from cluster.core import errors
from cluster.core.dtypes import STRING, to_code
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from cluster.eager.attrs import Attr
from cluster.eager.call import Call, Runner
from cluster.eager.fallback import state_needed

_OTHER_ERRORS = {
    "OutOfRangeError": InvalidArgumentError,
    "PermissionDeniedError": FailedPreconditionError,
    "UnauthenticatedError": FailedPreconditionError,
}
_PLAIN_KINDS = ("type", "int", "list(type)")  # the kinds that arguments depend on: always passed
_NO_KERNEL = re.compile("Could not find device for node|No registered .* OpKernel|No OpKernel")
_NOISE = re.compile(r"\{\{function_node .*?\}\} ?| ?\[Op:\w+\]( name: *)?")


def runner_for(call: Call) -> Runner:
    _refuse_state(call)
    tf = _import(call.name)
    # What tf.raw_ops calls. Unlike those wrappers, it knows every op and renames no argument.
    execute = import_module("tensorflow.python.eager.execute").execute
    eager = import_module("tensorflow.python.eager.context")
    attrs: list[Any] = []
    for name, attr in call.signature.attrs.items():
        if call.attrs[name] is not attr.default or attr.kind in _PLAIN_KINDS:
            attrs += name, _attribute(tf, attr, call.attrs[name])

    def run(inputs: Sequence[Any]) -> list[Any]:
        try:
            # Eagerly, even if the caller is building a graph of its own.
            with tf.init_scope(), eager.eager_mode(), tf.device("/CPU:0"):
                typed = zip(inputs, call.input_dtypes, strict=True)
                tensors = [tf.constant(each, to_code(dtype)) for each, dtype in typed]
                count = len(call.output_dtypes)
                outputs = execute(call.name.encode(), count, tensors, tuple(attrs), eager.context())
        except (tf.errors.OpError, ValueError, TypeError) as error:
            raise _ours(call, inputs, error) from None
        return [_array(*each) for each in zip(outputs or [], call.output_dtypes, strict=True)]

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
    if needs := state_needed(call.signature, call):
        raise UnimplementedError(
            f'podslice has no kernel for {call.name}, and the fallback "tf" passes only arrays, '
            f"while this op needs {needs}: use other ops, or give it a kernel with Context.add_op"
        )


def _attribute(tf: Any, attr: Attr, value: Any) -> Any:
    def convert(item: Any) -> Any:
        if "type" in attr.kind:
            return to_code(item)
        if "shape" in attr.kind:
            return tf.TensorShape(item and [None if size < 0 else size for size in item])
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
