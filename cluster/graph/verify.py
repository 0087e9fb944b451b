"""What a legal graph is. `codec.decode` has already refused repeated and misspelled names.

The rules are TensorFlow's at import, and no stricter: an attribute that the op does not have, a
deprecated op or a dtype that no kernel takes is left for a run that needs the node.
"""

from collections.abc import Iterable, Sequence

from cluster.core.dtypes import DType, name_of
from cluster.core.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from cluster.core.protos.graph_pb2 import OpDef
from cluster.core.wording import count
from cluster.eager.attrs import REQUIRED
from cluster.graph.ir import Body, Module, Node, Output, Port
from cluster.graph.order import in_order
from cluster.graph.values import REF_OFFSET, declared_bytes, decode_dtype, require_memory

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}  # other kinds name their field
# For each attribute that names functions, the attributes that list what they take and return.
_CALLS: dict[str, dict[str, tuple[str, str | None]]] = {
    "PartitionedCall": {"f": ("Tin", "Tout")},
    "If": {"then_branch": ("Tin", "Tout"), "else_branch": ("Tin", "Tout")},
    "Case": {"branches": ("Tin", "Tout")},
    "While": {"cond": ("T", None), "body": ("T", "T")},
}
_Outputs = dict[str, list[Output]]  # of the nodes whose outputs can be known


def verify(module: Module, *, allow_custom_ops: bool = False) -> None:
    """Raises unless the graph is legal and its constants fit in memory.

    A missing op or function is a NotFoundError, and any other fault an InvalidArgumentError.
    """
    _check_memory(module)
    for body in module.bodies():
        try:
            _verify_body(module, body, allow_custom_ops or body is not module.main)
        except (InvalidArgumentError, NotFoundError) as error:
            if body is module.main:
                raise
            raise type(error)(f"in {body}, {error}") from None
        in_order(body)


def _check_memory(module: Module) -> None:
    constants = [
        (declared_bytes(node.proto.attr["value"].tensor), node, body)
        for body in module.bodies()
        for node in body.nodes.values()
        if node.op in ("Const", "HostConst") and "value" in node.proto.attr
    ]
    if constants:
        _, node, body = max(constants, key=lambda each: each[0])
        total = sum(size for size, _, _ in constants)
        require_memory(total, f"the constants, of which {node} in {body} is the largest,")


def _verify_body(module: Module, body: Body, allow_custom_ops: bool) -> None:
    is_generic = body.proto is not None and bool(body.proto.signature.attr)
    outputs: _Outputs = {}
    parameters: _Outputs = {}
    for name, node in body.nodes.items():
        if not name or name != node.name:
            raise InvalidArgumentError(f"{node} cannot go by the name {name!r}")
        for source in node.sources():
            if source not in body.nodes:
                raise InvalidArgumentError(f"{node} has the input {source!r}, which is no node")
        # A generic function's types come from its caller.
        if is_generic or (allow_custom_ops and not module.knows(node.op)):
            continue
        _check_attrs(module, node)
        try:
            outputs[name], parameters[name] = module.outputs(node), module.parameters(node)
            _check_calls(module, node)
        except UnimplementedError:
            continue  # a dtype newer than podslice
    for name, expected in parameters.items():
        _check_inputs(body, body.nodes[name], expected, outputs)
    if body.proto is not None:
        _check_results(body, body.proto.signature, outputs)


def _check_attrs(module: Module, node: Node) -> None:
    given = node.proto.attr
    for name, attr in module.signature(node).attrs.items():
        if name not in given:
            if attr.default is REQUIRED:
                raise InvalidArgumentError(f"attribute {name!r} of {node} is missing")
            continue
        value = given[name]
        field = "list" if attr.kind.startswith("list") else _FIELDS.get(attr.kind, attr.kind)
        found = value.WhichOneof("value") or "list"  # old files leave an empty list unset
        if found != field:
            raise InvalidArgumentError(
                f"attribute {name!r} of {node} must be of kind {attr.kind}, but holds {found!r}"
            )
        if attr.kind in ("func", "list(func)"):
            for function in [value.func] if field == "func" else value.list.func:
                if function.name and not module.knows(function.name):
                    raise NotFoundError(
                        f"{node} calls {function.name!r}, which is not in the graph's library"
                    )
    if node.op == "Const" and given["value"].tensor.dtype != given["dtype"].type:
        raise InvalidArgumentError(f"the value of {node} is not of the type that 'dtype' gives")


def _check_calls(module: Module, node: Node) -> None:
    calls = _CALLS.get(node.op.removeprefix("Stateless").removeprefix("Stateful"), {})
    for attr, (takes, returns) in calls.items():
        value = node.proto.attr[attr]
        for named in [value.func] if value.HasField("func") else value.list.func:
            callee = module.functions.get(named.name)
            if callee is None or callee.proto is None or callee.proto.signature.attr:
                continue
            signature = callee.proto.signature
            sides = [("takes", signature.input_arg, takes)]
            if returns is not None:
                sides.append(("returns", signature.output_arg, returns))
            elif len(signature.output_arg) != 1:
                raise InvalidArgumentError(f"{callee}, the condition of {node}, needs one result")
            for verb, args, listed in sides:
                actual = tuple(decode_dtype(arg.type) for arg in args)
                if actual != node.get(listed):
                    raise InvalidArgumentError(
                        f"{node} has {listed} = {_spelled(node.get(listed))}, "
                        f"but {callee} {verb} {_spelled(actual)}"
                    )


def _check_inputs(body: Body, node: Node, expected: Sequence[Output], outputs: _Outputs) -> None:
    # In a function, one name may stand for a whole list of an unknown op's outputs.
    if len(node.inputs) != len(expected) and all(port.node in outputs for port in node.inputs):
        raise InvalidArgumentError(
            f"{node} takes {count(len(expected), 'input')}, but has {len(node.inputs)}"
        )
    for port, wanted in zip(node.inputs, expected, strict=False):
        if port.node not in outputs:
            if len(node.inputs) != len(expected):
                return
            continue
        found = _output(body, port, outputs, node)
        if found.dtype != wanted.dtype:
            raise InvalidArgumentError(
                f"input {wanted.arg!r} of {node} must be {name_of(wanted.dtype)}, "
                f"but {str(port)!r} is {name_of(found.dtype)}"
            )
        if wanted.is_ref and not found.is_ref and not _has_ref_type(body.nodes[port.node]):
            raise InvalidArgumentError(
                f"input {wanted.arg!r} of {node} must be a ref variable, "
                f"but {str(port)!r} is a plain {name_of(found.dtype)} tensor"
            )


def _check_results(body: Body, signature: OpDef, outputs: _Outputs) -> None:
    if len(body.results) != len(signature.output_arg):
        declared = count(len(signature.output_arg), "result")
        raise InvalidArgumentError(f"the signature has {declared}, not {len(body.results)}")
    for arg, port in zip(signature.output_arg, body.results, strict=True):
        result = f"the result {arg.name!r}"
        if port.node not in body.nodes:
            raise InvalidArgumentError(f"{result} is {port.node!r}, which is no node")
        if port.node in outputs:
            found = _output(body, port, outputs, result).dtype
            if arg.type and found != decode_dtype(arg.type):
                raise InvalidArgumentError(
                    f"{result} must be {name_of(decode_dtype(arg.type))}, "
                    f"but {body.nodes[port.node]} gives {name_of(found)}"
                )
    for name in body.effects.values():
        if name not in body.nodes:
            raise InvalidArgumentError(f"control_ret names {name!r}, which is no node")


def _output(body: Body, port: Port, outputs: _Outputs, reader: object) -> Output:
    found = outputs[port.node]
    if not 0 <= port.output < len(found):
        raise InvalidArgumentError(
            f"{reader} reads {str(port)!r}, "
            f"but {body.nodes[port.node]} has {count(len(found), 'output')}"
        )
    return found[port.output]


def _has_ref_type(node: Node) -> bool:
    """As has a Placeholder of `float32_ref`."""
    return any(value.type > REF_OFFSET for value in node.proto.attr.values())


def _spelled(dtypes: Iterable[DType]) -> str:
    return f"[{', '.join(map(name_of, dtypes))}]"
