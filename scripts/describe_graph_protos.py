"""Writes graph.proto and saved_model.proto from the field names and numbers in TensorFlow.

Text files name every field, so all that a SavedModel can reach is declared. Run
scripts/generate_protos afterwards.
"""

from pathlib import Path

from google.protobuf.descriptor import FieldDescriptor
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

FOLDER = Path(__file__).parent.parent / "cluster" / "core" / "protos"
DECLARED = {
    "tensor": ("TensorProto", "ResourceHandleProto", "VariantTensorDataProto"),
    "tensor_shape": ("TensorShapeProto",),
    "types": ("DataType",),
    "versions": ("VersionDef",),
}
SCALARS = {
    number: name[5:].lower()
    for name, number in vars(FieldDescriptor).items()
    if "TYPE_" in name[:5]
}


def outermost(kind):
    return outermost(kind.containing_type) if kind.containing_type else kind


def reachable(roots, known):
    found, waiting = {}, list(roots)
    while waiting:
        kind = outermost(waiting.pop())
        if kind.name in known or kind.name in found or kind.file.package != "tensorflow":
            continue
        found[kind.name] = kind
        messages = [kind] if hasattr(kind, "fields") else []
        for message in messages:
            messages += message.nested_types
            waiting += filter(None, (f.message_type or f.enum_type for f in message.fields))
    return found


def type_of(field):
    kind = field.message_type or field.enum_type
    if field.message_type and kind.GetOptions().map_entry:
        return f"map<{', '.join(map(type_of, kind.fields))}>"
    name = kind.full_name.removeprefix("tensorflow.") if kind else SCALARS[field.type]
    return f"repeated {name}" if field.is_repeated else name


def block(head, lines):
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


def declaration(kind):
    if not hasattr(kind, "fields"):
        return block(f"enum {kind.name}", [f"{v.name} = {v.number};" for v in kind.values])

    def fields(oneof):
        chosen = (field for field in kind.fields if field.containing_oneof is oneof)
        return [f"{type_of(field)} {field.name} = {field.number};" for field in chosen]

    nested = [each for each in kind.nested_types if not each.GetOptions().map_entry]
    lines = [line for each in (*kind.enum_types, *nested) for line in declaration(each)]
    lines += fields(None)
    for oneof in kind.oneofs:
        lines += block(f"oneof {oneof.name}", fields(oneof))
    return block(f"message {kind.name}", lines)


def write(name, roots, imports):
    known = {each for names in DECLARED.values() for each in names}
    kinds = reachable([root.DESCRIPTOR for root in roots], known)
    lines = [f"// Made by scripts/{Path(__file__).name}.", 'syntax = "proto3";', ""]
    lines += ["package podslice;", ""]
    lines += [f'import "cluster/core/protos/{file}.proto";' for file in DECLARED]
    lines += [f'import "google/protobuf/{file}.proto";' for file in imports]
    for _, kind in sorted(kinds.items()):
        lines += ["", *declaration(kind)]
    (FOLDER / f"{name}.proto").write_text("\n".join(lines) + "\n")
    DECLARED[name] = tuple(kinds)


write("graph", [GraphDef], [])
write("saved_model", [SavedModel, VariableDef], ["any", "wrappers"])
