"""The file named `checkpoint`, which says which prefix in a directory is the latest."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from google.protobuf import text_format

from cluster.core.errors import DataLossError, InvalidArgumentError
from cluster.core.protos.checkpoint_state_pb2 import CheckpointState
from cluster.storage.files import read_file_if_any, replace_file, storage_for
from cluster.storage.paths import PathLike, as_destination, as_path

STATE_FILE = "checkpoint"
_MAX_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class StateFile:
    """Prefixes as stored: absolute, or relative to the directory."""

    latest: str
    all_prefixes: tuple[str, ...]  # oldest first


def write_state(directory: PathLike, latest: str, all_prefixes: Sequence[str]) -> None:
    """Replaces the file atomically and durably. A prefix is a name in `directory`, or absolute."""
    path = as_destination(os.path.join(as_path(directory), STATE_FILE))
    folder, storage = os.path.dirname(path), storage_for(path)

    def relative(prefix: str) -> str:
        if not os.path.isabs(prefix):
            return prefix
        parent, name = os.path.split(prefix)
        located = os.path.join(storage.canonical(parent), name)
        return os.path.relpath(located, storage.canonical(folder))

    if not latest:
        raise InvalidArgumentError(f"{path} needs a latest prefix: give one such as 'ckpt-1'")
    state = CheckpointState(
        model_checkpoint_path=relative(latest),
        all_model_checkpoint_paths=map(relative, all_prefixes),
    )
    replace_file(path, text_format.MessageToString(state, as_utf8=True).encode())


def read_state(directory: PathLike) -> StateFile | None:
    """None only if there is no such file. One that is damaged or out of reach is an error."""
    path = os.path.join(as_path(directory), STATE_FILE)
    if (content := read_file_if_any(path, _MAX_BYTES)) is None:
        return None
    try:
        text = content.decode("utf-8-sig")
        state = text_format.Parse(text, CheckpointState(), allow_unknown_field=True)
        if not state.model_checkpoint_path or "\0" in state.model_checkpoint_path:
            raise ValueError("it names no model_checkpoint_path")
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise DataLossError(
            f"{path} is damaged ({str(error)[:200]}): open a checkpoint by its prefix, or make "
            'the file one line of UTF-8 such as model_checkpoint_path: "ckpt-1"'
        ) from None
    return StateFile(state.model_checkpoint_path, tuple(state.all_model_checkpoint_paths))
