"""Common subexpressions: readers of a node read the first node that computes the same thing."""

import hashlib
from collections.abc import Hashable
from functools import lru_cache

from cluster.core.dtypes import STRING
from cluster.core.errors import Error
from cluster.core.protos.graph_pb2 import AttrValue
from cluster.eager.signature import is_op, signature_of
from cluster.graph.ir import Node
from cluster.graph.optimizing.arithmetic import BOOL, INTEGERS, REALS
from cluster.graph.optimizing.folding import MAX_FOLDED_BYTES
from cluster.graph.optimizing.scope import notes
from cluster.graph.optimizing.shape_rules import ops
from cluster.graph.optimizing.sweep import Sweep
from cluster.graph.values import decode_attr

# The dtypes for which two operands may swap. Strings add in order, a fused complex product rounds
# by order, and the float maximum of 0.0 and -0.0 is whichever comes first or last.
_COMMUTATIVE = {
    **dict.fromkeys(ops("Add AddN AddV2 Mul SquaredDifference"), REALS),
    **dict.fromkeys(ops("Equal NotEqual LogicalAnd LogicalOr"), REALS | BOOL),
    **dict.fromkeys(ops("BitwiseAnd BitwiseOr BitwiseXor Maximum Minimum"), INTEGERS),
}


def join_duplicates(sweep: Sweep, node: Node) -> None:
    if sweep.is_opaque(node.name) or (node.name, 0) in sweep.forwarded or not sweep.is_plain(node):
        return
    inputs = sorted(node.inputs) if _commutes(node) else node.inputs
    key = (
        node.op,
        node.proto.device,
        tuple(inputs),
        frozenset(node.controls),
        frozenset(notes(node).items()),
        _value(sweep, node) if node.op == "Const" else _attributes(node),
    )
    original = sweep.originals.setdefault(key, node.name)
    if original != node.name:
        sweep.joined[node.name] = original
        sweep.uses[original] += sweep.uses[node.name]


def _commutes(node: Node) -> bool:
    dtypes = _COMMUTATIVE.get(node.op)
    if dtypes is None or len(node.inputs) != 2 or node.inputs[0] <= node.inputs[1]:
        return False
    return getattr(node.get("T"), "name", "bool") in dtypes


def _value(sweep: Sweep, node: Node) -> Hashable:
    value = sweep.constant(node)
    if value is None:
        return node.name
    if value.nbytes > MAX_FOLDED_BYTES:  # as it is stored, which may be far smaller
        return hashlib.sha256(node.proto.attr["value"].SerializeToString()).digest()
    return value.dtype, value.shape, tuple(value.flat) if value.dtype == STRING else value.tobytes()


def _attributes(node: Node) -> Hashable:
    attrs = node.proto.attr
    given = (
        (key, attrs[key].SerializeToString(deterministic=True)) for key in attrs if key[:1] != "_"
    )
    return frozenset(pair for pair in given if not _is_default(node.op, *pair))


@lru_cache(maxsize=4096)
def _is_default(op: str, name: str, stored: bytes) -> bool:
    attr = signature_of(op).attrs.get(name) if is_op(op) else None
    if attr is None or attr.kind not in ("bool", "int", "string", "type", "list(int)"):
        return False
    try:
        return repr(decode_attr(AttrValue.FromString(stored))) == repr(attr.default)
    except Error:
        return False
