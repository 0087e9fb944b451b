"""Protos as text, in the dialect of TensorFlow's files."""

import codecs
import re
import warnings
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import EncodeError, Message

from cluster.core.errors import DataLossError, ResourceExhaustedError
from cluster.core.protos import saved_model_pb2
from cluster.graph.codec import copy_of

MAX_NESTING = 100  # of messages; protobuf's own limit for binary files
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_UNKNOWN_FIELD = "has no field named"


def to_binary(content: bytes, kind: type[Message], path: str) -> bytes:
    """Fields that podslice does not know have no number, so they are skipped with a warning."""
    text = _as_ascii(content)
    try:
        try:
            return _parse(text, kind, lenient=False)
        except text_format.ParseError as error:
            if _UNKNOWN_FIELD not in str(error):
                raise
            binary = _parse(text, kind, lenient=True)
            if not binary:
                raise
            warnings.warn(
                f"{path} has fields that podslice does not know and leaves out; a binary file "
                f"would keep them. The first is at {_brief(error)}",
                stacklevel=2,
            )
            return binary
    except (text_format.ParseError, ValueError) as error:
        raise DataLossError(
            f"{path} is not a {kind.__name__} in UTF-8 text: {_brief(error)}"
        ) from None
    except (RecursionError, EncodeError):
        raise ResourceExhaustedError(f"{path} nests more than {MAX_NESTING} deep") from None


def to_text(message: Message, path: str) -> bytes:
    known = copy_of(message)
    known.DiscardUnknownFields()
    if known.ByteSize() != message.ByteSize():
        warnings.warn(
            f"{path} leaves out fields that podslice has no names for: a binary file keeps them",
            stacklevel=2,
        )
    # With no types to look up, an Any stays packed, which loses nothing and which all can read.
    return text_format.MessageToString(message, descriptor_pool=DescriptorPool()).encode()


def _as_ascii(content: bytes) -> str:
    # Bytes in quotes need not be UTF-8, and as escapes they reach the parser unchanged.
    escaped = _NOT_ASCII.sub(lambda m: b"\\%03o" % m[0][0], content.removeprefix(codecs.BOM_UTF8))
    return b"\n".join(escaped.splitlines()).decode()


def _parse(text: str, kind: type[Message], *, lenient: bool) -> bytes:
    message = kind()
    types: Any = _PackedTypes()
    text_format.Parse(text, message, descriptor_pool=types, allow_unknown_field=lenient)
    return message.SerializeToString()


def _brief(error: Exception) -> str:
    """The parser quotes the whole line, which may hold megabytes of weights."""
    text = str(error)
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


class _PackedTypes:
    """Finds the type of an expanded Any. One that podslice lacks has no fields that it knows."""

    def FindMessageTypeByName(self, name: str) -> Any:
        try:
            return _tensorflow_types().FindMessageTypeByName(name)
        except KeyError:
            package, _, short = name.rpartition(".")
            file = descriptor_pb2.FileDescriptorProto(name="packed.proto", package=package)
            file.message_type.add(name=short)
        try:
            return message_factory.GetMessages([file], DescriptorPool())[name].DESCRIPTOR
        except TypeError:
            raise KeyError(name) from None


@cache
def _tensorflow_types() -> DescriptorPool:
    """Our messages under TensorFlow's names, which an Any records, in a pool of their own."""
    pool, added = DescriptorPool(), set()

    def add(file: Any) -> None:
        if file.name in added:
            return
        added.add(file.name)
        for dependency in file.dependencies:
            add(dependency)
        proto = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        proto.package = proto.package.replace("podslice", "tensorflow")
        messages = list(proto.message_type)
        for message in messages:
            messages += message.nested_type
            for field in message.field:
                if field.type_name:
                    field.type_name = field.type_name.replace(".podslice.", ".tensorflow.")
        pool.Add(proto)

    add(saved_model_pb2.DESCRIPTOR)
    return pool
