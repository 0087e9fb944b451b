"""Which ops the fallback "tf" can run, decided without importing TensorFlow."""

import re
from functools import cache
from importlib.resources import files

from cluster.core.dtypes import Opaque
from cluster.eager.attrs import REQUIRED
from cluster.eager.call import Call
from cluster.eager.signature import Signature, is_op, signature_of

# Ops that have a CPU kernel, which fails when it runs by itself.
_NEEDS_BY_NAME = {
    re.compile("TPU|Tpu|^(In|Out)feed|^Prelinearize"): "a TPU",
    re.compile("PyFunc"): "the Python process that built the graph",
    re.compile("^_?(Host)?(Send|Recv)$|^Collective|^DTensor"): "TensorFlow's distributed runtime",
}


def obstacle(op: str, call: Call | None = None) -> str | None:
    """Why the fallback cannot run an op, or None if it can. `call` settles the op's dtypes."""
    if not is_op(op):
        return "it is a custom op"
    needs = next((need for name, need in _NEEDS_BY_NAME.items() if name.search(op)), None)
    if needs := needs or state_needed(signature_of(op), call):
        return f"it needs {needs}"
    return "TensorFlow does not run it on a CPU" if op in ops_not_on_cpu() else None


def state_needed(signature: Signature, call: Call | None = None) -> str | None:
    """What the op takes or gives that is not an array."""
    args = (*signature.inputs, *signature.outputs)
    dtypes = (*call.input_dtypes, *call.output_dtypes) if call else [arg.type for arg in args]
    if Opaque in map(type, dtypes):
        return "TensorFlow's own resources or variants"
    if any(arg.is_ref for arg in args):
        return "TensorFlow's own reference variables"
    for name, attr in signature.attrs.items():
        if "func" in attr.kind and (call.attrs[name] if call else attr.default is REQUIRED):
            return "TensorFlow's own functions"
    return None


@cache
def ops_not_on_cpu() -> frozenset[str]:
    """The ops that TensorFlow has retired, or has no CPU kernel for."""
    lines = files("cluster.eager").joinpath("ops_not_on_cpu.txt").read_text("ascii").splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))
