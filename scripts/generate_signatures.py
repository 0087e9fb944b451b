"""Write cluster/eager/signatures.txt from the op registry of the installed TensorFlow.

Run it as `.venv/bin/python scripts/generate_signatures.py`.
cluster/eager/signature.py describes the format.
"""

import json
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session

from cluster.core.dtypes import from_code, name_of, to_code
from cluster.core.errors import UnimplementedError

TABLE = Path(__file__).parents[1] / "cluster" / "eager" / "signatures.txt"
FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
# Ops that old graphs hold, and that TensorFlow no longer has.
DROPPED = """
op {
  name: "DTensorShardedPrefix"
  input_arg { name: "prefix" type: DT_STRING }
  input_arg { name: "tensor_names" type: DT_STRING }
  input_arg { name: "shape_and_slices" type: DT_STRING }
  input_arg { name: "mesh" type: DT_STRING }
  input_arg { name: "layouts" type: DT_STRING }
  input_arg { name: "tensors" type_list_attr: "dtypes" }
  output_arg { name: "sharded_prefixes" type: DT_STRING }
  attr { name: "dtypes" type: "list(type)" has_minimum: true minimum: 1 }
  is_stateful: true
}
"""


def registered_ops() -> list[Any]:
    buffer = pywrap_tf_session.TF_GetAllOpList()
    ops = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer)).op
    dropped = text_format.Parse(DROPPED, op_def_pb2.OpList()).op
    return sorted([*ops, *dropped], key=lambda op: op.name)


def dtype_name(code: int) -> str | None:
    return name_of(from_code(code)) if code else None


def allowed_dtypes(codes: list[int]) -> list[str]:
    """Quantized types stand for plain integers only where an op takes nothing else."""
    known = {}
    for code in codes:
        try:
            known[code] = from_code(code)
        except UnimplementedError:
            continue
    plain = [dtype for code, dtype in known.items() if to_code(dtype) == code]
    return sorted({name_of(dtype) for dtype in plain or known.values()})


def encode_item(kind: str, item: Any) -> Any:
    match kind:
        case "string":
            return item.decode(errors="surrogateescape")
        case "type":
            return dtype_name(item)
        case "shape":
            return None if item.unknown_rank else [dim.size for dim in item.dim]
        case "tensor":
            array = tf.make_ndarray(item)
            return {"dtype": dtype_name(item.dtype), "value": array.tolist()}
        case "func":
            return item.name
    return item


def encode_value(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        kind = kind[5:-1]
        return [encode_item(kind, item) for item in getattr(value.list, FIELDS.get(kind, kind))]
    return encode_item(kind, getattr(value, FIELDS.get(kind, kind)))


def encode_attr(attr: Any) -> dict[str, Any]:
    row = {"name": attr.name, "kind": attr.type}
    if attr.HasField("default_value"):
        row["default"] = encode_value(attr.type, attr.default_value)
    if codes := attr.allowed_values.list.type:
        row["allowed"] = allowed_dtypes(codes)
    elif attr.allowed_values.list.s:
        row["allowed"] = encode_value("list(string)", attr.allowed_values)
    if attr.has_minimum:
        row["minimum"] = attr.minimum
    return row


def encode_arg(arg: Any) -> dict[str, Any]:
    fields = ("name", "type_attr", "number_attr", "type_list_attr", "is_ref")
    return without_blanks(
        {key: getattr(arg, key) for key in fields} | {"type": dtype_name(arg.type)}
    )


def without_blanks(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value}


def encode_op(op: Any) -> str:
    row = {
        "inputs": [encode_arg(arg) for arg in op.input_arg],
        "outputs": [encode_arg(arg) for arg in op.output_arg],
        "attrs": [encode_attr(attr) for attr in op.attr],
        "is_stateful": op.is_stateful,
        "is_commutative": op.is_commutative,
    }
    return f"{op.name} {json.dumps(without_blanks(row), separators=(',', ':'))}\n"


def main() -> None:
    header = f"# Made by scripts/generate_signatures.py from TensorFlow {tf.__version__}.\n"
    lines = [encode_op(op) for op in registered_ops()]
    TABLE.write_bytes("".join([header, *lines]).encode("ascii"))
    print(f"wrote {len(lines)} signatures to {TABLE}")


if __name__ == "__main__":
    main()
